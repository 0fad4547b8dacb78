"""The records that an inspection returns. They are plain data, which pydantic can serialize."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import ClassVar

from plate_det2.images.camera import CameraSettings
from plate_det2.inspection.equipment.job import Job
from plate_det2.inspection.limits import Limits
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.thumbnails import Thumbnail

COLD_PLATE, HOT_CELL = "cold plate", "hot cell"
# The labels of a `PlateFinding`, from the least to the most urgent.
PLATE_LABELS = ("F1", COLD_PLATE, "F2", "F3", HOT_CELL)


class Status(StrEnum):
    """The status of a cell, or of an image of equipment."""

    FAULTY = "faulty"
    PARTLY_INSPECTED = "partly inspected"
    NOT_INSPECTED = "could not be inspected"
    NOT_PHOTOGRAPHED = "not photographed"
    HEALTHY = "healthy"


@dataclass(kw_only=True, slots=True)
class Record:
    """A row of an output table.

    Attributes:
        COLUMNS: The attributes that the CSV and JSON files hold, in order. Append new ones.
        frame_id: The `FrameResult.id` of the frame that the row comes from.
    """

    COLUMNS: ClassVar[tuple[str, ...]]

    reasons: list[Reason] = field(default_factory=list)
    frame_id: str = ""

    @property
    def note(self) -> str:
        """The messages of `reasons`, separated by semicolons."""
        return "; ".join(reason.message for reason in self.reasons)

    @property
    def reason_codes(self) -> str:
        """The codes of `reasons`, separated by spaces."""
        return " ".join(reason.code for reason in self.reasons)


@dataclass(kw_only=True, slots=True)
class Finding(Record):
    """The fields that plates and devices share. The XYXY box is in crop or image pixels."""

    image: str
    cell: str = ""
    plate: int | None = None
    label: str
    score: float
    captured_at: datetime | None = None
    peak_celsius: float | None = None
    saturated: bool | None = None
    x1: float
    y1: float
    x2: float
    y2: float


_LEADING_COLUMNS = ("image", "cell", "plate", "label", "score", "peak_celsius", "saturated")
_TRAILING_COLUMNS = ("captured_at", "x1", "y1", "x2", "y2", "note", "reason_codes", "frame_id")


@dataclass(kw_only=True, slots=True)
class PlateFinding(Finding):
    """A faulty plate. `plate` counts from 1 at the inlet. If it is None, `reasons` says why."""

    COLUMNS = (*_LEADING_COLUMNS, "rise_kelvin", "found_by", *_TRAILING_COLUMNS)

    rise_kelvin: float | None = None
    found_by: str


@dataclass(kw_only=True, slots=True)
class DeviceFinding(Finding):
    """A device that the model detected, or a hot spot. docs/equipment.md defines the fields.

    It is an exception if `rise_kelvin` is set.
    """

    COLUMNS = (
        *_LEADING_COLUMNS,
        *("severity", "rise_over_like_kelvin", "rise_over_ambient_kelvin", "ambient_celsius"),
        *("mean_celsius", "peak_x", "peak_y", "emissivity"),
        *_TRAILING_COLUMNS,
        *("found_by", "device", "asset", "rise_kelvin", "reference", "reference_celsius"),
        *("reference_x", "reference_y"),
    )

    severity: str
    rise_over_like_kelvin: float | None = None
    rise_over_ambient_kelvin: float | None = None
    ambient_celsius: float | None = None
    mean_celsius: float | None = None
    peak_x: int | None = None
    peak_y: int | None = None
    emissivity: float | None = None
    found_by: str = "model"
    device: str = ""
    asset: str = ""
    rise_kelvin: float | None = None
    reference: str = ""
    reference_celsius: float | None = None
    reference_x: int | None = None
    reference_y: int | None = None


@dataclass(kw_only=True, slots=True)
class CellRecord(Record):
    """The status of one cell, or of one image of equipment."""

    COLUMNS = (
        *("cell", "status", "worst", "findings", "plates", "plates_seen", "view", "image"),
        *("captured_at", "drift_pixels", "note", "reason_codes", "frame_id"),
    )

    EQUIPMENT_COLUMNS: ClassVar[tuple[str, ...]] = (*COLUMNS, "asset", "max_celsius")

    cell: str
    status: Status
    worst: str = ""
    findings: int = 0
    plates: int | None = None
    plates_seen: int | None = None
    view: str = ""
    image: str = ""
    captured_at: datetime | None = None
    drift_pixels: float | None = None
    asset: str = ""
    max_celsius: float | None = None


@dataclass
class CellResult:
    """What one frame shows of one cell, or the result of one image of equipment.

    Attributes:
        thumbnail: The image to show `findings` on, if thumbnails were requested.
        is_inlet_known: Whether `thumbnail` is oriented with the inlet on the left.
        camera: For equipment, the settings that the temperatures were computed with.
        visible_plates: The numbers of the plates that were validly measured. One without a finding
            is sound. Empty if the plates cannot be numbered, unless all of them are sound.
    """

    record: CellRecord
    findings: list[PlateFinding | DeviceFinding] = field(default_factory=list)
    thumbnail: Thumbnail | None = None
    is_inlet_known: bool = False
    camera: CameraSettings | None = None
    visible_plates: list[int] = field(default_factory=list)


@dataclass(kw_only=True)
class FrameResult:
    """The result of one input image: a frame of a site, a crop or an image of equipment.

    Attributes:
        id: A hash of the view, the capture time and the content. It is the same whenever the same
            frame is inspected, and does not depend on the directory of the file.
        view: The site's view, or else the name of the crop or image. Empty if no view matches.
        content_digest: The SHA-256 of the pixels, or of the file if it cannot be decoded.
        model_digest: The SHA-256 of the model file, or "rules".
        failure: Why the whole frame could not be used. Its message names the file.
        notices: The assumptions that the result depends on.
    """

    id: str
    image: str
    view: str
    captured_at: datetime | None
    content_digest: str
    model_digest: str = ""
    cells: list[CellResult] = field(default_factory=list)
    failure: Reason | None = None
    notices: list[Reason] = field(default_factory=list)

    @property
    def is_valid_input(self) -> bool:
        """Whether the file was decoded, assigned to a view and accepted by the detector."""
        invalid_codes = ReasonCode.INVALID_IMAGE, ReasonCode.UNKNOWN_VIEW
        return not self.failure or self.failure.code not in invalid_codes


@dataclass
class Inspection:
    """The current state of every cell or image in a set of frames.

    Attributes:
        findings: Ordered from the most to the least urgent.
        cells: In the order of the site file, or of the images.
        job: For equipment, the details of the job file.
        problems: A message for each image that could not be used.
        notices: The assumptions that the result depends on.
    """

    model: str
    simulated_only: bool
    is_equipment: bool
    limits: Limits
    site: str = ""
    job: Job | None = None
    model_digest: str = ""
    findings: list[PlateFinding | DeviceFinding] = field(default_factory=list)
    cells: list[CellRecord] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def capture_period(self) -> tuple[datetime, datetime] | None:
        """The first and last capture times, in the cameras' local time. None if none is known."""
        times = [cell.captured_at.replace(tzinfo=None) for cell in self.cells if cell.captured_at]
        return (min(times), max(times)) if times else None

    @property
    def status_counts(self) -> dict[Status, int]:
        """The number of cells of each status."""
        counts = Counter(cell.status for cell in self.cells)
        return {status: counts[status] for status in Status}
