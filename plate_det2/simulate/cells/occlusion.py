"""Cloth covers, which insulate a cell and partly hide its plates."""

import cv2
import numpy as np
from numpy.random import Generator

from plate_det2.simulate.cells.parameters import LENGTH, WIDTH, CellDesign
from plate_det2.simulate.common.primitives import (
    band,
    blend,
    generate_smooth_noise,
    get_pixel_centers,
    ramp,
)

SHAPE = (WIDTH, LENGTH)


def add_cloth(rng: Generator, design: CellDesign, kelvin: np.ndarray) -> np.ndarray:
    """Add a cloth to `kelvin` in place, and return its transmittance from 0 to 1."""
    if rng.random() < 0.2:
        return np.ones(SHAPE, np.float32)
    coverage = _sample_cover(rng, design)
    opacity = coverage * rng.uniform(0.2, 0.65)
    plates_kelvin = design.bar_kelvin * design.bar_width
    blend(kelvin, plates_kelvin, opacity)
    kelvin += coverage * (_sample_folds(rng) - rng.uniform(0.5, 6))
    return 1 - opacity


def _sample_cover(rng: Generator, design: CellDesign) -> np.ndarray:
    """Sample the coverage of sheets with irregular, slanted edges, gaps and holes."""
    edge_noise = generate_smooth_noise(rng, SHAPE, rng.uniform(20, 60))
    y = get_pixel_centers(WIDTH)[:, None]
    x = get_pixel_centers(LENGTH) + rng.uniform(-0.3, 0.3) * (y - WIDTH / 2)
    x += rng.uniform(2, 12) * edge_noise
    softness = rng.uniform(2, 8)
    start, end = design.span
    if rng.random() < 0.5:
        length = (end - start) * rng.uniform(0.25, 0.9)
        start = rng.uniform(start, end - length)
        end = start + length
    coverage = band(x, start, end, softness)
    if rng.random() < 0.35:
        gap = rng.uniform(start, end)
        coverage *= 1 - band(x, gap, gap + rng.uniform(20, 70), softness)
    if rng.random() < 0.3:
        coverage *= ramp(rng.uniform(0.6, 1.4) - generate_smooth_noise(rng, SHAPE, 45), 0.25)
    top, bottom = np.maximum(rng.uniform(-20, 40, 2), 0).tolist()
    return coverage * band(y + rng.uniform(2, 9) * edge_noise, top, WIDTH - bottom, softness)


def _sample_folds(rng: Generator) -> np.ndarray:
    """Sample the kelvin of folds: cool where they leave the plates, and warm where they touch."""
    folds = np.zeros(SHAPE, np.float32)
    steps = np.linspace(-1, 1, 9)[:, None]
    for _ in range(rng.integers(0, 8)):
        angle = rng.uniform(0, np.pi)
        along = np.array([np.cos(angle), np.sin(angle)])
        curvature = rng.uniform(-18, 18) * np.array([-along[1], along[0]])
        center = rng.uniform((0, 0), (LENGTH, WIDTH))
        points = center + steps * along * rng.uniform(25, 110) + steps**2 * curvature
        kelvin = rng.uniform(1, 3.5) if rng.random() < 0.4 else -rng.uniform(1, 5)
        cv2.polylines(folds, [points.astype(np.int32)], False, kelvin, int(rng.integers(2, 7)))
    return cv2.GaussianBlur(folds, (0, 0), 1.5)


def add_end_cover(
    rng: Generator, design: CellDesign, kelvin: np.ndarray, inlet: bool, plates: int
) -> None:
    """Add an opaque sheet in place, over the port and the last `plates` plates of one end."""
    x = get_pixel_centers(LENGTH) + 0.15 * design.pitch * generate_smooth_noise(rng, SHAPE, 40)
    if inlet:
        inside = design.span[0] + plates * design.pitch - x
    else:
        inside = x - (design.span[1] - plates * design.pitch)
    blend(
        kelvin, rng.uniform(-7, -2) + 0.6 * generate_smooth_noise(rng, SHAPE, 30), ramp(inside, 3)
    )
