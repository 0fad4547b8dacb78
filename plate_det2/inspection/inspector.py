"""`Inspector`, which inspects frames one by one, and `inspect`, which summarizes a set of them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from plate_det2.errors import InputError
from plate_det2.images import TemperatureScale, find_images
from plate_det2.inference.loader import RULES, load_detector
from plate_det2.inference.protocols import ObjectDetector
from plate_det2.inspection.aggregation import select_current_results, sort_findings
from plate_det2.inspection.equipment.ambient import AmbientSource
from plate_det2.inspection.equipment.job import load_job
from plate_det2.inspection.equipment.pipeline import EquipmentPipeline
from plate_det2.inspection.limits import Limits, load_limits
from plate_det2.inspection.pipeline import FramePipeline
from plate_det2.inspection.plates.fault_candidates import has_plate_classes
from plate_det2.inspection.plates.observations import CropReader, SiteFrameReader
from plate_det2.inspection.plates.pipeline import PlatePipeline
from plate_det2.inspection.plates.rules import create_analyzer
from plate_det2.inspection.reasons import ReasonCode
from plate_det2.inspection.repeats import RepeatFilter, get_time_key
from plate_det2.inspection.results import FrameResult, Inspection
from plate_det2.inspection.site.schema import MAX_PLATES, MIN_PLATES, Side, Site, load_site
from plate_det2.inspection.site.views import CellExtractor
from plate_det2.utils.logger import track_progress

PathLike = str | os.PathLike


class Inspector:
    """Inspects frames of a `site`, crops of cells with `plates` cathodes, or power equipment.

    The model, the site file and the limits are loaded once. Inspecting writes no file.

    Args:
        model: A detector, its path or name, or "rules". With neither `site` nor `plates`,
            "rules" finds hot spots on equipment.
        site: The site file, for whole frames.
        plates: The number of cathodes, for crops.
        inlet: The side of every crop that the inlet is on. By default it is detected.
        ambient: For equipment, the air temperature in Celsius, or a CSV file with the columns
            `image` and `ambient`.
        limits: The temperature limits, or their TOML file.
        scale: The meaning of the pixel values, if neither the images nor the site file state it.
        min_score: Overrides the model's score threshold.
        emissivity: For equipment, recomputes the temperatures with this emissivity.
        reflected_celsius: For equipment, recomputes them with this reflected temperature.
        job: For equipment, a TOML file with the report's cover details and the asset manifest.
        thumbnails: Whether a cell with findings, or any image of equipment, gets
            a `CellResult.thumbnail`.

    Raises:
        InputError: If a file is invalid, or an argument does not apply to the model.
    """

    def __init__(
        self,
        model: str | Path | ObjectDetector,
        *,
        site: Site | str | Path | None = None,
        plates: int | None = None,
        inlet: Side | None = None,
        ambient: float | str | Path | None = None,
        limits: Limits | str | Path | None = None,
        scale: TemperatureScale | None = None,
        min_score: float | None = None,
        emissivity: float | None = None,
        reflected_celsius: float | None = None,
        job: str | Path | None = None,
        thumbnails: bool = False,
    ) -> None:
        self.limits = load_limits(limits)
        self.site = load_site(site, scale) if site else None
        self._extractor = CellExtractor(self.site) if self.site else None
        self.detector = load_detector(model) if isinstance(model, str | Path) else model
        self.model_digest = self.detector.digest
        is_rules = self.detector.name == RULES
        if is_rules:
            self.is_equipment = site is None and plates is None
        else:
            self.is_equipment = not has_plate_classes(self.detector.info.class_names)
        if self.is_equipment:
            _validate_equipment_options(is_rules, site, plates, inlet, min_score)
        else:
            _validate_plate_options(self.site is not None, plates, inlet)
            _reject_equipment_options(
                ambient=ambient, emissivity=emissivity, reflected_celsius=reflected_celsius, job=job
            )
        self.job = load_job(Path(job)) if job else None

        self._repeat_filter = RepeatFilter(self.site is not None)
        self._pipeline: FramePipeline
        if self.is_equipment:
            self._pipeline = EquipmentPipeline(
                detector=None if is_rules else self.detector,
                limits=self.limits.equipment,
                ambient=AmbientSource(ambient),
                assets=self.job.read_assets() if self.job else None,
                scale=scale,
                emissivity=emissivity,
                reflected_celsius=reflected_celsius,
                min_score=min_score,
                thumbnails=thumbnails,
            )
            return
        analyzer = create_analyzer(self.detector, self.limits.plates if limits else None, min_score)
        reader: SiteFrameReader | CropReader
        if self._extractor:
            reader = SiteFrameReader(self._extractor, analyzer)
        else:
            assert plates
            reader = CropReader(plates, inlet, scale, analyzer)
        self._pipeline = PlatePipeline(reader, analyzer, thumbnails)

    def inspect_frame(self, path: PathLike) -> FrameResult:
        """Inspect one image file. If it cannot be used, `FrameResult.failure` says why."""
        return next(self._inspect_paths([Path(path)]))

    def inspect_frames(self, images: PathLike | Iterable[PathLike]) -> Iterator[FrameResult]:
        """Inspect files and directories in batches, and yield the results in order of path."""
        paths = find_images(images)
        return self._inspect_paths(
            self._extractor.exclude_references(paths) if self._extractor else paths
        )

    def _inspect_paths(self, paths: list[Path]) -> Iterator[FrameResult]:
        for frame in self._pipeline.inspect_frames(_iter_named_paths(paths)):
            frame.model_digest = self.model_digest
            for cell in frame.cells:
                for record in (cell.record, *cell.findings):
                    record.frame_id = frame.id
            yield self._repeat_filter.check_frame(frame)

    def summarize_frames(self, frames: Iterable[FrameResult]) -> Inspection:
        """Combine frames into one status for each cell, and one work list.

        Raises:
            InputError: If no frame is a valid input.
        """
        frames = list(frames)
        # A repeat that was inspected before its original is recognized only in order of time.
        repeat_filter = RepeatFilter(self.site is not None)
        for index in sorted(range(len(frames)), key=lambda index: get_time_key(frames[index])):
            frames[index] = repeat_filter.check_frame(frames[index])
        failures = [frame.failure for frame in frames if frame.failure]
        # A closed shutter is a state of the camera, and not an error in the input.
        problems = [item.message for item in failures if item.code is not ReasonCode.BLANK_FRAME]
        if not any(frame.is_valid_input for frame in frames):
            raise InputError(f"No image could be inspected. {(problems or ['None was given.'])[0]}")
        results = select_current_results(frames, self.site)
        return Inspection(
            model=self.detector.name,
            model_digest=self.model_digest,
            simulated_only=self.detector.info.simulated_only,
            is_equipment=self.is_equipment,
            limits=self.limits,
            site=self.site.name if self.site else self.job.site if self.job else "",
            job=self.job,
            findings=sort_findings(
                (finding for result in results for finding in result.findings), self.limits
            ),
            cells=[result.record for result in results],
            problems=list(dict.fromkeys(problems)),
            notices=list(dict.fromkeys(item.message for frame in frames for item in frame.notices)),
        )


def inspect(
    model: str | Path | ObjectDetector,
    images: PathLike | Iterable[PathLike],
    output: PathLike | None = None,
    *,
    site: Site | str | Path | None = None,
    plates: int | None = None,
    inlet: Side | None = None,
    ambient: float | str | Path | None = None,
    limits: Limits | str | Path | None = None,
    scale: TemperatureScale | None = None,
    min_score: float | None = None,
    emissivity: float | None = None,
    reflected_celsius: float | None = None,
    job: str | Path | None = None,
) -> Inspection:
    """Inspect a set of images, as `plate-det2 inspect` does.

    `images` are image files, or directories of them. `output` is a new directory for findings.csv,
    cells.csv, their JSON forms and report.html. `Inspector` documents the other arguments.

    Returns:
        The work list and the statuses. Images that cannot be used are listed in `problems`.

    Raises:
        InputError: If a setting is invalid, or no image can be used.
    """
    with ExitStack() as stack:
        writer = None
        if output:
            from plate_det2.report.inspection import open_report

            writer = stack.enter_context(open_report(Path(output)))
        paths = find_images(images)
        inspector = Inspector(
            model,
            site=site,
            plates=plates,
            inlet=inlet,
            ambient=ambient,
            limits=limits,
            scale=scale,
            min_score=min_score,
            emissivity=emissivity,
            reflected_celsius=reflected_celsius,
            job=job,
            thumbnails=writer is not None,
        )
        frames = inspector.inspect_frames(paths)
        inspection = inspector.summarize_frames(map(writer.add_frame, frames) if writer else frames)
        if writer:
            writer.write_files(inspection)
        return inspection


def _validate_equipment_options(
    is_rules: bool, site: object, plates: int | None, inlet: object, min_score: float | None
) -> None:
    if is_rules and inlet:
        raise InputError("--inlet is for cropped cells, which also need --plates N.")
    if is_rules and min_score is not None:
        raise InputError(
            f"--min-score {min_score:g} does not apply to hot spots. "
            "Set min_spot_rise in a --limits file."
        )
    if site or plates is not None or inlet:
        raise InputError(
            "This model has none of the classes F1, F2 and F3, so --site, --plates and --inlet "
            "do not apply."
        )


def _reject_equipment_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(
                f"--{name.replace('_', '-')} is for power equipment, got {value}. "
                "Plates are compared with each other."
            )


def _validate_plate_options(has_site: bool, plates: int | None, inlet: object) -> None:
    if has_site == (plates is not None):
        raise InputError("Give either --site for whole frames, or --plates N for cropped cells.")
    if plates is not None and not MIN_PLATES <= plates <= MAX_PLATES:
        raise InputError(f"--plates takes {MIN_PLATES} to {MAX_PLATES} cathodes, got {plates}.")
    if has_site and inlet:
        raise InputError("--inlet is for cropped cells. The site file gives each cell's inlet.")


def _iter_named_paths(paths: list[Path]) -> Iterator[tuple[str, Path]]:
    """Name each image by its stem or, if the stem is not unique, by its path."""
    stem_counts = Counter(path.stem for path in paths)
    for path in track_progress(paths, "Inspecting") if len(paths) > 1 else paths:
        yield (path.stem if stem_counts[path.stem] == 1 else path.as_posix()), path
