"""Determination of the inlet end, from which plates are numbered."""

import numpy as np

from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.reasons import Reason, ReasonCode

MIN_LOG_ODDS = float(np.log(4))  # To decide the inlet end, or to contradict a stated one.
# The warmer port gives these log odds for each kelvin of difference, up to a limit.
LOG_ODDS_PER_KELVIN = 0.5
MAX_THERMAL_LOG_ODDS = 3.0


def measure_port_difference(cell: CellImage, row_start: float, row_end: float) -> float:
    """Return the kelvin by which the port at the start is warmer than that at the end.

    Args:
        cell: The result is 0 without a temperature scale, or without a margin at each end.
        row_start: The outer edge of the first plate, in pixels along the cell.
        row_end: The outer edge of the last plate.
    """
    gap = cell.spacing.pitch / 4
    margins = (
        cell.strips[2:-2, : max(0, int(row_start - gap))],
        cell.strips[2:-2, int(row_end + gap) + 1 :],
    )
    if not cell.kelvin_per_unit or min(margin.shape[1] for margin in margins) < 2:
        return 0.0
    # A port is a spot, so it stands out from the other strips at its position, unlike a wall.
    peaks = [float((margin - _get_background(margin)).max()) for margin in margins]
    return (peaks[0] - peaks[1]) * cell.kelvin_per_unit


def _get_background(margin: np.ndarray) -> np.ndarray:
    """Return the level of each column beside a port, whether the port is warm or cold."""
    return np.maximum(np.minimum(margin[0], margin[-1]), np.median(margin))


def resolve_inlet(
    stated: bool | None, detected_log_odds: float, port_difference: float
) -> tuple[bool | None, Reason | None]:
    """Check the stated inlet against the evidence.

    Args:
        stated: Whether the settings put the inlet at the start of the cell, or None.
        detected_log_odds: A model's log odds that the inlet is at the start.
        port_difference: Kelvin, positive if the temperatures of the ports put it at the start.

    Returns:
        Whether the inlet is at the start, or None if that is unknown, and any conflict.
    """
    if stated is None:
        return (detected_log_odds > 0 if abs(detected_log_odds) >= MIN_LOG_ODDS else None), None
    thermal = np.clip(
        LOG_ODDS_PER_KELVIN * port_difference, -MAX_THERMAL_LOG_ODDS, MAX_THERMAL_LOG_ODDS
    )
    sign = -1 if stated else 1
    if sign * (detected_log_odds + thermal) < MIN_LOG_ODDS:
        return stated, None
    message = "the detected inlet is not at the stated end"
    if sign * detected_log_odds < MIN_LOG_ODDS:
        message += f", by a difference of {abs(port_difference):.0f} K between the ports"
    return None, Reason(ReasonCode.INLET_CONFLICT, message)
