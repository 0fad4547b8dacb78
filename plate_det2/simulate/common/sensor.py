"""The optics, the sensor noise and the encodings between a temperature field and its file."""

from enum import StrEnum

import cv2
import numpy as np
from numpy.random import Generator

from plate_det2.images import TemperatureScale
from plate_det2.images.camera import ABSOLUTE_ZERO

GRAY_RANGE = 70.0  # Kelvin from black to white, in every image.
KELVIN_PER_COUNT = 0.01
COUNTS_SCALE = TemperatureScale(gain=KELVIN_PER_COUNT, offset=ABSOLUTE_ZERO)


class ImageType(StrEnum):
    """The encoding of simulated images."""

    GRAY = "grey"  # 8-bit PNG.
    RADIOMETRIC = "radiometric"  # 16-bit PNG in centikelvin.


def apply_sensor_model(rng: Generator, celsius: np.ndarray, blur: float) -> np.ndarray:
    """Apply a Gaussian blur of sigma `blur` pixels, and add pixel noise and stripe noise."""
    image: np.ndarray = cv2.GaussianBlur(celsius, (0, 0), blur)
    image += rng.uniform(0.05, 0.45) * rng.standard_normal(image.shape, np.float32)
    height, width = image.shape
    stripes = (height, 1) if rng.random() < 0.5 else (1, width)
    image += rng.uniform(0, 0.2) * rng.standard_normal(stripes, np.float32)
    return image


def to_counts(celsius: np.ndarray) -> np.ndarray:
    """Encode Celsius as uint16 centikelvin."""
    return np.rint((celsius - ABSOLUTE_ZERO) / KELVIN_PER_COUNT).astype(np.uint16)


def to_gray(celsius: np.ndarray, black_celsius: float) -> np.ndarray:
    """Encode Celsius as uint8 from `black_celsius`. The range is fixed, so rises are comparable."""
    return np.clip(np.rint((celsius - black_celsius) * (255 / GRAY_RANGE)), 0, 255).astype(np.uint8)
