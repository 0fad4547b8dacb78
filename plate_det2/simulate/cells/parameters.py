"""The geometry and the healthy temperatures of a cell.

Every cell is drawn horizontally with its inlet on the left, and is oriented afterwards.
"""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.random import Generator

from plate_det2.errors import InputError

LENGTH, WIDTH = 548, 155
PLATES = (35, 60)
MARGINS = (16, 56)
PLATE_LIMITS = (10, 80)
MARGIN_LIMITS = (8, 100)


class Orientation(StrEnum):
    """The direction of the long axis of a cell in the image."""

    HORIZONTAL = "lying"
    VERTICAL = "standing"
    MIXED = "mixed"


@dataclass(frozen=True)
class Port:
    """An inlet or outlet. Lengths are in pixels. `kelvin` is relative to the end of the cell."""

    center: tuple[float, float]
    size: tuple[float, float]
    squareness: float  # The superellipse exponent: 2 is an ellipse, 8 nearly a rectangle.
    softness: float
    hollow: float  # The fraction of the contrast that the center lacks.
    kelvin: float
    has_pipe: bool


@dataclass(frozen=True)
class CellDesign:
    """The parameters of a cell. Lengths are in pixels, and each `_kelvin` is relative to `base`."""

    plates: int
    margins: tuple[float, float]  # From the inlet and outlet ends to the plates.
    sides: tuple[float, float]  # From the long edges to the ends of the hanger bars.
    base: float  # Celsius between the bars.
    bar_kelvin: float
    bar_width: float  # In pitches.
    bar_softness: float
    anode_contrast_ratio: float  # Relative to a cathode bar. 0 if anode bars are not visible.
    end_kelvin: float
    side_kelvin: float
    wall_kelvin: float
    wall_width: float
    busbar_kelvin: tuple[float, float]
    contact_kelvin: float
    fault_width: float  # The sigma of a fault across its plate, in pitches.
    inlet: Port
    outlet: Port

    @property
    def span(self) -> tuple[float, float]:
        """The x range of the row of plates."""
        return self.margins[0], LENGTH - self.margins[1]

    @property
    def rows(self) -> tuple[float, float]:
        """The y range of the hanger bars."""
        return self.sides[0], WIDTH - self.sides[1]

    @property
    def pitch(self) -> float:
        """The distance between adjacent cathodes."""
        return (LENGTH - sum(self.margins)) / self.plates

    def get_plate_center(self, plate: float) -> float:
        """Return the x coordinate of a cathode, counted from 1 at the inlet."""
        return self.margins[0] + (plate - 0.5) * self.pitch


def validate_ranges(plates: tuple[int, int], margins: tuple[int, int]) -> None:
    """Raise `InputError` if the range `plates` or `margins` is reversed or out of bounds."""
    for parameter, (low, high), (min_value, max_value) in (
        ("plate count", plates, PLATE_LIMITS),
        ("margin", margins, MARGIN_LIMITS),
    ):
        if not min_value <= low <= high <= max_value:
            raise InputError(
                f"Expected {min_value} <= LOW <= HIGH <= {max_value} for the {parameter}, "
                f"got {low} {high}."
            )


def sample_design(
    rng: Generator,
    plates: tuple[int, int] = PLATES,
    margins: tuple[int, int] = MARGINS,
    anodes: bool | None = None,
) -> CellDesign:
    """Sample a cell design. `simulate_cells` documents the arguments."""
    inlet_margin, outlet_margin = rng.uniform(*margins, 2).tolist()
    side = rng.uniform(5, 22)
    # Bare copper has a low emissivity, so bars can appear cooler than the electrolyte.
    bar_kelvin = rng.uniform(3, 13) * (1 if rng.random() < 0.7 else -0.8)
    sampled_has_anodes = rng.random() < 0.45
    has_anodes = sampled_has_anodes if anodes is None else anodes
    # The electrolyte cools along the cell, which distinguishes the inlet from the outlet.
    inlet_kelvin = rng.uniform(12, 34)
    outlet_kelvin = (
        rng.uniform(4, 0.55 * inlet_kelvin) if rng.random() < 0.6 else -rng.uniform(4, 11)
    )
    return CellDesign(
        plates=int(rng.integers(*plates, endpoint=True)),
        margins=(inlet_margin, outlet_margin),
        sides=(side, side * rng.uniform(0.75, 1.25)),
        base=rng.uniform(32, 52),
        bar_kelvin=bar_kelvin,
        bar_width=rng.uniform(0.22, 0.38) if has_anodes else rng.uniform(0.25, 0.65),
        bar_softness=rng.uniform(1, 2.5),
        anode_contrast_ratio=rng.uniform(0.25, 0.7) if has_anodes else 0.0,
        end_kelvin=rng.uniform(-8, 2),
        side_kelvin=rng.uniform(-8, 1),
        wall_kelvin=rng.uniform(-12, -2),
        wall_width=rng.uniform(0, 5),
        busbar_kelvin=(rng.uniform(-2, 10), rng.uniform(-2, 10)),
        contact_kelvin=max(0.0, rng.uniform(-4, 7)),
        fault_width=rng.uniform(0.2, 0.42),
        inlet=_sample_port(rng, 0, inlet_margin, inlet_kelvin, is_inlet=True),
        outlet=_sample_port(rng, LENGTH - outlet_margin, LENGTH, outlet_kelvin, is_inlet=False),
    )


def _sample_port(rng: Generator, start: float, end: float, kelvin: float, is_inlet: bool) -> Port:
    width = min((end - start) * rng.uniform(0.5, 0.85), 34)
    height = float(np.clip(width * rng.uniform(0.9, 2.8), 12, 70))
    x = start + width / 2 + (end - start - width) * rng.uniform(0.2, 0.7)
    max_offset = WIDTH / 2 - height / 2 - 12
    y = WIDTH / 2 + rng.uniform(-max_offset, max_offset) * (1 if rng.random() < 0.6 else 0.2)
    return Port(
        center=(x, y),
        size=(width, height),
        squareness=2 if rng.random() < (0.65 if is_inlet else 0.35) else 8,
        softness=rng.uniform(0.1, 0.8),
        hollow=rng.uniform(0.4, 0.9) if rng.random() < (0.05 if is_inlet else 0.3) else 0.0,
        kelvin=kelvin,
        has_pipe=rng.random() < 0.3,
    )
