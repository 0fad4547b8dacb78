"""Smooth shapes and random textures for temperature fields.

Coordinates are continuous: pixel i spans i to i + 1, as it does for boxes.
"""

import cv2
import numpy as np
from numpy.random import Generator


def get_pixel_centers(count: int) -> np.ndarray:
    """Return the (count,) coordinates of the pixel centers along one axis."""
    return np.arange(count, dtype=np.float32) + 0.5


def ramp(distance: np.ndarray, softness: float) -> np.ndarray:
    """Evaluate a linear step from 0 to 1 of width `softness`, which is 0.5 at distance 0."""
    return np.clip(distance / softness + 0.5, 0, 1)


def band(positions: np.ndarray, start: float, end: float, softness: float = 1.0) -> np.ndarray:
    """Evaluate a boxcar function from `start` to `end`, with edges of width `softness`."""
    return ramp(np.minimum(positions - start, end - positions), softness)


def gaussian(positions: np.ndarray, center: float, sigma: float) -> np.ndarray:
    """Evaluate a Gaussian with a peak of 1."""
    # The clamp avoids denormal floats, which are slow to multiply.
    return np.exp(-0.5 * np.minimum(((positions - center) / sigma) ** 2, 50))


def generate_smooth_noise(
    rng: Generator, shape: tuple[int, ...], correlation_length: float
) -> np.ndarray:
    """Return noise of about unit variance, correlated over `correlation_length` pixels."""
    height, width = shape
    coarse = rng.standard_normal(
        (int(height / correlation_length) + 2, int(width / correlation_length) + 2), np.float32
    )
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def add_spot(
    field: np.ndarray, center: tuple[float, float], sigma: tuple[float, float], kelvin: float
) -> None:
    """Add a Gaussian spot to `field` in place. `center` and `sigma` are (x, y)."""
    (x, y), (sigma_x, sigma_y) = center, sigma
    rows = slice(max(0, int(y - 4 * sigma_y)), max(0, int(y + 4 * sigma_y) + 1))
    columns = slice(max(0, int(x - 4 * sigma_x)), max(0, int(x + 4 * sigma_x) + 1))
    height, width = field.shape
    field[rows, columns] += np.outer(
        kelvin * gaussian(get_pixel_centers(height)[rows], y, sigma_y),
        gaussian(get_pixel_centers(width)[columns], x, sigma_x),
    )


def blend(field: np.ndarray, other: np.ndarray | float, opacity: np.ndarray) -> None:
    """Alpha-blend `other` over `field` in place."""
    field += opacity * (other - field)
