"""The faulty plates of a cell, from the measured temperatures and a model's detections."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from plate_det2.datasets.builtin_meta import SEVERITIES
from plate_det2.inference.loader import RULES
from plate_det2.inspection.limits import PlateLimits
from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.fault_candidates import FaultCandidates
from plate_det2.inspection.plates.numbering import find_visible_row
from plate_det2.inspection.plates.pitch import STRIP_COUNT
from plate_det2.inspection.plates.runs import Run
from plate_det2.inspection.plates.slots import Slots
from plate_det2.inspection.plates.temperature_rise import (
    NEIGHBOR_COUNT,
    TemperatureRises,
    compute_side_baseline,
    find_hot_slots,
)
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.results import COLD_PLATE

MODEL = "model"
# In pitches:
MAX_CENTER_ERROR = 0.35  # From the center of a box to that of its cathode.
DUPLICATE_DISTANCE = 0.8  # A box between plates that is nearer to a fault is its duplicate.
MAX_COLD_RUN = 4  # More adjacent cold slots are a cover.


@dataclass(frozen=True)
class Fault:
    """A faulty plate, before it is numbered.

    Attributes:
        index: The position in slots. It is fractional for a box between two plates.
        box: XYXY, with x along the cell.
        rise: Kelvin over the baseline, or None without a temperature scale.
        probabilities: (3,) a model's probabilities of F1, F2 and F3.
    """

    index: float
    box: np.ndarray
    label: str
    score: float
    found_by: str = MODEL
    rise: float | None = None
    probabilities: np.ndarray | None = None
    reasons: Sequence[Reason] = field(default=())

    @property
    def is_on_plate(self) -> bool:
        """Whether the fault is centered on a slot."""
        return self.index.is_integer()

    def add_reason(self, code: ReasonCode, message: str) -> "Fault":
        """Return a copy with one more reason."""
        return replace(self, reasons=(*self.reasons, Reason(code, message)))


def get_fault_slots(faults: Sequence[Fault]) -> np.ndarray:
    """Return the slot indices of the faults that are on a plate."""
    return np.array([fault.index for fault in faults if fault.is_on_plate], int)


def merge_candidates(slots: Slots, candidates: FaultCandidates) -> list[Fault]:
    """Return one fault for each plate that a model's boxes are on, and for each other box."""
    indices = slots.get_index(candidates.centers)
    nearest = indices.round().clip(0, len(slots) - 1)
    indices = np.where(np.abs(indices - nearest) <= MAX_CENTER_ERROR, nearest, indices)
    faults = []
    for best in np.sort(np.unique(indices, return_index=True)[1]):
        probabilities = candidates.severity_probabilities[indices == indices[best]].sum(axis=0)
        label, score = (
            SEVERITIES[probabilities.argmax()],
            min(1.0, float(candidates.probabilities[best])),
        )
        faults.append(
            Fault(
                float(indices[best]),
                candidates.boxes[best],
                label,
                score,
                probabilities=probabilities,
            )
        )
    return remove_duplicates(faults)


def remove_duplicates(faults: list[Fault]) -> list[Fault]:
    """Remove the faults between plates that are near another fault."""
    distinct = [fault for fault in faults if fault.is_on_plate]
    for fault in faults:
        if all(abs(fault.index - other.index) > DUPLICATE_DISTANCE for other in distinct):
            distinct.append(fault)
    return distinct


def find_hot_plates(
    cell: CellImage, slots: Slots, rises: TemperatureRises, limits: PlateLimits
) -> list[Fault]:
    """Apply the rules: return the plates whose rise reaches `limits.F1`."""
    return [
        _create_hot_fault(cell, slots, rises, slot, limits)
        for slot in find_hot_slots(slots, rises, limits).tolist()
    ]


def get_run_slots(slots: Slots, runs: Sequence[Run]) -> np.ndarray:
    """Return the slot indices of the plates of `runs`."""
    phases = np.concatenate([[], *(run.phases for run in runs)])
    return np.unique((phases - slots.phases[0]).round().clip(0, len(slots) - 1).astype(int))


