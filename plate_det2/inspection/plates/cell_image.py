"""The crop of one cell, with the derived data that the inspection steps share."""

from copy import copy
from functools import cached_property

import numpy as np

from plate_det2.images import ImageKind, ThermalImage
from plate_det2.inspection.plates.numbering import estimate_row_center, find_visible_row
from plate_det2.inspection.plates.pitch import (
    MIN_PITCH,
    BarPattern,
    compute_strip_profiles,
    estimate_bar_pattern,
    refit_bar_pattern,
)
from plate_det2.inspection.plates.slots import Slots, compute_slots
from plate_det2.inspection.site.rectification import to_grayscale


class CellImage:
    """A horizontal or vertical crop whose dead pixels are corrected.

    Attributes:
        plates: The stated number of cathodes, if there is one.
        inlet_first: Whether the stated inlet is on the left or at the top. None if none is stated.
        kelvin_per_unit: None if the pixel values have no temperature scale.
        is_auto_ranged: Whether `kelvin_per_unit` is a guess for an image that spans 0 to 255.
        strips: See `compute_strip_profiles`.
        bars: None if no hanger bars are visible.
    """

    def __init__(
        self,
        image: ThermalImage,
        plates: int | None,
        inlet_first: bool | None = None,
        grey_range: float | None = None,
        is_auto_ranged: bool = False,
    ) -> None:
        self.image = image
        self.plates = plates
        self.is_auto_ranged = is_auto_ranged
        self.inlet_first = inlet_first
        self.is_vertical = image.size[1] > image.size[0]
        self.width, self.length = sorted(image.size)
        self.kelvin_per_unit = 1.0 if image.kind is ImageKind.CELSIUS else None
        if image.kind is ImageKind.GRAY and grey_range:
            self.kelvin_per_unit = grey_range / 255
        self.strips = compute_strip_profiles(to_grayscale(image))
        self.bars = estimate_bar_pattern(self.strips, plates)
        if plates and not self.bars:  # The stated count may be far from the true one.
            self.bars = estimate_bar_pattern(self.strips)

    @cached_property
    def spacing(self) -> BarPattern:
        """`bars`, or else an estimated pitch that suffices to measure but not to count."""
        pitch = max(0.9 * self.length / (self.plates or 50), MIN_PITCH)
        return self.bars or BarPattern(pitch, np.arange(self.length) / pitch)

    @cached_property
    def slots(self) -> Slots:
        """Slots at an arbitrary phase, for use before a fault has identified the cathodes."""
        return compute_slots(self.strips, self.spacing, 0)

    def get_aligned_slots(
        self, phasor: complex, excluded_phases: np.ndarray | None = None
    ) -> Slots:
        """Return slots at the phase of a phasor from `BarPattern.compute_phasor`."""
        return compute_slots(
            self.strips, self.spacing, float(np.angle(phasor) / (2 * np.pi)), excluded_phases
        )

    def exclude_slots(self, is_excluded: np.ndarray) -> "CellImage":
        """Return a copy whose `bars` and `slots` are fitted without the `slots` in a mask."""
        assert self.bars
        indices = (self.bars.phase - self.slots.phases[0]).astype(int).clip(0, len(self.slots) - 1)
        cell = copy(self)
        cell.bars = cell.spacing = refit_bar_pattern(self.strips, self.bars, is_excluded[indices])
        positions = self.bars.get_position(self.slots.phases[is_excluded] + 0.5)
        cell.slots = compute_slots(self.strips, cell.bars, 0, cell.bars.get_phase(positions))
        cell.visible_row = find_visible_row(cell.slots)
        return cell

    @cached_property
    def row_center(self) -> float | None:
        """See `estimate_row_center`."""
        return (
            estimate_row_center(self.strips, self.bars, self.plates)
            if self.bars and self.plates
            else None
        )

    @cached_property
    def visible_row(self) -> np.ndarray:
        """The indices in `slots` from the first visible plate to the last. Empty without bars."""
        return find_visible_row(self.slots) if self.bars else np.empty(0, int)

    @cached_property
    def median_kelvin(self) -> float | None:
        """The median temperature from an arbitrary origin, or None without a temperature scale."""
        return self.kelvin_per_unit and self.kelvin_per_unit * float(np.median(self.strips[:, ::3]))

    @cached_property
    def border_level(self) -> float:
        """The median of the outermost pixels, which show the walls, in the image's units."""
        pixels, width = to_grayscale(self.image), max(1, self.width // 40)
        edges = pixels[:width], pixels[-width:], pixels[:, :width], pixels[:, -width:]
        border = np.concatenate([edge.ravel() for edge in edges])
        return float(np.median(border))

    def find_saturated_positions(self, positions: np.ndarray) -> np.ndarray:
        """Return whether the sensor is saturated along a section of the plate at each position."""
        if self._saturated_sections is None:
            return np.zeros(len(positions), bool)
        return self._saturated_sections.take(positions.astype(int), mode="clip")

    @cached_property
    def _saturated_sections(self) -> np.ndarray | None:
        mask = self.image.saturated
        if self.image.kind is ImageKind.GRAY and not self.is_auto_ranged:
            mask = self.image.pixels == 255
        if mask is None or not mask.any():
            return None
        fractions = compute_strip_profiles(mask)[1:-1]
        return np.minimum.reduce([fractions[:-2], fractions[1:-1], fractions[2:]]).max(axis=0) > 0.5

    def transpose_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Convert XYXY boxes from the image axes to axes with x along the cell, or back."""
        return boxes[..., [1, 0, 3, 2]] if self.is_vertical else boxes
