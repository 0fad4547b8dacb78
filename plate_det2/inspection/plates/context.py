"""Comparison of a cell with the reference frame and with the other cells of its frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.numbering import MeasuredRow, measure_row
from plate_det2.inspection.plates.pitch import EPSILON
from plate_det2.inspection.plates.runs import Run
from plate_det2.inspection.plates.slots import Slots, sample_strips
from plate_det2.inspection.plates.temperature_rise import (
    SUBSAMPLE_COUNT,
    compute_section_maximum,
    sample_pitches,
)

CENTER_TOLERANCE = 0.25  # In pitches, for cells to agree on the position of their rows.
MIN_AGREEING_FRACTION = 0.7
MAX_PITCH_ERROR = 0.02
MIN_RISE_OVER_REFERENCE = 7.5  # In kelvin, for all the plates of a cell to be shorted.
MIN_RISE_PLUS_MODULATION = 16.0
CELL_WIDE_STRIPS = 6
MIN_CONTRAST_RATIO = 1.5  # Of the bar contrast of a shorted cell to that of its peers.
MAX_UNCHANGED_KELVIN = 1.0


@dataclass
class CellContext:
    """A cell, and the baselines that its own faults cannot change.

    Attributes:
        reference: The same region of the layout's reference frame.
        peers: The other cells of the frame, each with its reference.
        background_change: The kelvin by which the floor is warmer than in the reference.
    """

    cell: CellImage
    reference: CellImage | None = None
    peers: Sequence[tuple[CellImage, CellImage | None]] = ()
    background_change: float = 0.0

    @property
    def _is_reference_frame(self) -> bool:
        """Whether the frame is the reference file, which is then no independent evidence."""
        path = self.cell.image.path
        return bool(self.reference and path and self.reference.image.path == path)

    def _get_comparable_peers(self) -> list[tuple[CellImage, CellImage | None]]:
        design = self.cell.plates, self.cell.inlet_first
        return [
            (peer, reference)
            for peer, reference in self.peers
            if reference or (peer.plates, peer.inlet_first) == design
        ]

    def get_expected_center(self) -> float | None:
        """Return the center of the row in pixels according to the reference and the peers."""
        base = self.reference.row_center if self.reference else 0.0
        # The registration with the reference counts as two peers without a shift.
        shifts = [0.0, 0.0] if self.reference else []
        for peer, reference in self._get_comparable_peers():
            peer_base = reference.row_center if reference else 0.0
            if peer.row_center is not None and peer_base is not None:
                shifts.append(peer.row_center - peer_base)
        if base is None or len(shifts) < 2:
            return None
        shift = float(np.median(shifts))
        agrees = np.abs(np.subtract(shifts, shift)) < CENTER_TOLERANCE * self.cell.spacing.pitch
        return base + shift if agrees.mean() > MIN_AGREEING_FRACTION else None

    def get_expected_contrast(self) -> float:
        """Return the expected `Slots.contrast` in the cell's units, or 0 if it is unknown."""
        if self.reference:
            is_comparable = (
                self.reference.bars and self.reference.image.kind is self.cell.image.kind
            )
            return self.reference.slots.contrast if is_comparable else 0.0
        contrasts = [peer.slots.contrast for peer, _ in self._get_comparable_peers() if peer.bars]
        return float(np.median(contrasts)) if contrasts else 0.0

    def measure_reference_row(self, slots: Slots) -> MeasuredRow | None:
        """Return the row of the reference at the positions of the cell's `slots`, or None."""
        reference = self.reference
        if not (reference and reference.bars and self.cell.bars) or self._is_reference_frame:
            return None
        if abs(reference.bars.pitch / slots.pitch - 1) > MAX_PITCH_ERROR:
            return None
        phasor = reference.bars.compute_phasor(slots.centers, np.ones(len(slots)))
        reference_slots = reference.get_aligned_slots(phasor)
        row = measure_row(reference_slots, np.empty(0, int), np.empty(0))
        if row is None:
            return None
        indices = reference_slots.get_index(slots.centers).round().astype(int)
        start_losses = row.start_losses.take(indices, mode="clip")
        end_losses = row.end_losses.take(indices, mode="clip")
        return MeasuredRow.from_scores(-start_losses, -end_losses)

    def measure_cell_rise(self) -> float:
        """Return the kelvin of the whole cell over its cooler peers or its reference."""
        level = self.cell.median_kelvin
        if level is None:
            return 0.0
        rises = [0.0]
        if peer_levels := self._get_peer_levels():
            rises.append(level - peer_levels[(len(peer_levels) - 1) // 2])
        if (
            self.reference
            and self.reference.image.celsius is not None
            and self.cell.image.celsius is not None
        ):
            # A sensor offset changes the floor too, and the season changes only the floor.
            change = level - (self.reference.median_kelvin or 0)
            rises.append(change - max(self.background_change, 0))
        return max(rises)

    def measure_cell_deficit(self) -> float:
        """Return the kelvin by which the whole cell is colder than each of two or more peers."""
        level, peer_levels = self.cell.median_kelvin, self._get_peer_levels()
        return peer_levels[0] - level if level is not None and len(peer_levels) >= 2 else 0.0

    def _get_peer_levels(self) -> list[float]:
        levels = [peer.median_kelvin for peer, _ in self.peers if peer.bars]
        return sorted(level for level in levels if level is not None)

    def _has_measurable_reference(self) -> bool:
        cell, reference = self.cell, self.reference
        return bool(
            reference
            and cell.kelvin_per_unit
            and reference.kelvin_per_unit
            and len(cell.visible_row)
            and len(reference.visible_row)
        )

    def find_cell_wide_run(self) -> Run | None:
        """Return a run of all the plates if, relative to the walls, they exceed the reference."""
        cell, reference = self.cell, self.reference
        if not (reference and self._has_measurable_reference()):
            return None
        assert cell.kelvin_per_unit and reference.kelvin_per_unit
        phases = reference.slots.phases[reference.visible_row]
        values, expected = (
            sample_pitches(item, phases, reference.spacing) for item in (cell, reference)
        )
        wall_change = (
            cell.border_level * cell.kelvin_per_unit
            - reference.border_level * reference.kelvin_per_unit
        )
        # The extremes of a slot do not depend on its phase. A cloth cools the reference, so its
        # warmer plates are the baseline.
        excess = _compute_quantile(_get_extremes(values), 0.5) - _compute_quantile(
            _get_extremes(expected), 0.8
        )
        rise = float(compute_section_maximum(excess, CELL_WIDE_STRIPS).max() - wall_change)
        difference = np.median(values - expected, axis=1)
        if rise < MIN_RISE_OVER_REFERENCE:
            # Shorts can cancel cold bars, and then raise only the cathodes' part of each slot.
            profile = compute_section_maximum(difference, CELL_WIDE_STRIPS) - wall_change
            is_warmer = rise >= MIN_RISE_OVER_REFERENCE / 2 and profile.min() >= 0
            rise = float(profile.max())
            if not is_warmer or rise + np.ptp(profile) < MIN_RISE_PLUS_MODULATION:
                return None
        profile = difference[2:-2].mean(axis=0)
        carrier = np.exp(2j * np.pi * np.arange(SUBSAMPLE_COUNT) / SUBSAMPLE_COUNT)
        offset = np.angle(profile @ carrier) / (2 * np.pi)
        phases = cell.spacing.get_phase(reference.spacing.get_position(phases + offset))
        return Run(phases, rise, is_cell_wide=True)

    def measure_unexplained_contrast(self) -> float:
        """Return the kelvin between bars and gaps, or 0 if the reference or the peers share it."""
        if self._has_measurable_reference():
            return 0.0
        contrast = _measure_bar_contrast(self.cell)
        peer_contrasts = [_measure_bar_contrast(peer) for peer, _ in self.peers if peer.bars]
        is_shared = peer_contrasts and contrast < MIN_CONTRAST_RATIO * np.median(peer_contrasts)
        return 0.0 if is_shared else contrast

    def is_feature_of_reference(self, position: float, pitch: float) -> bool:
        """Return whether the reference has the same temperatures around a position in pixels."""
        cell, reference = self.cell, self.reference
        if not (reference and self._has_measurable_reference()) or self._is_reference_frame:
            return False
        assert cell.kelvin_per_unit and reference.kelvin_per_unit
        positions = position + pitch * np.arange(-3, 4)
        change = sample_strips(cell.strips, positions) * cell.kelvin_per_unit
        change -= sample_strips(reference.strips, positions) * reference.kelvin_per_unit
        return bool(np.quantile(np.abs(change - np.median(change)), 0.95) < MAX_UNCHANGED_KELVIN)

    def compare_bar_pattern(self) -> float | None:
        """Return the correlation of the mean bar profile with the reference's, or None.

        The anodes of an emptied cell are half a pitch from the cathodes of the reference.
        """
        cell, reference = self.cell, self.reference
        if not (reference and self._has_measurable_reference()):
            return None
        phases = reference.slots.phases[reference.visible_row]
        first, second = (
            _compute_mean_profile(item, phases, reference) for item in (cell, reference)
        )
        # The row and the registration are each off by up to about one subsample.
        return max(float((np.roll(first, shift, axis=1) * second).sum()) for shift in (-1, 0, 1))


def _compute_mean_profile(cell: CellImage, phases: np.ndarray, reference: CellImage) -> np.ndarray:
    """Return the (strips, SUBSAMPLE_COUNT) profile at the reference's slots, with unit norm."""
    values = sample_pitches(cell, phases, reference.spacing)
    profile = np.median(values - values.mean(axis=2, keepdims=True), axis=1)
    return profile / (np.linalg.norm(profile) + EPSILON)


def _get_extremes(values: np.ndarray) -> np.ndarray:
    return np.stack([values.min(axis=2), values.max(axis=2)], axis=2)


def _compute_quantile(values: np.ndarray, quantile: float) -> np.ndarray:
    """Return the quantile over the slots (axis 1), without interpolation."""
    return np.sort(values, axis=1)[:, int(quantile * values.shape[1])]


def _measure_bar_contrast(cell: CellImage) -> float:
    if not cell.kelvin_per_unit or not len(cell.visible_row):
        return 0.0
    values = sample_pitches(cell, cell.slots.phases[cell.visible_row])
    return float(
        compute_section_maximum(_compute_quantile(np.ptp(values, axis=2), 0.5), CELL_WIDE_STRIPS)
    )
