"""Machine-readable reasons for a status, a withheld plate number or an unusable frame."""

from dataclasses import dataclass
from enum import StrEnum, auto


class ReasonCode(StrEnum):
    """A stable identifier. Its value is the lowercase name, and is stored in users' files."""

    # Frames
    INVALID_IMAGE = auto()
    UNKNOWN_VIEW = auto()
    BLANK_FRAME = auto()
    VIEW_MOVED = auto()
    REFERENCE_MISMATCH = auto()
    MIRRORED_FRAME = auto()
    FROZEN_FRAME = auto()
    INVERTED_POLARITY = auto()
    IMPLAUSIBLE_TEMPERATURES = auto()
    GRAY_RANGE_ASSUMED = auto()
    AUTO_RANGED = auto()

    # Cells
    NO_BARS = auto()
    PLATES_HIDDEN = auto()
    LOW_CONTRAST = auto()
    INLET_CONFLICT = auto()
    MULTIPLE_FRAMES = auto()
    EARLIER_FAULT = auto()
    LATEST_FRAME_UNUSABLE = auto()
    PATTERN_CHANGED = auto()
    COLD_CELL = auto()
    HOT_CELL = auto()

    # Plates
    MISSED_BY_MODEL = auto()
    PLATE_COUNT_CONFLICT = auto()
    ROW_END_HIDDEN = auto()
    INLET_UNKNOWN = auto()
    BETWEEN_PLATES = auto()
    OUTSIDE_ROW = auto()
    ADJACENT_SHORTS = auto()
    OPEN_CIRCUIT = auto()

    # Equipment
    NO_TEMPERATURES = auto()
    NO_DEVICE = auto()
    AMBIENT_MISSING = auto()
    HOTTER_BACKGROUND = auto()
    ASSET_MISSING = auto()
    PIXELS_MISSING = auto()
    OUTSIDE_DEVICES = auto()
    SUN_IN_VIEW = auto()
    POSSIBLE_SUN = auto()
    SATURATED = auto()


@dataclass(frozen=True, slots=True)
class Reason:
    """A code for programs, and a message for people. The wording of `message` may change."""

    code: ReasonCode
    message: str
