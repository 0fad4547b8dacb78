"""The `predict` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from plate_det2.cli.error_handling import exit_if_skipped
from plate_det2.cli.options import Gain, MinScore, Model, Offset, Unit
from plate_det2.errors import InputError
from plate_det2.utils.file_io import check_output_is_empty


class OutputFormat(StrEnum):
    """The values of `--format`."""

    JSON = "json"
    LABELME = "labelme"


def run_predict(
    model: Model,
    images: Annotated[list[Path], Argument(help="Images, or directories of them.")],
    output: Annotated[Path, Option(help="A new directory for the results.")],
    min_score: MinScore = None,
    all_candidates: Annotated[
        bool, Option("--all-candidates", help="Write the raw detections that AP is computed from.")
    ] = False,
    format: Annotated[
        OutputFormat,
        Option(help="labelme writes pre-labels to correct, and never replaces labels."),
    ] = OutputFormat.JSON,
    unit: Unit = None,
    gain: Gain = None,
    offset: Offset = None,
) -> None:
    """Detect objects in images, and write previews and OUTPUT/predictions.json."""
    from plate_det2.images import TemperatureScale, find_images
    from plate_det2.inference.loader import RULES, load_detector
    from plate_det2.inference.predict import PredictionRun

    if format is OutputFormat.JSON:
        check_output_is_empty(output)
    elif all_candidates:
        raise InputError("--format labelme writes one shape per object. Omit --all-candidates.")
    paths, scale = find_images(images), TemperatureScale.from_options(unit, gain, offset)
    detector = load_detector(model)
    if format is OutputFormat.LABELME and model != RULES:
        from plate_det2.inspection.plates.fault_candidates import has_plate_classes
        from plate_det2.inspection.plates.rules import WorkListDetector

        if has_plate_classes(detector.info.class_names):
            detector = WorkListDetector(detector)
    run = PredictionRun(detector, paths, min_score, all_candidates, scale)
    if format is OutputFormat.JSON:
        detection_count = run.write_previews_and_json(output)
        image_count = len(paths) - len(run.error_messages)
        print(f"Wrote {detection_count} detections in {image_count} images to {output}.")
    else:
        label_paths = run.write_labelme(output)
        directories = sorted({str(path.parent) for path in label_paths if path}) or [str(output)]
        existing_count = label_paths.count(None)
        written_count = len(label_paths) - existing_count
        print(f"Wrote {written_count} label files, and skipped {existing_count} that exist.")
        print(f"Open {' and '.join(directories)} in labelme.")
    for format_name, count in run.undecoded_counts.items():
        print(f"{format_name} files used as 8-bit images, without their temperatures: {count}.")
    exit_if_skipped(run.error_messages)