def create_run_faults(
    cell: CellImage, slots: Slots, rises: TemperatureRises, run: Run, limits: PlateLimits
) -> list[Fault]:
    """Return a fault for each plate of `run` whose rise reaches `limits.F1`."""
    message = f"one of {len(run.phases)} adjacent hot plates"
    if run.is_cell_wide:
        message = "all the plates of the cell are hot"
        median = np.median(rises.centers[:, get_run_slots(slots, [run])], axis=1, keepdims=True)
        by_strip = rises.centers - median + run.rise
        rises = replace(rises, rise=np.median(by_strip, axis=0), by_strip=by_strip)
    return [
        _create_hot_fault(cell, slots, rises, slot, limits).add_reason(
            ReasonCode.ADJACENT_SHORTS, message
        )
        for slot in get_run_slots(slots, [run]).tolist()
        if rises.rise[slot] >= max(limits.F1, 0.4 * run.rise * run.is_cell_wide)
    ]


def find_cold_plates(
    cell: CellImage, slots: Slots, rises: TemperatureRises, limits: PlateLimits
) -> list[Fault]:
    """Return the plates that are `limits.cold_plate` colder than both sides, along most strips."""
    row = find_visible_row(slots)
    if len(row) <= 2 * NEIGHBOR_COUNT:
        return []
    # A plate that is much colder than the cell may itself be a cold plate, and is no baseline.
    levels = np.median(
        rises.centers - np.median(rises.centers[:, row], axis=1, keepdims=True), axis=0
    )
    is_step = np.abs(np.diff(levels)) >= limits.cold_plate / 2
    faults: list[Fault] = []
    for start in (np.flatnonzero(is_step & (np.diff(levels) < 0)) + 1).tolist():
        for end in range(start + 1, min(start + MAX_COLD_RUN, len(slots) - 1) + 1):
            if not (
                row[0] < start
                and end <= row[-1]
                and is_step[end - 1]
                and levels[end] > levels[end - 1]
            ):
                continue
            healthy = np.setdiff1d(rises.healthy, np.arange(start, end))
            if not len(healthy):
                continue
            baseline = np.minimum(
                *(compute_side_baseline(rises.centers, healthy, side) for side in (-1, 1))
            )
            deficits = np.median(baseline - rises.centers, axis=0)
            for slot in range(start, end):
                if (
                    deficit := float(deficits[slot])
                ) >= limits.cold_plate and slot not in get_fault_slots(faults):
                    box = _get_plate_box(cell, slots, slot, 0, STRIP_COUNT)
                    score = deficit / (deficit + limits.cold_plate)
                    fault = Fault(float(slot), box, COLD_PLATE, score, RULES, -deficit)
                    message = "it is colder than its neighbors, as in an open circuit"
                    faults.append(fault.add_reason(ReasonCode.OPEN_CIRCUIT, message))
    return faults


def _create_hot_fault(
    cell: CellImage, slots: Slots, rises: TemperatureRises, slot: int, limits: PlateLimits
) -> Fault:
    """The score is not a probability: it is 0.5 at the F1 limit, and approaches 1."""
    rise, by_strip = float(rises.rise[slot]), rises.by_strip[:, slot]
    hot_strips = np.flatnonzero(by_strip >= min(rise / 2, by_strip.max()))
    box = _get_plate_box(cell, slots, slot, hot_strips[0], hot_strips[-1] + 1)
    return Fault(
        float(slot), box, limits.classify_rise(rise), rise / (rise + limits.F1), RULES, rise
    )


def _get_plate_box(
    cell: CellImage, slots: Slots, slot: int, start_strip: int, end_strip: int
) -> np.ndarray:
    top, bottom = np.array([start_strip, end_strip]) * cell.width / STRIP_COUNT
    left, right = np.clip(slots.centers[slot] + np.array([-0.5, 0.5]) * slots.pitch, 0, cell.length)
    return np.array([left, top, right, bottom])
