"""Which plates of a cell were validly measured."""

from dataclasses import dataclass, field

import numpy as np

from plate_det2.inspection.plates.fault_finder import FaultSearch
from plate_det2.inspection.plates.numbering import (
    MIN_PRESENCE,
    RowAlignment,
    compute_plate_presence,
    measure_row,
)
from plate_det2.inspection.plates.slots import Slots, compute_slots
from plate_det2.inspection.reasons import Reason, ReasonCode

# A slot without the typical profile is hidden if it is flat, or is one of this many in a row.
# Otherwise a fold or a hot contact only disturbs its profile.
MIN_TEXTURED_COVER_LENGTH = 4
MAX_TEXTURED_COVER_SIMILARITY = 0.25


@dataclass(frozen=True)
class Coverage:
    """The plates of a cell that were validly measured.

    Attributes:
        visible_count: Their number, at most the stated plate count.
        visible_plates: Their numbers from the inlet. Empty if they cannot be numbered.
        reasons: Which plates were not measured, and why.
    """

    visible_count: int = 0
    visible_plates: list[int] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)


def assess_coverage(
    search: FaultSearch, alignment: RowAlignment, inlet_first: bool | None
) -> Coverage:
    """Find the plates that are covered, or that saturate the sensor without being a finding."""
    cell, slots, faults = search.cell, search.slots, search.fault_slots
    plates = cell.plates
    row = search.row
    if not (plates and cell.bars and row):
        return Coverage()
    first = row.first if alignment.first is None else alignment.first
    count = row.length if alignment.first is None else plates
    indices = np.arange(first, first + count)
    is_inside = (indices >= 0) & (indices < len(slots))
    is_hidden = _find_hidden_slots(slots, faults).take(indices, mode="clip") | ~is_inside
    is_saturated = cell.find_saturated_positions(slots.centers).take(indices, mode="clip")
    is_saturated &= ~is_hidden & ~np.isin(indices, faults)

    missing_count = 0
    if row.length < plates and (missing_count := _count_missing_plates(search, faults)):
        if alignment.first is not None:
            is_hidden |= (indices < row.first) | (indices > row.last)
            missing_count = 0
    elif count > 1:
        is_hidden[[0, -1]] &= is_hidden[[1, -2]]

    is_numbered = alignment.first is not None and inlet_first is not None
    numbers = np.arange(1, count + 1)[:: -1 if inlet_first is False else 1]
    reasons = []
    for mask, code, state in (
        (is_hidden, ReasonCode.PLATES_HIDDEN, "hidden"),
        (is_saturated, ReasonCode.SATURATED, "at the top of the sensor's range"),
    ):
        if mask.any():
            message = f"{mask.sum()} of {plates} plates are {state}"
            if inlet_first is not None:
                prefix = "" if is_numbered else "about "
                message += f": {prefix}{_format_ranges(np.sort(numbers[mask]))}"
            reasons.append(Reason(code, message))
    if missing_count:
        message = (
            f"the row shows {plates - missing_count} plates, not {plates}: "
            "an end is hidden, or the stated count is wrong"
        )
        reasons.append(Reason(ReasonCode.ROW_END_HIDDEN, message))
    is_visible = ~(is_hidden | is_saturated)
    visible_count = max(0, plates - missing_count - int((~is_visible).sum()))
    return Coverage(
        visible_count, sorted(numbers[is_visible].tolist()) if is_numbered else [], reasons
    )


def _find_hidden_slots(slots: Slots, faults: np.ndarray) -> np.ndarray:
    is_absent = compute_plate_presence(slots, faults) < MIN_PRESENCE
    is_hidden = is_absent & slots.is_flat
    kernel = np.ones(MIN_TEXTURED_COVER_LENGTH)
    is_unlike = is_absent & (slots.template_similarity < MAX_TEXTURED_COVER_SIMILARITY)
    if len(slots) >= len(kernel):
        is_hidden |= np.convolve(np.convolve(is_unlike, kernel, "valid") == len(kernel), kernel) > 0
    # The edge of a cover is neither flat nor like a plate.
    return is_hidden | is_absent & (np.convolve(is_hidden, [1, 0, 1])[1:-1] > 0)


def _count_missing_plates(search: FaultSearch, faults: np.ndarray) -> int:
    """Return by how many plates the visible row is shorter than the stated one."""
    cell, slots = search.cell, search.slots
    assert cell.plates and cell.bars
    rows = [search.row]
    # Without a fault, the slots need not be centered on the cathodes.
    for offset in () if len(faults) else (0.5, 0.25, 0.75):
        if rows[-1] and rows[-1].length >= cell.plates:
            break
        rows.append(
            measure_row(
                compute_slots(cell.strips, cell.bars, slots.phases[0] + offset), faults, np.empty(0)
            )
        )
    return max(0, cell.plates - max(row.length if row else 0 for row in rows))


def _format_ranges(numbers: np.ndarray) -> str:
    """Format increasing integers as ranges, such as "3, 7-9"."""
    groups = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return ", ".join(
        f"{group[0]}-{group[-1]}" if len(group) > 1 else str(group[0]) for group in groups
    )
