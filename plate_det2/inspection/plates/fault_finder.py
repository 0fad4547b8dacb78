"""The search for the faulty plates of a cell. It does not depend on the plates' numbers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from plate_det2.datasets.builtin_meta import SEVERITIES
from plate_det2.inference.protocols import DetectorInfo
from plate_det2.inspection.limits import PlateLimits
from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.context import CellContext
from plate_det2.inspection.plates.fault_candidates import FaultCandidates, find_fault_candidates
from plate_det2.inspection.plates.faults import (
    MODEL,
    Fault,
    create_run_faults,
    find_cold_plates,
    find_hot_plates,
    get_fault_slots,
    get_run_slots,
    merge_candidates,
    remove_duplicates,
)
from plate_det2.inspection.plates.numbering import MeasuredRow, measure_row
from plate_det2.inspection.plates.runs import Run, find_runs
from plate_det2.inspection.plates.severity import classify_severity, is_below_min_rise
from plate_det2.inspection.plates.slots import Slots, sample_strips
from plate_det2.inspection.plates.temperature_rise import (
    MIN_RIDGE,
    PHASOR_UNIT_KELVIN,
    TemperatureRises,
    compute_line_phasors,
    measure_rises,
)
from plate_det2.inspection.reasons import ReasonCode
from plate_det2.inspection.results import COLD_PLATE
from plate_det2.structures.detections import Detections

RULES_THRESHOLD = 0.5
MIN_RUN_BOX_WIDTH = 1.6  # In pitches. A wider box may cover several faults.
MIN_MODEL_F1_KELVIN = 1.0
# Without bars, a hot line this near an end, as a fraction of the length, is a wall or a pipe.
END_ZONE_FRACTION = 0.12
MAX_DETECTABLE_RUN = 7
MIN_COLD_PHASOR = 0.5


@dataclass(frozen=True)
class FaultSearch:
    """The faults of a cell, and the measurements that they come from.

    Attributes:
        cell: The cell, refitted if it has `runs`.
        slots: Centered on the cathodes if there is a fault.
        rises: None without a temperature scale.
        box_width: The median width of the model's boxes in pitches, or None without any.
    """

    cell: CellImage
    slots: Slots
    faults: list[Fault]
    rises: TemperatureRises | None
    runs: list[Run]
    box_width: float | None

    @property
    def fault_slots(self) -> np.ndarray:
        """The indices of the slots that hold faults."""
        return get_fault_slots(self.faults)

    @cached_property
    def row(self) -> MeasuredRow | None:
        """The visible row of plates, located without the ports."""
        return measure_row(self.slots, self.fault_slots, np.empty(0))

    @property
    def has_severe_fault(self) -> bool:
        """Whether any fault is an F2 or an F3."""
        return any(fault.label in ("F2", "F3") for fault in self.faults)

    def is_line(self, fault: Fault) -> bool:
        """Return whether `fault` is a thin line across most of the cell, unlike a port."""
        if self.rises is None or fault.rise is None:
            return True
        return bool(self.rises.ridge[_get_nearest_slot(fault, self.slots)] > MIN_RIDGE * fault.rise)

    def measure_line_width(self) -> float:
        """Return the full width at half maximum of the hottest fault, in pitches."""
        fault = max(self.faults, key=lambda fault: fault.rise or 0)
        if self.rises is None or not fault.rise or fault.rise < 0:
            return 1.0
        slot = _get_nearest_slot(fault, self.slots)
        offsets = (np.arange(32) + 0.5) / 32 - 0.5
        phases = self.slots.phases[[slot, *self.rises.healthy], None] + offsets
        strips = self.cell.strips[np.argsort(self.rises.by_strip[:, slot])[-3:]]
        values = sample_strips(strips, self.cell.spacing.get_position(phases)).mean(axis=0)
        excess = values[0] - np.median(values[1:], axis=0)
        return float(
            np.mean(excess > excess.max() - fault.rise / (2 * (self.cell.kelvin_per_unit or 1)))
        )


class FaultFinder:
    """Finds faults by their temperatures and, if there is one, by a model.

    Args:
        info: The model's metadata. None applies the rules alone.
        limits: If they state F1, F2 or F3, they decide the severities instead of the model.
        min_score: Overrides the score threshold.
    """

    def __init__(
        self, info: DetectorInfo | None, limits: PlateLimits, min_score: float | None = None
    ) -> None:
        self._info, self._limits = info, limits
        self._uses_limits = info is None or bool(limits.model_fields_set & set(SEVERITIES))
        self._threshold = self._f1_threshold = RULES_THRESHOLD if min_score is None else min_score
        if info and min_score is None:
            # The fault threshold is low for the recall of F2 and F3, and would admit false F1.
            self._threshold = info.fault_threshold or info.score_threshold
            self._f1_threshold = max(self._threshold, info.score_threshold)

    def find_faults(self, context: CellContext, detections: Detections) -> FaultSearch:
        """Return the faults of `context.cell`, given the model's raw detections in it."""
        cell_wide_run = context.find_cell_wide_run()
        cell, runs = (context.cell, [cell_wide_run]) if cell_wide_run else find_runs(context.cell)
        class_names = self._info.class_names if self._info else SEVERITIES
        boxes = cell.transpose_boxes(detections.boxes)
        candidates = find_fault_candidates(detections, boxes, class_names, self._threshold)
        runs = [run for run in runs if not _is_detected(cell, run, candidates)]
        cell = cell if runs else context.cell
        hot_phasor, cold_phasor = compute_line_phasors(cell)
        slots = _align_slots(cell, candidates, runs, hot_phasor)
        search = self._search_slots(context, cell, slots, candidates, runs)
        if abs(cold_phasor) > MIN_COLD_PHASOR and not search.has_severe_fault:
            # Without a hot fault, cold plates distinguish the cathodes from the anodes.
            slots = cell.get_aligned_slots(cold_phasor)
            cold_search = self._search_slots(context, cell, slots, candidates, runs)
            if any(fault.label == COLD_PLATE for fault in cold_search.faults):
                return cold_search
        return search

    def _search_slots(
        self,
        context: CellContext,
        cell: CellImage,
        slots: Slots,
        candidates: FaultCandidates,
        runs: list[Run],
    ) -> FaultSearch:
        faults, rises = merge_candidates(slots, candidates), None
        if cell.kelvin_per_unit:
            excluded = np.union1d(get_fault_slots(faults), get_run_slots(slots, runs))
            rises = measure_rises(cell, slots, excluded)
            faults = [
                replace(fault, rise=float(rises.rise[_get_nearest_slot(fault, slots)]))
                for fault in faults
            ]
        faults = list(self._verify_model_faults(cell, faults, rises))
        box_width = float(np.median(candidates.widths)) / slots.pitch if faults else None
        search = FaultSearch(cell, slots, faults, rises, runs, box_width)
        if rises and cell.bars:
            faults = self._add_measured_faults(search, candidates)
        elif rises:
            faults = [fault for fault in faults if self._is_distinct_without_bars(search, fault)]
        faults = [
            fault
            for fault in faults
            if not (fault.label == "F1" and self._is_false_f1(context, search, fault))
        ]
        return replace(search, faults=[_mark_saturated(search, fault) for fault in faults])

    def _verify_model_faults(
        self, cell: CellImage, faults: list[Fault], rises: TemperatureRises | None
    ) -> Iterator[Fault]:
        """Revise the model's severities by the measured rises, and drop any F1 without one."""
        if rises is None or not cell.bars:
            yield from faults
            return
        prior, peaks = self._info and self._info.severity_prior, rises.peak
        for fault in faults:
            assert fault.rise is not None and fault.probabilities is not None
            if prior and fault.is_on_plate:
                peak = peaks[int(fault.index)]
                fault = replace(fault, label=classify_severity(fault.probabilities, peak, prior))
                if fault.label == "F1" and is_below_min_rise(peak, prior) and not self._uses_limits:
                    continue
            if self._uses_limits:
                assert fault.rise is not None
                if (rise := round(fault.rise, 1)) >= self._limits.F1:
                    yield replace(fault, label=self._limits.classify_rise(rise))
            elif fault.label != "F1" or (fault.rise or 0) >= MIN_MODEL_F1_KELVIN:
                yield fault

    def _add_measured_faults(self, search: FaultSearch, candidates: FaultCandidates) -> list[Fault]:
        """Add the runs, the cold plates, and the hot plates that the model missed or merged."""
        cell, slots, rises, limits = search.cell, search.slots, search.rises, self._limits
        assert rises
        added = {
            fault.index: fault
            for run in search.runs
            for fault in create_run_faults(cell, slots, rises, run, limits)
        }
        faults = [fault for fault in search.faults if fault.index not in added]
        known_slots = {*added, *(fault.index for fault in faults if fault.is_on_plate)}
        wide_boxes = candidates.boxes[candidates.widths >= MIN_RUN_BOX_WIDTH * slots.pitch]
        for fault in find_hot_plates(cell, slots, rises, limits):
            x = slots.centers[int(fault.index)]
            if fault.index in known_slots or (not self._info and fault.score < self._threshold):
                continue
            if not self._info or ((wide_boxes[:, 0] < x) & (x < wide_boxes[:, 2])).any():
                added[fault.index] = fault
            elif (fault.rise or 0) >= min(limits.F2, PlateLimits().F2):
                message = "the model missed this hot plate"
                added[fault.index] = fault.add_reason(ReasonCode.MISSED_BY_MODEL, message)
        for fault in find_cold_plates(cell, slots, rises, limits):
            if fault.index not in known_slots:
                added.setdefault(fault.index, fault)
        return remove_duplicates([*added.values(), *faults])

    def _is_distinct_without_bars(self, search: FaultSearch, fault: Fault) -> bool:
        """Return whether a detection in steam or in an emptied cell can only be a hot plate."""
        position = fault.box[[0, 2]].mean() / search.cell.length
        is_inner = END_ZONE_FRACTION < position < 1 - END_ZONE_FRACTION
        return is_inner and (fault.rise or 0) >= self._limits.F1 and search.is_line(fault)

    def _is_false_f1(self, context: CellContext, search: FaultSearch, fault: Fault) -> bool:
        """Return whether an F1 has a low score, or is a permanent feature of the reference."""
        if fault.found_by == MODEL and fault.score < self._f1_threshold:
            return True
        position = search.slots.centers[_get_nearest_slot(fault, search.slots)]
        return context.is_feature_of_reference(position, search.slots.pitch)


