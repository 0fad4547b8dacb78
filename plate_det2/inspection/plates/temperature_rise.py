"""The temperature of each plate relative to the healthy plates of its cell.

A plate is compared with the same strips of other plates, so the pattern of the bars cancels. The
measurement uses fixed thresholds, so that the user's limits change severities and never rises.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plate_det2.inspection.limits import PlateLimits
from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.numbering import find_visible_row
from plate_det2.inspection.plates.pitch import STRIP_COUNT, BarPattern
from plate_det2.inspection.plates.slots import Slots, sample_strips

NEIGHBOR_COUNT = 3  # The healthy plates on each side that a plate is compared with.
MIN_HOT_STRIPS = 4  # A hot contact on the busbar covers fewer.
WARM_KELVIN = 4.0  # A plate this much over the running baseline is not used as a neighbor.
PHASOR_UNIT_KELVIN = 9.0
CROSSTALK = 0.12  # The fraction of a fault's rise that appears on the adjacent plate.
MIN_SHARPNESS = 0.25  # The fraction of a mild fault's rise that is lost within half a pitch.
MIN_RIDGE = 0.15  # The same on both sides, for a line that is neither crosstalk nor a port.
SUBSAMPLE_COUNT = 8  # Per pitch.
_SAMPLE_OFFSETS = np.array([-0.5, -0.1, 0.1, 0.5])


@dataclass(frozen=True)
class TemperatureRises:
    """Measurements of each of N slots, in kelvin.

    Attributes:
        rise: (N,) over the healthy neighbors, along the hottest section of the plate.
        by_strip: (strips, N) the rise in each strip.
        sharpness: (N,) the rise over that of the cooler adjacent gap.
        ridge: (N,) the temperature over both adjacent gaps, along most of the plate.
        centers: (strips, N) the temperature at the center of the slot.
        healthy: The indices of the slots that served as neighbors.
    """

    rise: np.ndarray
    by_strip: np.ndarray
    sharpness: np.ndarray
    ridge: np.ndarray
    centers: np.ndarray
    healthy: np.ndarray

    @property
    def peak(self) -> np.ndarray:
        """(N,) the rise over two strips, which predicts the severity but admits hot contacts."""
        return compute_section_maximum(self.by_strip, 2)


def sample_pitches(
    cell: CellImage, phases: np.ndarray, spacing: BarPattern | None = None
) -> np.ndarray:
    """Return (strips, N, SUBSAMPLE_COUNT) kelvin over the pitch that follows each of `phases`."""
    assert cell.kelvin_per_unit
    offsets = np.arange(SUBSAMPLE_COUNT) / SUBSAMPLE_COUNT
    positions = (spacing or cell.spacing).get_position(phases[:, None] + offsets)
    return sample_strips(cell.strips, positions) * cell.kelvin_per_unit


def compute_line_phasors(cell: CellImage) -> tuple[complex, complex]:
    """Return the phasors of the hot lines and of the cold lines. One F2 has a magnitude near 1."""
    if not cell.kelvin_per_unit or not len(row := cell.visible_row):
        return 0j, 0j
    phases = cell.slots.phases[max(row[0] - 3, 0) : row[-1] + 4]
    values = sample_pitches(cell, phases)
    rise = (values - _compute_running_baseline(values)).reshape(STRIP_COUNT, -1)
    half = SUBSAMPLE_COUNT // 2
    center, before, after = rise[:, half:-half], rise[:, : -2 * half], rise[:, 2 * half :]
    # A line differs from both positions half a pitch away.
    hot = compute_section_maximum(center - np.maximum(before, after))
    cold = np.median(np.minimum(before, after) - center, axis=0)
    carrier = np.exp(2j * np.pi * (phases[0] + np.arange(half, len(hot) + half) / SUBSAMPLE_COUNT))
    # Adjacent cold plates form a block, whose edges are half a pitch from their centers.
    deficit = -np.median(rise, axis=0).clip(max=0)
    edges = np.abs(
        deficit[half + 1 : len(hot) + half + 1] - deficit[half - 1 : len(hot) + half - 1]
    )
    edge_phasor = -((edges / PHASOR_UNIT_KELVIN) ** 2) @ carrier
    hot_phasor, cold_phasor = (np.stack([hot, cold]).clip(0) / PHASOR_UNIT_KELVIN) ** 2 @ carrier
    return complex(hot_phasor), complex(cold_phasor + edge_phasor)


def measure_rises(cell: CellImage, slots: Slots, faults: np.ndarray) -> TemperatureRises:
    """Measure every slot. The slots `faults`, and others that are warm, are not neighbors."""
    assert cell.kelvin_per_unit
    positions = cell.spacing.get_position(slots.phases[:, None] + _SAMPLE_OFFSETS)
    values = sample_strips(cell.strips, positions) * cell.kelvin_per_unit
    centers = values[..., 1:3].mean(axis=2)
    row = find_visible_row(slots) if cell.bars else np.empty(0, int)
    row = row if len(row) > 2 * NEIGHBOR_COUNT else np.arange(len(slots))
    over_baseline = centers[:, row] - _compute_running_baseline(centers[:, row])
    is_normal = compute_section_maximum(over_baseline) <= WARM_KELVIN
    is_normal &= np.median(over_baseline, axis=0) > -2 * WARM_KELVIN
    if cell.bars:
        is_normal &= ~slots.is_flat[row]
    healthy = np.setdiff1d(row[is_normal], faults)
    healthy = healthy if len(healthy) else row
    # The warmer side is the baseline, or the plates beside a cloth would be faults.
    excess = values - np.maximum(
        *(compute_side_baseline(values, healthy, side) for side in (-1, 1))
    )
    by_strip = excess[..., 1:3].mean(axis=2)
    return TemperatureRises(
        rise=compute_section_maximum(by_strip),
        by_strip=by_strip,
        sharpness=compute_section_maximum(by_strip - excess[..., [0, 3]].min(axis=2)),
        ridge=np.median(centers - values[..., [0, 3]].max(axis=2), axis=0),
        centers=centers,
        healthy=healthy,
    )


def compute_side_baseline(values: np.ndarray, healthy: np.ndarray, side: int) -> np.ndarray:
    """Return the median of the nearest `healthy` slots (axis 1) before (-1) or after (1) each.

    Near an end of the row, the outermost healthy slots are used.
    """
    indices = np.arange(values.shape[1])
    if side > 0:
        start = np.searchsorted(healthy, indices, "right")
    else:
        start = np.searchsorted(healthy, indices) - NEIGHBOR_COUNT
    start = start.clip(0, max(0, len(healthy) - NEIGHBOR_COUNT))
    nearest = healthy.take(start + np.arange(NEIGHBOR_COUNT)[:, None], mode="clip")
    return compute_median_of_three(*values[:, nearest].swapaxes(0, 1))


def compute_median_of_three(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    """Return the elementwise median, several times faster than `np.median`."""
    return np.maximum(np.minimum(first, second), np.minimum(np.maximum(first, second), third))


def find_hot_slots(slots: Slots, rises: TemperatureRises, limits: PlateLimits) -> np.ndarray:
    """Return the slots whose rise is not crosstalk, a warm patch or a pipe outside the row."""
    if not len(row := find_visible_row(slots)):
        return row
    rise = rises.rise
    padded = np.pad(rise, 1)
    is_line = rises.ridge > MIN_RIDGE * rise
    net_rise = rise - CROSSTALK * np.maximum(padded[:-2], padded[2:]).clip(0) * ~is_line
    is_sharp = rises.sharpness > MIN_SHARPNESS * rise
    is_hot = (net_rise >= limits.F1) & (is_sharp | (net_rise >= max(limits.F2, PlateLimits().F2)))
    # Faults at an end mask their bars. Unlike a port, they are thin lines across the cell.
    is_hot_line = is_hot & is_line
    first, last = row[0] + 1, row[-1] - 1
    while is_hot_line[max(first - 4, 0) : first].any():
        first -= 1
    while is_hot_line[last + 1 : last + 5].any():
        last += 1
    return first + np.flatnonzero(is_hot[first : last + 1])


def _compute_running_baseline(values: np.ndarray) -> np.ndarray:
    """Return the 5th lowest of the 13 slots (axis 1) around each, which 8 faults cannot raise."""
    padding = [(0, 0), (6, 6), (0, 0)][: values.ndim]
    return np.sort(sliding_window_view(np.pad(values, padding, "reflect"), 13, axis=1))[..., 4]


def compute_section_maximum(by_strip: np.ndarray, strip_count: int = MIN_HOT_STRIPS) -> np.ndarray:
    """Return the highest value that `strip_count` consecutive strips (axis 0) all reach."""
    count = len(by_strip) - strip_count + 1
    minimum = by_strip[:count]
    for start in range(1, strip_count):
        minimum = np.minimum(minimum, by_strip[start : start + count])
    return minimum.max(axis=0)
