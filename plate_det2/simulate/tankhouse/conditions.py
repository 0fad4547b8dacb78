"""Abnormal conditions of the cells, the camera or the settings, which affect a whole round."""

from dataclasses import replace
from enum import StrEnum, auto

import numpy as np
from numpy.random import Generator

from plate_det2.simulate.cells.faults import RISE_RANGES, Fault, sample_faults
from plate_det2.simulate.cells.parameters import LENGTH, WIDTH, CellDesign
from plate_det2.simulate.cells.scene import X, Y, draw_anodes_only
from plate_det2.simulate.common.primitives import band, blend, generate_smooth_noise

RUN_LENGTH_RANGE = (9, 15)
RUN_RISE_RANGE = (14.0, 25.0)
HOT_CELL_KELVIN = 25.0
COLD_PLATE_KELVIN = 12.0
COVERED_FRACTION = 0.23
# The conditions of a whole cell affect one cell in this many, so that it has normal peers.
CELL_STRIDE = 3


class Condition(StrEnum):
    """The values of `--condition`. docs/simulation.md describes them."""

    BETWEEN_SEVERITIES = auto()
    ADJACENT_SHORTS = auto()
    ALL_SHORTED = auto()
    HOT_CELL = auto()
    COLD_PLATES = auto()
    COVERED = auto()
    COVERED_END = auto()
    ANODES_ONLY = auto()
    COUNT_OFF_BY_ONE = auto()
    HALF_COUNT = auto()
    WRONG_INLET = auto()
    ROTATED = auto()
    CELL_SHIFT = auto()
    MIRRORED = auto()
    BLACK_HOT = auto()
    FROZEN = auto()
    CLIPPED = auto()
    AUTO_RANGED = auto()
    UNTIMED = auto()
    LATE_SHUTTER = auto()

    def affects_cell(self, index: int, affected_index: int) -> bool:
        """Return whether the cell `index` of a frame is affected, given one cell that is."""
        is_sparse = self in (Condition.ALL_SHORTED, Condition.HOT_CELL, Condition.ANODES_ONLY)
        return not is_sparse or (index - affected_index) % CELL_STRIDE == 0


def sample_condition_faults(
    rng: Generator, design: CellDesign, faults: list[Fault], condition: Condition
) -> list[Fault]:
    """Return the faults of a cell under `condition`, given its ordinary `faults`."""
    match condition:
        case Condition.ADJACENT_SHORTS | Condition.ALL_SHORTED:
            length = design.plates
            if condition is Condition.ADJACENT_SHORTS:
                length = min(length, int(rng.integers(*RUN_LENGTH_RANGE, endpoint=True)))
            first = int(rng.integers(1, design.plates - length + 1, endpoint=True))
            rise = rng.uniform(*RUN_RISE_RANGE)
            plates = range(first, first + length)
            return [Fault(plate, _classify_rise(rise), rise, design.rows) for plate in plates]
        case Condition.BETWEEN_SEVERITIES:
            faults = sample_faults(rng, design)
            low, high = np.log([RISE_RANGES["F1"][0], RISE_RANGES["F3"][1]])
            rises = np.exp(rng.uniform(low, high, len(faults))).tolist()
            return [
                replace(fault, rise=rise, label=_classify_rise(rise))
                for fault, rise in zip(faults, rises, strict=True)
            ]
        case Condition.HOT_CELL | Condition.COLD_PLATES | Condition.ANODES_ONLY:
            return []
        case (
            Condition.COUNT_OFF_BY_ONE
            | Condition.HALF_COUNT
            | Condition.WRONG_INLET
            | Condition.COVERED_END
        ):
            return faults or sample_faults(rng, design)
    return faults


def _classify_rise(rise: float) -> str:
    """Put the boundaries in the middle of the gaps between `RISE_RANGES`."""
    (_, f1_max), (f2_min, f2_max), (f3_min, _) = RISE_RANGES.values()
    return "F1" if rise < (f1_max + f2_min) / 2 else "F2" if rise < (f2_max + f3_min) / 2 else "F3"


def apply_cell_condition(
    rng: Generator, design: CellDesign, celsius: np.ndarray, condition: Condition
) -> list[int]:
    """Change a horizontal cell in place, and return the numbers of its cold or covered plates."""
    if condition is Condition.HOT_CELL:
        celsius += HOT_CELL_KELVIN
    elif condition is Condition.ANODES_ONLY:
        celsius[:] = draw_anodes_only(rng, design)
    if condition is Condition.COVERED_END:
        count, first = 1, int(rng.choice([1, design.plates]))
    elif condition in (Condition.COVERED, Condition.COLD_PLATES):
        is_covered = condition is Condition.COVERED
        count = round(COVERED_FRACTION * design.plates) if is_covered else int(rng.integers(1, 3))
        first = int(rng.integers(2, design.plates - count, endpoint=True))
    else:
        return []
    start, end = design.get_plate_center(first - 0.5), design.get_plate_center(first + count - 0.5)
    if condition is Condition.COLD_PLATES:
        celsius -= COLD_PLATE_KELVIN * np.outer(band(Y, *design.rows, 2), band(X, start, end, 2))
    else:
        texture = 0.3 * generate_smooth_noise(rng, (WIDTH, LENGTH), 30)
        blend(celsius, design.base - rng.uniform(2, 7) + texture, band(X, start, end, 2))
    return list(range(first, first + count))
