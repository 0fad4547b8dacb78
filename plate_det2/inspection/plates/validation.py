"""Checks that the pixel values of a cell can be read as temperatures."""

import numpy as np

from plate_det2.images import ImageKind, ThermalImage
from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.reasons import Reason, ReasonCode

# The electrolyte is water-based, and the sensor offset of a camera can add to either limit.
PLAUSIBLE_CELSIUS = (-5.0, 110.0)
# An auto-ranged image has few pixels at each end of its range. A clipped one has many.
MAX_AUTO_RANGE_TAIL = 0.03
# Of the range of the cell, by which the ends of a black-hot image are brighter than its plates.
MIN_INVERTED_MARGIN = 0.03


def is_auto_ranged(image: ThermalImage) -> bool:
    """Return whether an 8-bit image was stretched from its coldest to its hottest pixel."""
    if image.kind is not ImageKind.GRAY:
        return False
    tails = np.mean(image.pixels <= 1), np.mean(image.pixels >= 254)
    return all(0 < tail < MAX_AUTO_RANGE_TAIL for tail in tails)


def check_temperatures(cells: list[CellImage]) -> Reason | None:
    """Return why the temperatures of a frame's cells are implausible, or None."""
    if cells[0].image.celsius is None:
        return None
    median = float(np.median([cell.median_kelvin or 0 for cell in cells]))
    low, high = PLAUSIBLE_CELSIUS
    if low <= median <= high:
        return None
    message = (
        f"the cells are at {median:.0f} Celsius, outside {low:g} to {high:g}. "
        "Check the unit, or the gain and offset"
    )
    return Reason(ReasonCode.IMPLAUSIBLE_TEMPERATURES, message)


def check_polarity(cells: list[CellImage]) -> Reason | None:
    """Return a reason if most cells of a frame without temperatures look black-hot."""
    if cells[0].image.kind not in (ImageKind.GRAY, ImageKind.COUNTS):
        return None
    is_inverted = [_is_inverted(cell) for cell in cells if len(cell.visible_row)]
    if 2 * sum(is_inverted) <= len(is_inverted):
        return None
    message = "the walls are brighter than the plates, as in a black-hot image. Export white-hot"
    return Reason(ReasonCode.INVERTED_POLARITY, message)


def _is_inverted(cell: CellImage) -> bool:
    """In a white-hot image the walls are cooler than the plates, and the inlet is hot."""
    low, median, high = np.quantile(cell.strips, (0.003, 0.5, 0.997))
    is_border_bright = cell.border_level - median > MIN_INVERTED_MARGIN * (high - low)
    return bool(is_border_bright and median - low > high - cell.border_level)
