"""Reading images of equipment, and giving each its findings and its status."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from plate_det2.errors import InputError
from plate_det2.images import ImageKind, TemperatureScale, ThermalImage, read_image
from plate_det2.images.image import check_object_parameters
from plate_det2.inference.protocols import ObjectDetector
from plate_det2.inspection.equipment.ambient import AmbientSource
from plate_det2.inspection.equipment.assessment import Assessment, assess_image
from plate_det2.inspection.equipment.limits import NORMAL, NOT_ASSESSED, EquipmentLimits
from plate_det2.inspection.pipeline import create_frame_result
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.results import CellRecord, CellResult, FrameResult, Status
from plate_det2.inspection.thumbnails import render_thumbnail
from plate_det2.utils.concurrency import parallel_map
from plate_det2.utils.image_table import ImageTable

# The long side of a thumbnail, in pixels: on an exception's page, and in the index.
EXCEPTION_THUMBNAIL_SIDE, INDEX_THUMBNAIL_SIDE = 640, 320


@dataclass(frozen=True, kw_only=True)
class EquipmentPipeline:
    """The `FramePipeline` for power equipment. `Inspector` documents the other attributes.

    Attributes:
        detector: The model that names the devices. None finds hot spots only.
        assets: The asset name of each image.
    """

    detector: ObjectDetector | None
    limits: EquipmentLimits
    ambient: AmbientSource
    assets: ImageTable | None
    scale: TemperatureScale | None
    emissivity: float | None
    reflected_celsius: float | None
    min_score: float | None
    thumbnails: bool

    def __post_init__(self) -> None:
        check_object_parameters(self.emissivity, self.reflected_celsius)

    def inspect_frames(self, named_paths: Iterable[tuple[str, Path]]) -> Iterator[FrameResult]:
        """See `FramePipeline.inspect_frames`."""
        if self.detector is None:
            return parallel_map(lambda item: self._inspect_frame(*self._read(item)), named_paths)
        # A detector is not thread-safe, so only the decoding runs ahead.
        frames = parallel_map(self._read, named_paths, thread_count=1)
        return (self._inspect_frame(frame, image) for frame, image in frames)

    def _read(self, named_path: tuple[str, Path]) -> tuple[FrameResult, ThermalImage | InputError]:
        name, path = named_path
        try:
            image = read_image(path, self.scale)
        except InputError as error:
            return create_frame_result(path, name, None), error
        return create_frame_result(path, name, image), image

    def _inspect_frame(self, frame: FrameResult, image: ThermalImage | InputError) -> FrameResult:
        path = Path(frame.image)
        record = CellRecord(
            cell=frame.view,
            status=Status.NOT_INSPECTED,
            image=frame.image,
            captured_at=frame.captured_at,
            asset=(self.assets and self.assets.get(path)) or "",
        )
        try:
            if isinstance(image, InputError):
                raise image
            assessment = self._assess(image, self.ambient.get_celsius(path))
        except InputError as error:
            frame.failure = Reason(ReasonCode.INVALID_IMAGE, str(error))
            record.reasons, frame.cells = [frame.failure], [CellResult(record)]
        else:
            frame.cells = [self._build_result(record, assessment)]
        return frame

    def _assess(self, image: ThermalImage, ambient: float | None) -> Assessment:
        image.check_decoded()
        image = image.recompute_temperatures(self.emissivity, self.reflected_celsius)
        if self.detector is not None:
            return assess_image(image, self.detector(image, self.min_score), ambient, self.limits)
        if image.celsius is None:
            remedy = (
                "Give --unit, or --gain and --offset"
                if image.kind is ImageKind.COUNTS
                else "Use the camera's radiometric file"
            )
            raise InputError(
                f"{image.display_name} holds {image.kind.description}, and hot spots need "
                f"temperatures. {remedy}. For electrolysis cells, give --site or --plates."
            )
        return assess_image(image, None, ambient, self.limits)

    def _build_result(self, record: CellRecord, assessment: Assessment) -> CellResult:
        findings = assessment.devices + assessment.hot_spots
        for finding in findings:
            finding.cell, finding.asset = record.cell, record.asset
        record.findings, record.max_celsius = len(findings), assessment.max_celsius
        worst = max(findings, key=lambda row: self.limits.get_rank(row.severity), default=None)
        record.worst = worst.severity if worst else ""
        if record.worst not in ("", NORMAL, NOT_ASSESSED):
            record.status = Status.FAULTY
        elif not assessment.failure_reasons and record.worst != NOT_ASSESSED:
            record.status = Status.HEALTHY

        reasons = [*assessment.failure_reasons, *assessment.remarks]
        if worst and worst.severity != NORMAL:
            reasons += worst.reasons
        if self.detector is not None and not assessment.devices:
            reasons.append(Reason(ReasonCode.NO_DEVICE, "no device was detected"))
        if self.ambient.table and self.ambient.table.get(Path(record.image)) is None:
            reasons.append(Reason(ReasonCode.AMBIENT_MISSING, "it is not in the ambient table"))
        if self.assets and not record.asset:
            reasons.append(Reason(ReasonCode.ASSET_MISSING, "it is not in the manifest"))
        record.reasons = list(dict.fromkeys(reasons))

        result = CellResult(record, list(findings), camera=assessment.image.camera)
        if self.thumbnails:
            is_faulty = record.status is Status.FAULTY
            long_side = EXCEPTION_THUMBNAIL_SIDE if is_faulty else INDEX_THUMBNAIL_SIDE
            result.thumbnail = render_thumbnail(assessment.image, long_side=long_side)
        return result
