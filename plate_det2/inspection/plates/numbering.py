"""Location of the first cathode among the slots.

A row of the stated plate count is matched to the visible plates at every offset. No margin is
assumed, and the numbers are withheld if two offsets match equally well.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from plate_det2.inspection.plates.pitch import BarPattern
from plate_det2.inspection.plates.slots import Slots, compute_slots
from plate_det2.inspection.reasons import Reason, ReasonCode

# Scores are in plates: a slot that clearly holds one contributes 1.
MIN_PRESENCE = 0.4  # At this score, a slot is considered to hold a plate.
MIN_SCORE_MARGIN = 0.2  # Offsets whose scores differ by less are tied.
MAX_SURPLUS = 1.6  # The presence outside the row that is attributed to walls and pipes.
MIN_VISIBLE_FRACTION = 0.5
MAX_CENTER_ERROR = 0.3  # In pitches. A count that is off by one gives 0.5.
END_PRESENCE = 0.47  # A slot at an end belongs to the measured row above this presence.
MAX_BAR_AMPLITUDE = 2.5  # Relative to the typical profile.
UNCERTAIN_PRESENCE = 0.55
MIN_PORT_DISTANCE = 0.6  # In pitches, from the center of a port to that of a plate.
END_EDGE_WEIGHT = 0.5
# How much less well than the measured ends those of the stated row may fit.
MAX_INLET_END_LOSS = 0.25
MAX_INLET_END_LOSS_WITH_REFERENCE = 0.05
MAX_OUTLET_END_LOSS = 0.45


@dataclass(frozen=True)
class RowAlignment:
    """The slot of the first cathode along the image, or the reason why it is unknown."""

    first: int | None
    failure: Reason | None = None


@dataclass(frozen=True)
class MeasuredRow:
    """The visible row, independently of the stated plate count.

    Attributes:
        start_losses: (slots,) how much less well each slot fits as the first plate than `first`.
        end_losses: (slots,) the same for the last plate.
    """

    first: int
    last: int
    start_losses: np.ndarray
    end_losses: np.ndarray

    @classmethod
    def from_scores(cls, start_scores: np.ndarray, end_scores: np.ndarray) -> "MeasuredRow":
        """Create the row whose ends have the highest scores."""
        first, last = int(start_scores.argmax()), int(end_scores.argmax())
        return cls(first, last, start_scores[first] - start_scores, end_scores[last] - end_scores)

    def get_losses(self, first: int, plates: int) -> tuple[float, float]:
        """Return the losses at the start and at the end of a row of `plates` from slot `first`."""
        last = first + plates - 1
        start_loss = self.start_losses[first] if first >= 0 else 1
        return float(start_loss), float(self.end_losses[last] if last < len(self.end_losses) else 1)

    @property
    def length(self) -> int:
        """The number of slots from `first` to `last`."""
        return self.last - self.first + 1


def compute_plate_presence(slots: Slots, faults: np.ndarray) -> np.ndarray:
    """Return the (slots,) confidence from 0 to 1 of a plate, given the slot indices `faults`."""
    presence = np.clip((slots.template_similarity - 0.3) / 0.65, 0, 1)
    # A fault implies a plate, and makes the profiles of the adjacent slots uninformative.
    padded = np.concatenate([[0], presence, [0]])
    if len(faults):
        adjacent = np.concatenate([faults, faults + 2])
        padded[adjacent] = np.maximum(padded[adjacent], MIN_PRESENCE)
        padded[faults + 1], padded[[0, -1]] = 1, 0
    # An isolated bar is a wall or a pipe.
    return np.minimum(padded[1:-1], 2 * np.maximum(padded[:-2], padded[2:]))


def find_visible_row(slots: Slots) -> np.ndarray:
    """Return the slot indices from the first visible plate to the last."""
    is_present = compute_plate_presence(slots, np.empty(0, int)) >= MIN_PRESENCE
    # The rim of a port can resemble two bars, but not three.
    run_start_indices = np.flatnonzero(is_present[:-2] & is_present[1:-1] & is_present[2:])
    return (
        np.arange(run_start_indices[0], run_start_indices[-1] + 3)
        if len(run_start_indices)
        else run_start_indices
    )


def estimate_row_center(strips: np.ndarray, bars: BarPattern, plates: int) -> float | None:
    """Return the center of the row in pixels, if both ends are visible. It needs no fault."""
    centers = []
    for phase in np.arange(4) / 4:
        slots = compute_slots(strips, bars, phase)
        presence = np.flatnonzero(compute_plate_presence(slots, np.empty(0, int)) >= MIN_PRESENCE)
        if len(presence) and abs(presence[-1] - presence[0] + 1 - plates) <= 1:
            centers.append(slots.centers[presence[[0, -1]]].mean())
    return float(np.mean(centers)) if len(centers) >= 3 else None


def measure_row(slots: Slots, faults: np.ndarray, port_positions: np.ndarray) -> MeasuredRow | None:
    """Locate each end of the row by itself. `locate_first_plate` documents the arguments."""
    # A fault outside the visible bars that has no profile of its own may be a wall.
    has_no_bar = (slots.template_similarity < MIN_PRESENCE) & (
        slots.relative_amplitude < MAX_BAR_AMPLITUDE
    )
    outer_slots = faults + np.where(faults > len(slots) / 2, 1, -1)
    is_outer = ~np.isin(faults, find_visible_row(slots))
    is_outer &= slots.template_similarity.take(outer_slots, mode="clip") < 0.55
    is_lone = ~(np.isin(faults + 1, faults) | np.isin(faults - 1, faults))
    is_uncertain = has_no_bar[faults] & is_outer & is_lone
    uncertain, faults = faults[is_uncertain], faults[~is_uncertain]
    presence = compute_plate_presence(slots, faults)
    is_present = presence >= MIN_PRESENCE
    run_start_indices = np.flatnonzero(is_present[:-2] & is_present[1:-1] & is_present[2:])
    if not len(run_start_indices):
        return None
    presence[uncertain] = UNCERTAIN_PRESENCE
    # A slot with a strong, atypical profile is a fault or a port, and is no evidence either way.
    is_disturbed = slots.relative_amplitude > MAX_BAR_AMPLITUDE
    is_disturbed &= slots.template_similarity > -0.5
    gains = np.maximum(presence, MIN_PRESENCE * is_disturbed) - END_PRESENCE
    for fault in faults:
        # The slot outside a fault at the end of the row is not presumed to hold a plate.
        step = 1 if fault > len(slots) / 2 else -1
        outer, beyond = fault + step, fault + 2 * step
        if (
            0 <= outer < len(slots)
            and outer not in faults
            and not (0 <= beyond < len(slots) and is_present[beyond])
        ):
            gains[outer] = np.clip(slots.template_similarity[outer] - 0.3, 0.15, 1) - END_PRESENCE
    # Plates between two visible sections are hidden, and do not end the row.
    gains[run_start_indices[0] + 2 : run_start_indices[-1] + 1] = 1 - END_PRESENCE
    for port in slots.get_index(port_positions):
        distances = (np.arange(len(slots)) - port) * (1 if port < len(slots) / 2 else -1)
        gains[distances < MIN_PORT_DISTANCE] = -END_PRESENCE
    totals = np.r_[0, gains.cumsum()]
    edges = END_EDGE_WEIGHT * _compute_edge_scores(slots, faults, port_positions)
    row = MeasuredRow.from_scores((edges - totals)[:-1], (edges + totals)[1:])
    return row if row.length > 0 else None


def locate_first_plate(
    slots: Slots,
    plates: int,
    faults: np.ndarray,
    port_positions: np.ndarray,
    get_expected_center: Callable[[], float | None] = lambda: None,
    inlet_first: bool | None = None,
    reference_row: MeasuredRow | None = None,
) -> RowAlignment:
    """Match a row of cathodes to the slots.

    Args:
        slots: Slots that are centered on cathodes.
        plates: The stated number of cathodes.
        faults: The indices of the slots that hold faults.
        port_positions: The detected inlet and outlet in pixels, which bound the row.
        get_expected_center: Returns the row's center in pixels according to other cells. It is
            called only if an end is hidden.
        inlet_first: Whether the inlet is at the start, or None if that is unknown.
        reference_row: The row of the reference frame, on the same slots.
    """
    presence = compute_plate_presence(slots, faults)
    rows = sliding_window_view(np.pad(presence, plates), plates)
    first_slots = np.arange(len(rows)) - plates
    coverage = rows.sum(axis=1)
    if coverage.max() < MIN_VISIBLE_FRACTION * plates:
        return RowAlignment(
            None, Reason(ReasonCode.PLATES_HIDDEN, "too few hanger bars are visible")
        )
    if presence.sum() - coverage.max() > MAX_SURPLUS:
        return RowAlignment(
            None,
            Reason(ReasonCode.PLATE_COUNT_CONFLICT, f"the cell shows more than {plates} plates"),
        )

    row = measure_row(slots, faults, port_positions)
    if row is None:
        return RowAlignment(
            None, Reason(ReasonCode.PLATES_HIDDEN, "too few hanger bars are visible")
        )
    if reference_row and (
        abs(reference_row.first - row.first) <= 1 or abs(reference_row.last - row.last) <= 1
    ):
        # A cover or a fault at an end is in only one of the two images.
        row = MeasuredRow.from_scores(
            -(row.start_losses.clip(max=1) + reference_row.start_losses.clip(max=1)) / 2
            - 1e-3 * row.start_losses,
            -(row.end_losses.clip(max=1) + reference_row.end_losses.clip(max=1)) / 2
            - 1e-3 * row.end_losses,
        )
    max_inlet_loss = MAX_INLET_END_LOSS_WITH_REFERENCE if reference_row else MAX_INLET_END_LOSS
    max_losses = np.array([max_inlet_loss, MAX_OUTLET_END_LOSS])
    max_losses = (
        max_losses.min() if inlet_first is None else max_losses[:: 1 if inlet_first else -1]
    )
    losses = np.array(
        [row.get_losses(first, plates) for first in range(max(1, len(slots) - plates + 1))]
    )
    totals = np.append(losses.sum(axis=1), np.inf)
    best, runner_up = np.argsort(totals)[:2]
    is_match = (losses[best] <= max_losses).all()
    if not reference_row:
        is_match &= not _extends_onto_edge(slots, row, int(best), plates, inlet_first)
    if is_match and totals[runner_up] - totals[best] > MIN_SCORE_MARGIN:
        return RowAlignment(int(best))
    if row.length > plates:
        message = f"the cell shows {row.length} plates, not {plates}"
        return RowAlignment(None, Reason(ReasonCode.PLATE_COUNT_CONFLICT, message))

    # An end is hidden. Counting from the other requires evidence that it is the true end.
    is_feasible = (first_slots <= row.first) & (first_slots + plates - 1 >= row.last)
    is_feasible &= _is_within_bounds(
        slots, first_slots, plates, port_positions, may_overrun=bool(is_feasible.sum() > 2)
    )
    center = None
    if reference_row and reference_row.length == plates:
        center = float(slots.centers[[reference_row.first, reference_row.last]].mean())
    elif not reference_row or reference_row.length > row.length:
        center = get_expected_center()
    if center is not None:
        expected_first = slots.get_index(np.array(center)) - (plates - 1) / 2
        is_feasible &= np.abs(first_slots - expected_first) < MAX_CENTER_ERROR
    if is_feasible.sum() == 1:
        first = int(first_slots[is_feasible][0])
        is_anchored = first == row.first, first + plates - 1 == row.last
        # Without the other cells, a count that is too high would put a plate before the inlet end.
        if (
            any(is_anchored)
            if center is not None
            else inlet_first is not None and is_anchored[not inlet_first]
        ):
            return RowAlignment(first)
    message = f"the row shows {row.length} plates, not {plates}: "
    message += "an end is hidden, or the stated count is wrong"
    return RowAlignment(None, Reason(ReasonCode.ROW_END_HIDDEN, message))


def _extends_onto_edge(
    slots: Slots, row: MeasuredRow, first: int, plates: int, inlet_first: bool | None
) -> bool:
    """Return whether a row's plate 1 is outside the measured `row`, on a strong level step.

    The edge of the cell's surface resembles a bar. Counting it would shift every number if the
    missing plate is in fact covered at the outlet.
    """
    last = first + plates - 1
    added_slots = []
    if first < row.first and inlet_first is not False:
        added_slots.append(first)
    if row.last < last < len(slots) and not inlet_first:
        added_slots.append(last)
    return bool((slots.relative_amplitude[added_slots] > MAX_BAR_AMPLITUDE).any())


def _compute_edge_scores(
    slots: Slots, faults: np.ndarray, port_positions: np.ndarray
) -> np.ndarray:
    """Return the (slots + 1,) sharpness from 0 to 1 of the level step at each slot boundary."""
    levels = slots.levels.copy()
    center_index = len(slots) // 2
    # A fault takes the level of its inner neighbor, so that it does not create an edge.
    for fault in faults[np.argsort(np.abs(faults - center_index))]:
        levels[:, fault] = levels[:, fault + np.sign(center_index - fault)]
    steps = np.pad(np.median(np.abs(np.diff(levels)), axis=0), 1)
    # An edge at the inlet or outlet is the cell's wall, not the end of the row.
    distance = np.abs(np.arange(len(steps))[:, None] - 0.5 - slots.get_index(port_positions))
    steps[distance.min(axis=1, initial=np.inf) < 0.4] = 0
    return steps / (ndimage.maximum_filter1d(steps, 3) + slots.contrast / 2 + 1e-9)


def _is_within_bounds(
    slots: Slots,
    first_slots: np.ndarray,
    plates: int,
    port_positions: np.ndarray,
    may_overrun: bool,
) -> np.ndarray:
    """Return which rows are between the ports and, unless `may_overrun`, inside the crop."""
    port_indices, center_index = slots.get_index(port_positions), len(slots) / 2
    low = port_indices[port_indices < center_index].max(initial=-np.inf if may_overrun else -0.5)
    high = port_indices[port_indices > center_index].min(
        initial=np.inf if may_overrun else len(slots) - 0.5
    )
    return (first_slots > low + 0.4) & (first_slots + plates - 1 < high - 0.4)
