"""Recognition of the sun among the hot spots of an image."""

import numpy as np

from plate_det2.inspection.equipment.hot_spots import MAX_SHADE_DEFICIT_KELVIN, HotSpot, sample_rays
from plate_det2.inspection.equipment.scene import SceneLevels

# The sun exceeds every measurement range, and the common ranges end at 150 C or above.
MIN_SUN_CELSIUS = 140.0
_MIN_OCCLUDED_SUN_CELSIUS = 80.0
# Clipping makes a plateau: this many pixels are within this fraction of the rise from the peak.
_MIN_PLATEAU_PIXELS, _PLATEAU_TOLERANCE_FRACTION = 3, 0.03
# The disk, with its blur, is round and spans at most this fraction of the image's long side.
_MAX_DIAMETER_FRACTION, _MAX_ASPECT_RATIO, _MIN_FILL_FRACTION = 0.1, 1.6, 0.55
# Scattering in the lens warms the pixels around the disk, up to this multiple of its diameter.
GLARE_RADIUS_PER_DIAMETER = 1.5
_RAY_COUNT = 64
_MIN_SKY_RAY_FRACTION = 0.5
# A joint is mounted on something. This fraction of rays on solid surfaces counts as a support.
_MIN_SUPPORT_RAY_FRACTION, _MAX_SUPPORT_DEFICIT_KELVIN = 0.1, 8.0
# A joint this hot heats its conductor, outside the glare, by more than this.
_MAX_CONDUCTED_RISE_KELVIN = 10.0


def find_sun(celsius: np.ndarray, levels: SceneLevels, spots: list[HotSpot]) -> HotSpot | None:
    """Return the spot that is the sun: a clipped disk in the sky that heats nothing.

    A sun that is mostly occluded is not clipped, and remains a hot spot. So do several clipped
    disks, which are more likely the phases of one circuit.
    """
    disks = [spot for spot in spots if _is_clipped_disk(celsius, spot)]
    if len(disks) != 1:
        return None
    deficits = _compute_ray_deficits(celsius, levels, disks[0])
    if not _is_in_sky(deficits):
        return None
    has_support = np.mean(deficits < _MAX_SUPPORT_DEFICIT_KELVIN) >= _MIN_SUPPORT_RAY_FRACTION
    heats_conductor = -deficits.min() > _MAX_CONDUCTED_RISE_KELVIN
    return disks[0] if not has_support and not heats_conductor else None


def may_be_occluded_sun(celsius: np.ndarray, levels: SceneLevels, spot: HotSpot) -> bool:
    """Return whether `spot` is intense, small and next to sky, as the sun in a lattice is."""
    if spot.peak_celsius < _MIN_OCCLUDED_SUN_CELSIUS or not _is_small(celsius, spot):
        return False
    return _is_in_sky(_compute_ray_deficits(celsius, levels, spot))


def get_glare_mask(shape: tuple[int, ...], sun: HotSpot) -> np.ndarray:
    """Return the (H, W) bool mask of the pixels whose temperature the sun falsifies."""
    ys, xs = np.ogrid[: shape[0], : shape[1]]
    return (xs - sun.peak_x) ** 2 <= _get_glare_radius(sun) ** 2 - (ys - sun.peak_y) ** 2


def _get_glare_radius(spot: HotSpot) -> int:
    return round(GLARE_RADIUS_PER_DIAMETER * max(spot.mask.shape))


def _compute_ray_deficits(celsius: np.ndarray, levels: SceneLevels, spot: HotSpot) -> np.ndarray:
    """Return how far below the scene's surfaces each ray falls that ends inside the image."""
    x1, y1, x2, y2 = spot.box
    center = np.array([[(x1 + x2) // 2, (y1 + y2) // 2]])
    minima = sample_rays(celsius, center, _get_glare_radius(spot) + 2, _RAY_COUNT)[0].min(axis=1)
    return levels.surface_celsius - minima[np.isfinite(minima)]


def _is_in_sky(deficits: np.ndarray) -> bool:
    sky_ray_count = np.count_nonzero(deficits > MAX_SHADE_DEFICIT_KELVIN)
    return bool(sky_ray_count > _MIN_SKY_RAY_FRACTION * deficits.size)


def _is_small(celsius: np.ndarray, spot: HotSpot) -> bool:
    return max(spot.mask.shape) <= _MAX_DIAMETER_FRACTION * max(celsius.shape)


def _is_clipped_disk(celsius: np.ndarray, spot: HotSpot) -> bool:
    short_side, long_side = sorted(spot.mask.shape)
    tolerance = _PLATEAU_TOLERANCE_FRACTION * (spot.peak_celsius - spot.reference_celsius)
    plateau_size = np.count_nonzero(celsius[spot.slices] >= spot.peak_celsius - tolerance)
    return bool(
        spot.peak_celsius >= MIN_SUN_CELSIUS
        and plateau_size >= _MIN_PLATEAU_PIXELS
        and _is_small(celsius, spot)
        and long_side <= _MAX_ASPECT_RATIO * short_side
        and spot.mask.mean() >= _MIN_FILL_FRACTION
    )