def _is_detected(cell: CellImage, run: Run, candidates: FaultCandidates) -> bool:
    """Return whether a model detected most of a short run, and so knows its extent better."""
    phases = cell.spacing.get_phase(candidates.centers)
    distances = np.abs(run.phases[:, None] - phases).min(axis=1, initial=np.inf)
    return len(run.phases) <= MAX_DETECTABLE_RUN and bool(np.mean(distances < 0.5) > 0.5)


def _align_slots(
    cell: CellImage, candidates: FaultCandidates, runs: list[Run], hot_phasor: complex
) -> Slots:
    """Center the slots on the faults, which distinguishes the cathodes from the anodes."""
    is_narrow = candidates.widths < MIN_RUN_BOX_WIDTH * cell.spacing.pitch
    weights = candidates.probabilities * np.where(is_narrow, 1, 0.2)
    phasor = cell.spacing.compute_phasor(candidates.centers, weights) + hot_phasor
    for run in runs:
        phasor += (run.rise / PHASOR_UNIT_KELVIN) ** 2 * np.exp(2j * np.pi * run.phases).sum()
    excluded = np.concatenate([[], *(run.phases for run in runs if not run.is_cell_wide)])
    return cell.get_aligned_slots(phasor, excluded) if phasor else cell.slots


def _get_nearest_slot(fault: Fault, slots: Slots) -> int:
    return min(max(round(fault.index), 0), len(slots) - 1)


def _mark_saturated(search: FaultSearch, fault: Fault) -> Fault:
    """List a fault whose rise is only a lower bound as F3, since it may be one."""
    is_saturated = search.cell.find_saturated_positions(search.slots.centers)
    if fault.label not in SEVERITIES or not is_saturated[_get_nearest_slot(fault, search.slots)]:
        return fault
    message = "the sensor is saturated, so the rise is a lower bound"
    if fault.label != "F3":
        message += f" and the severity is {fault.label} or higher"
    return replace(fault, label="F3").add_reason(ReasonCode.SATURATED, message)
