"""The `import` command."""

from pathlib import Path
from typing import Annotated

import typer

from plate_det2.cli.options import Gain, ListAll, Offset, Unit


def run_import(
    source: Annotated[Path, typer.Argument(help="A directory of images and their labels.")],
    out: Annotated[Path, typer.Argument(help="The output directory for the dataset.")],
    split: Annotated[
        str | None,
        typer.Option(
            metavar="TRAIN:VAL:TEST",
            help="Make new splits in this ratio. Defaults to the source's splits, or else 10:1:1.",
        ),
    ] = None,
    group_by: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN",
            help="A regular expression. Images whose paths give the same match go to the same "
            "split: '^[^/]+' keeps each subdirectory together.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="The random seed for new splits.")] = 0,
    update: Annotated[
        bool, typer.Option("--update", help="Add to the dataset OUT. Its images keep their splits.")
    ] = False,
    unlabelled_as_negative: Annotated[
        bool,
        typer.Option(
            "--unlabelled-as-negative", help="Use images with no label file as negative examples."
        ),
    ] = False,
    class_attribute: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For VIA labels: the region attribute with the class."),
    ] = None,
    unit: Unit = None,
    gain: Gain = None,
    offset: Offset = None,
    grey_range: Annotated[
        float | None,
        typer.Option(
            min=0.1, max=5000, help="For 8-bit grey: the span from black to white, in kelvin."
        ),
    ] = None,
    list_all: ListAll = False,
) -> None:
    """Make a dataset from labelme, COCO, VIA, Pascal VOC or YOLO labels."""
    from plate_det2.cli.dataset_summary import print_dataset_summary
    from plate_det2.datasets.importer import ImportOptions, import_dataset
    from plate_det2.datasets.splits import parse_ratio
    from plate_det2.datasets.validation import find_dataset_errors
    from plate_det2.images import TemperatureScale

    options = ImportOptions(
        ratio=parse_ratio(split) if split else None,
        group_by=group_by,
        seed=seed,
        unlabeled_as_negative=unlabelled_as_negative,
        update=update,
        temperature_scale=TemperatureScale.from_options(unit, gain, offset),
        grey_range=grey_range,
        class_attribute=class_attribute,
    )
    dataset, image_stats = import_dataset(source, out, options)
    print_dataset_summary(dataset, image_stats, list_all)
    for error in find_dataset_errors(dataset, image_stats):
        print(f"Not yet fit to train on. {error}")
    print(f"\nWrote {out}. After more labelling, import again with --update.")
    if dataset.diagnostics.has_errors:
        raise typer.Exit(3)
