"""Short-circuited plates: their positions, temperature rises and boxes."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from plate_det2.datasets import Annotation
from plate_det2.simulate.cells.parameters import LENGTH, WIDTH, CellDesign
from plate_det2.simulate.common.primitives import band, gaussian, get_pixel_centers

# The rise over a healthy plate at the hottest visible point, in kelvin.
RISE_RANGES = {"F1": (4.5, 9.0), "F2": (11.0, 18.5), "F3": (21.5, 36.0)}
SEVERITY_PROBABILITIES = (0.38, 0.34, 0.28)
HEALTHY_PROBABILITY = 0.15
CROWDED_IOU_RANGE = (0.42, 0.68)


@dataclass(frozen=True)
class Fault:
    """A faulty plate. `plate` counts from 1 at the inlet, and `rise` is in kelvin."""

    plate: int
    label: str
    rise: float
    rows: tuple[float, float]  # The y range of the hot part of the plate.
    box_pitches: float = 1.0


def sample_faults(rng: Generator, design: CellDesign, crowded: bool = False) -> list[Fault]:
    """Sample one or more runs of adjacent faults, with healthy plates between the runs."""
    faults: list[Fault] = []
    run_length_probabilities = (0.1, 0.4, 0.3, 0.2) if crowded else (0.68, 0.19, 0.09, 0.04)
    end_margin = 2 if crowded else 0  # Wide boxes must not be clipped at the ends.
    for _ in range(1 + rng.poisson(1.6)):
        length = 1 + int(rng.choice(4, p=run_length_probabilities))
        first = int(
            rng.integers(1 + end_margin, design.plates - end_margin - length + 1, endpoint=True)
        )
        if any(first - 1 <= fault.plate <= first + length for fault in faults):
            continue
        rows = _sample_hot_rows(rng, design)
        overlap = rng.uniform(*CROWDED_IOU_RANGE) if crowded and length > 1 else 0.0
        for plate in range(first, first + length):
            label = list(RISE_RANGES)[rng.choice(3, p=SEVERITY_PROBABILITIES)]
            if not crowded and rng.random() < 0.4:
                rows = _sample_hot_rows(rng, design)
            # Boxes of this width, one pitch apart, have an IoU of `overlap`.
            pitches = (1 + overlap) / (1 - overlap)
            faults.append(Fault(plate, label, rng.uniform(*RISE_RANGES[label]), rows, pitches))
    return sorted(faults, key=lambda fault: fault.plate)


def _sample_hot_rows(rng: Generator, design: CellDesign) -> tuple[float, float]:
    top, bottom = design.rows
    if rng.random() < 0.6:
        return top, bottom
    length = (bottom - top) * rng.uniform(0.4, 0.9)
    start = rng.uniform(top, bottom - length)
    return start, start + length


def render_faults(
    rng: Generator, design: CellDesign, faults: list[Fault], transmittance: np.ndarray, blur: float
) -> np.ndarray:
    """Return the (WIDTH, LENGTH) kelvin that faults add. After `blur`, each peaks at its rise."""
    rise = np.zeros((WIDTH, LENGTH), np.float32)
    x, y = get_pixel_centers(LENGTH), get_pixel_centers(WIDTH)
    is_flat_topped = rng.random() < 0.35
    for fault in faults:
        center = design.get_plate_center(fault.plate)
        columns = slice(max(0, int(center - 3 * design.pitch)), int(center + 3 * design.pitch))
        sigma = design.fault_width * design.pitch * rng.uniform(0.9, 1.1)
        if is_flat_topped:
            across = band(x[columns], center - 1.15 * sigma, center + 1.15 * sigma, 2)
        else:
            across = gaussian(x[columns], center, sigma)
        across += rng.uniform(0, 0.12) * gaussian(x[columns], center, 0.9 * design.pitch)

        start, end = fault.rows
        softness = rng.uniform(2, 8) if fault.rows == design.rows else rng.uniform(6, 24)
        attenuation = rng.uniform(0, 0.5)
        short_profile = gaussian(y, rng.uniform(start, end), (end - start) * rng.uniform(0.2, 0.5))
        along = band(y, start, end, softness) * (1 - attenuation + attenuation * short_profile)

        fault_rise = np.outer(along, across) * np.sqrt(transmittance[:, columns])
        fault_rise *= fault.rise / cv2.GaussianBlur(fault_rise, (0, 0), blur).max()
        # The maximum, not the sum: a mild fault beside a severe one must keep its labeled rise.
        np.maximum(rise[:, columns], fault_rise, out=rise[:, columns])
    return rise


def create_annotation(design: CellDesign, fault: Fault) -> Annotation:
    """Return the annotation of `fault`, in a horizontal cell with its inlet on the left."""
    center, half = design.get_plate_center(fault.plate), fault.box_pitches * design.pitch / 2
    box = (max(0, center - half), fault.rows[0], min(LENGTH, center + half), fault.rows[1])
    return Annotation(fault.label, box, plate=fault.plate)
