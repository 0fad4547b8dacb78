"""Temperature levels of a whole image, which hot spots are measured against."""

from dataclasses import dataclass

import cv2
import numpy as np

# Sunlight rarely heats a large surface above this, so hotter pixels are no baseline.
MAX_PASSIVE_CELSIUS = 60.0
# A clear sky appears colder than this. A warmer background is an object or a cloud, and is within
# about `MAX_CLOUD_DEFICIT_KELVIN` of the air temperature.
MAX_CLEAR_SKY_CELSIUS = 15.0
MAX_CLOUD_DEFICIT_KELVIN = 10.0
# Sunlight and normal load keep most surfaces within this of the air temperature.
MAX_NORMAL_RISE_KELVIN = 10.0
# Against a colder background, supports can be too thin to show, so an island need not be heated.
MIN_OVERCAST_SKY_CELSIUS = -10.0
_MAX_ISLAND_FRACTION = 0.3  # Of the image's long side.
_MIN_CONTRAST_KELVIN = 1.0
_SAMPLE_COUNT = 5000


@dataclass(frozen=True)
class SceneLevels:
    """Robust statistics of an image, in Celsius. A fault cannot move them unless it is large.

    Attributes:
        high_celsius: The 99.5th percentile of the pixels.
        surface_celsius: The upper quartile of the solid surfaces, that is, without the sky.
        baseline_celsius: `surface_celsius`, or less where the background or the ambient shows
            that the warm surfaces are themselves heated.
    """

    high_celsius: float
    surface_celsius: float
    baseline_celsius: float


def estimate_scene_levels(celsius: np.ndarray, ambient: float | None = None) -> SceneLevels:
    """Separate the surfaces of an image from its background, by Otsu's method.

    Args:
        celsius: (H, W) temperatures without NaN. A pixel of +inf is no surface.
        ambient: The air temperature in Celsius, if it is known.
    """
    max_baseline = MAX_PASSIVE_CELSIUS if ambient is None else ambient + MAX_NORMAL_RISE_KELVIN
    stride = max(1, int(np.sqrt(celsius.size / _SAMPLE_COUNT)))
    samples = celsius[::stride, ::stride]
    high = _get_quantile(np.sort(samples, axis=None), 0.995)
    is_passive = samples <= MAX_PASSIVE_CELSIUS
    if not is_passive.any():
        return SceneLevels(high, MAX_PASSIVE_CELSIUS, max_baseline)

    background, threshold, surface = _split_background(samples[is_passive])
    if background > MIN_OVERCAST_SKY_CELSIUS:
        # In a close-up, the warm class can be the fault itself.
        is_passive &= ~_find_islands(samples >= threshold)
        if is_passive.any():
            background, _, surface = _split_background(samples[is_passive])
    if background > MAX_CLEAR_SKY_CELSIUS:
        max_baseline = min(max_baseline, background + MAX_CLOUD_DEFICIT_KELVIN)
    return SceneLevels(high, surface, min(surface, max_baseline))


def _split_background(values: np.ndarray) -> tuple[float, float, float]:
    """Return the cold class's median, the threshold, and the warm class's upper quartile."""
    values = np.sort(values)
    values = values.clip(_get_quantile(values, 0.01), _get_quantile(values, 0.99))
    levels = ((values - values[0]) * (255 / max(np.ptp(values), 1))).astype(np.uint8)
    threshold, _ = cv2.threshold(levels, 0, 255, cv2.THRESH_OTSU)
    index = min(int(np.count_nonzero(levels <= threshold)), values.size - 1)
    cold, warm = values[: index + 1], values[index:]
    return _get_quantile(cold, 0.5), float(warm[0]), _get_quantile(warm, 0.75)


def _find_islands(mask: np.ndarray) -> np.ndarray:
    """Return the small components of `mask` that do not reach the border.

    An unheated object has the temperature of its supports, which lead out of the image.
    """
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    is_island = stats[:, 2:4].max(axis=1) < _MAX_ISLAND_FRACTION * max(mask.shape)
    is_island[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1], [0]])] = False
    return is_island[labels]


def is_blank(celsius: np.ndarray) -> bool:
    """Return whether an image is uniform apart from noise, as with a closed shutter."""
    block_means = cv2.resize(celsius, (32, 32), interpolation=cv2.INTER_AREA)
    return bool(np.ptp(block_means) < _MIN_CONTRAST_KELVIN)


def _get_quantile(sorted_values: np.ndarray, fraction: float) -> float:
    return float(sorted_values[round(fraction * (sorted_values.size - 1))])
