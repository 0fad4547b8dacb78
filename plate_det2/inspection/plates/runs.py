"""Detection of runs of adjacent shorts, which raise any baseline of nearest neighbors.

A run starts with a step in temperature within one pitch, and stays above both the plates beside it
and the rest of the cell. The edge of a cloth is oblique and a warm patch is smooth, so neither has
such a step across several strips.
"""

from dataclasses import dataclass

import numpy as np

from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.numbering import MIN_PRESENCE, compute_plate_presence
from plate_det2.inspection.plates.temperature_rise import (
    SUBSAMPLE_COUNT,
    compute_median_of_three,
    compute_section_maximum,
    sample_pitches,
)

MIN_RUN_LENGTH = 5  # The neighbors of a shorter run are a valid baseline.
# In kelvin:
MIN_STEP = 6.0
MIN_RISE_OVER_FLANKS = 8.0
MIN_RISE_OVER_ONE_FLANK = 9.5  # A cloth that ends before the row does looks like such a run.
MIN_RISE_OVER_CELL = 5.0
MIN_MEMBER_RISE = 5.0
# As fractions of the run's rise:
MIN_EDGE_FRACTION = 0.55  # Within one pitch.
MIN_END_FRACTION = 0.55  # For the first and the last plate.
# Lost between the plates. Without it, a long run is the healthy part of a cell with cold plates.
MIN_MODULATION = 0.25
FLANK_LENGTH = 3
EDGE_STRIPS = 5


@dataclass(frozen=True)
class Run:
    """Adjacent hot plates.

    Attributes:
        phases: (N,) the phase of each plate, in pitches.
        rise: The median rise, in kelvin.
        is_cell_wide: Whether the run is the whole row, and `rise` is over another baseline.
    """

    phases: np.ndarray
    rise: float
    is_cell_wide: bool = False


def find_runs(cell: CellImage) -> tuple[CellImage, list[Run]]:
    """Return the runs, and the cell that their phases refer to, which is refitted without them."""
    if not cell.kelvin_per_unit or not cell.bars or len(cell.slots) < 3 * FLANK_LENGTH:
        return cell, []
    is_warm = _find_warm_sections(sample_pitches(cell, cell.slots.phases))
    if not is_warm.any() or (~is_warm).sum() < 2 * FLANK_LENGTH:
        return cell, []
    refitted = cell.exclude_slots(is_warm)
    phases = refitted.slots.phases
    values = sample_pitches(refitted, phases)
    is_plate = compute_plate_presence(refitted.slots, np.empty(0, int)) >= MIN_PRESENCE
    is_plate &= np.isin(np.arange(len(phases)), refitted.visible_row)
    candidates = []
    for step in (1, -1):
        oriented, is_flank = values[:, ::step], is_plate[::step]
        # The margin after the row can be as warm as a run.
        limit = min(len(phases), int(is_flank.argmax()) + (cell.plates or len(phases)) + 1)
        for start, offset in _find_steps(oriented, is_flank):
            if run := _grow_run(oriented[:, :limit], is_flank[:limit], start, offset):
                run_phases = np.sort(phases[::step][run[0]]) + offset / SUBSAMPLE_COUNT
                candidates.append(Run(run_phases, run[1]))
    runs = _merge_overlapping(candidates)
    return (refitted if runs else cell), runs


def _find_warm_sections(values: np.ndarray) -> np.ndarray:
    """Return which slots may be in a run, by their extremes, which do not depend on the phase."""
    extremes = np.stack([values.min(axis=2), values.max(axis=2)], axis=2)
    margin = values.shape[1] // 10
    inner = np.sort(extremes[:, margin : values.shape[1] - margin], axis=1)
    excess = compute_section_maximum(extremes - inner[:, inner.shape[1] // 4, None]).max(axis=1)
    kernel = np.ones(MIN_RUN_LENGTH)
    is_start = np.convolve(excess >= MIN_RISE_OVER_FLANKS, kernel, "valid") >= MIN_RUN_LENGTH - 1
    return np.convolve(is_start, kernel) > 0


def _merge_overlapping(candidates: list[Run]) -> list[Run]:
    """Extend the hottest of overlapping runs by those that are nearly as hot."""
    runs: list[Run] = []
    for candidate in sorted(candidates, key=lambda run: -run.rise):
        for index, run in enumerate(runs):
            before, after = (
                run.phases[0] - candidate.phases[0],
                candidate.phases[-1] - run.phases[-1],
            )
            if max(before, after) < len(candidate.phases):
                if candidate.rise >= 0.75 * run.rise:
                    steps = np.arange(
                        -max(0, round(before)), len(run.phases) + max(0, round(after))
                    )
                    runs[index] = Run(run.phases[0] + steps, run.rise)
                break
        else:
            runs.append(candidate)
    return runs


def _find_steps(values: np.ndarray, is_plate: np.ndarray) -> list[tuple[int, int]]:
    """Return the slot and the subsample of each sustained upward step after a flank of plates."""
    first, second, third = values[:, :-2], values[:, 1:-1], values[:, 2:]
    flank = compute_median_of_three(first, second, third)[:, :-FLANK_LENGTH]
    inside = np.minimum(np.minimum(first, second), third)[:, FLANK_LENGTH:]
    steps = compute_section_maximum(inside - flank)
    return [
        (int(index) + FLANK_LENGTH, int(steps[index].argmax()))
        for index in np.flatnonzero(steps.max(axis=1) >= MIN_STEP)
        if is_plate[max(0, index - 1) : index + FLANK_LENGTH].sum() >= 2
    ]


def _grow_run(
    values: np.ndarray, is_plate: np.ndarray, start: int, offset: int
) -> tuple[np.ndarray, float] | None:
    """Return the slots and the rise of the run that begins at `start`, if it is one."""
    if start + MIN_RUN_LENGTH > values.shape[1]:
        return None
    baseline = compute_median_of_three(*values[:, start - FLANK_LENGTH : start].swapaxes(0, 1))
    excess = compute_section_maximum(values[:, start:, offset] - baseline[:, offset, None])
    threshold = max(MIN_MEMBER_RISE, 0.4 * excess[:FLANK_LENGTH].min())
    length = int(np.append(excess >= threshold, False).argmin())
    if length < MIN_RUN_LENGTH:
        return None
    is_strong = excess[:length] >= MIN_END_FRACTION * np.quantile(excess[:length], 0.75)
    end = start + length - int(is_strong[::-1].argmax())
    if end - start < MIN_RUN_LENGTH:
        return None

    profile, min_rise = np.median(values[:, start:end], axis=1), MIN_RISE_OVER_ONE_FLANK
    if is_plate[end : end + FLANK_LENGTH + 1].sum() >= 2:
        baseline = np.maximum(baseline, np.median(values[:, end : end + FLANK_LENGTH], axis=1))
        min_rise = MIN_RISE_OVER_FLANKS
    rises = compute_section_maximum(profile - baseline)
    rise = float(rises[offset])
    is_other = is_plate.copy()
    is_other[start:end] = False
    others = np.median(values[:, is_other, offset], axis=1)
    edge = values[:, start, offset] - values[:, start - 1, offset]
    if (
        rise < min_rise
        or is_other.sum() < 2 * FLANK_LENGTH
        or compute_section_maximum(profile[:, offset] - others) < MIN_RISE_OVER_CELL
        or compute_section_maximum(edge, EDGE_STRIPS) < MIN_EDGE_FRACTION * rise
        or (end - start > is_other.sum() and rise - rises.min() < MIN_MODULATION * rise)
    ):
        return None
    return np.arange(start, end), rise
