"""The orientation and capture time tags, which EXIF and TIFF have in common."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

import numpy as np

# The names of the time, fractional second and UTC offset tags, in order of preference.
_TIME_TAGS = (
    ("DateTimeOriginal", "SubsecTimeOriginal", "OffsetTimeOriginal"),
    ("DateTimeDigitized", "SubsecTimeDigitized", "OffsetTimeDigitized"),
    ("DateTime", "SubsecTime", "OffsetTime"),
)
_TIMESTAMP = re.compile(r"(\d{4})[-:/.](\d\d)[-:/.](\d\d)[ T]+(\d\d:\d\d.*)")


def is_transposing(orientation: int) -> bool:
    """Return whether an EXIF orientation swaps the width and the height."""
    return orientation in (5, 6, 7, 8)


def get_oriented_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Return the (width, height) that `apply_exif_orientation` gives for a stored `size`."""
    return size[::-1] if is_transposing(orientation) else size


def apply_exif_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of (H, W, ...) `pixels` as viewers and labeling tools display them."""
    if is_transposing(orientation):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def parse_timestamp(text: str) -> datetime | None:
    """Parse a year-first date with a time and an optional UTC offset. Returns None otherwise."""
    if match := _TIMESTAMP.fullmatch(text.strip("\0 ")):
        with suppress(ValueError):
            return datetime.fromisoformat("{}-{}-{}T{}".format(*match.groups()))
    return None


def parse_capture_time(tags: Mapping[str, object]) -> datetime | None:
    """Return the capture time in EXIF or TIFF `tags`, keyed by name, or None if there is none."""
    for names in _TIME_TAGS:
        time, fraction, offset = (str(tags.get(name, "")).strip("\0 ") for name in names)
        suffix = f".{fraction}" if fraction.isdecimal() else ""
        suffix += offset if re.fullmatch(r"[-+]\d\d:\d\d|Z", offset) else ""
        if captured_at := parse_timestamp(time + suffix) or parse_timestamp(time):
            return captured_at
    return None
