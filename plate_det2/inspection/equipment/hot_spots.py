"""Detection of hot spots in the temperatures of a whole image, without a model.

A local maximum is compared with the structure that it lies on, not with its mean surroundings,
which may be sky. Rays are cast from it in all directions. The minimum along a ray is the
temperature to which that direction falls, and the highest of these minima is the reference: at
the edge or the tip of a device, some ray stays on the device.

A part narrower than a pixel appears colder than it is, because it is mixed with the sky, so a
clamp stands out from its conductor at equal temperatures. Unless the rays show a resolved
surface, the reference is therefore at least the temperature of the scene's solid surfaces.
"""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from plate_det2.inspection.equipment.scene import SceneLevels

# The rise that makes an exception grows with its extent, as the effect of sunlight and of normal
# load does. A joint's radius is this fraction of the image's long side.
JOINT_RADIUS_FRACTION, MIN_JOINT_RADIUS = 0.035, 6
# Up to 1, 2 and 4 times that radius, a spot needs these multiples of `min_rise`.
_RADIUS_MULTIPLES, _RISE_MULTIPLES = np.array([1, 2, 4, 8]), np.array([1, 1.5, 2])
# Up to 8 times the radius, it is a whole part. A region has any size.
MIN_PART_RISE_KELVIN, MIN_REGION_RISE_KELVIN = 20.0, 30.0
# A joint must also exceed this quantile of the annulus around it by `min_rise`, unless it has the
# rise of the next larger size.
_ANNULUS_QUANTILE = 0.95
# The reference has converged when doubling the radius adds less than this fraction to the rise.
_CONVERGENCE_FRACTION = 0.25
# A surface is resolved if this fraction of the rays ends within the tolerance of the reference.
_MIN_SURFACE_RAY_FRACTION, _SURFACE_TOLERANCE_KELVIN = 0.25, 2.0
# A resolved surface in the shade can be this far below the scene's surfaces. Colder is sky.
MAX_SHADE_DEFICIT_KELVIN = 15.0
# The optics spread at least this fraction of a point source's rise to the adjacent pixels.
_MIN_POINT_SPREAD_FRACTION = 0.1
_MIN_STUCK_EXCESS_KELVIN = 1.0
_AXES = np.array([[1, 0], [0, 1], [1, 1], [1, -1]])


@dataclass(frozen=True, eq=False)
class HotSpot:
    """A connected region that is hotter than its surroundings.

    Attributes:
        peak_x: The column of the hottest pixel.
        peak_y: The row of the hottest pixel.
        reference_celsius: The temperature of the surrounding structure, or of the scene's surfaces.
        reference_point: The (x, y) pixel of the reference. None if it is the scene's.
        box: The XYXY bounds of `mask`, in pixels.
        mask: Bool array of the size of `box`: the pixels with at least half of the rise.
    """

    peak_x: int
    peak_y: int
    peak_celsius: float
    reference_celsius: float
    reference_point: tuple[int, int] | None
    box: tuple[int, int, int, int]
    mask: np.ndarray

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of `box`."""
        x1, y1, x2, y2 = self.box
        return slice(y1, y2), slice(x1, x2)


def find_hot_spots(celsius: np.ndarray, levels: SceneLevels, min_rise: float) -> list[HotSpot]:
    """Find the hot spots of an image, including the sun.

    Args:
        celsius: (H, W) finite float32 temperatures. Stuck pixels on edges and textures, which
            `inpaint_dead_pixels` cannot separate, are corrected in place.
        levels: The levels of `celsius`.
        min_rise: The smallest rise of a joint over its surroundings, in kelvin.

    Returns:
        Disjoint hot spots, hottest first.
    """
    radius = max(MIN_JOINT_RADIUS, round(JOINT_RADIUS_FRACTION * max(celsius.shape)))
    points = _find_candidates(celsius, levels, radius, min_rise)
    if _correct_stuck_pixels(celsius, points):
        points = _find_candidates(celsius, levels, radius, min_rise)

    spots = []
    is_assigned = np.zeros(celsius.shape, bool)
    for x, y in points.tolist():
        if is_assigned[y, x]:
            continue
        if not (reference := _find_reference(celsius, levels, x, y, radius, min_rise)):
            continue
        spot = _segment_spot(celsius, x, y, *reference)
        # A region that reaches a hotter spot is that spot's flank.
        if not is_assigned[spot.slices][spot.mask].any():
            spots.append(spot)
        is_assigned[spot.slices] |= spot.mask
    return spots


def find_over_range_spots(
    celsius: np.ndarray, levels: SceneLevels, mask: np.ndarray
) -> list[HotSpot]:
    """Return a spot for each connected region of the (H, W) bool `mask`, whatever its values."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    spots = []
    for label, (left, top, width, height, _) in enumerate(stats[1:].tolist(), 1):
        region = labels[top : top + height, left : left + width] == label
        row, column = _get_central_pixel(region)
        x, y, box = left + column, top + row, (left, top, left + width, top + height)
        spots.append(
            HotSpot(x, y, float(celsius[y, x]), levels.baseline_celsius, None, box, region)
        )
    return spots


def sample_rays(celsius: np.ndarray, points: np.ndarray, radius: int, ray_count: int) -> np.ndarray:
    """Return (N, ray_count, radius) values around (N, 2) XY `points`; -inf outside the image."""
    x_offsets, y_offsets = _get_ray_offsets(radius, ray_count)
    xs, ys = points[:, 0, None, None] + x_offsets, points[:, 1, None, None] + y_offsets
    height, width = celsius.shape
    is_inside = (xs >= 0) & (xs < width) & (ys >= 0) & (ys < height)
    return np.where(is_inside, celsius.take(ys * width + xs, mode="clip"), -np.inf)


@lru_cache(maxsize=32)
def _get_ray_offsets(radius: int, ray_count: int) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, ray_count, endpoint=False)[:, None]
    directions = np.stack([np.cos(angles), np.sin(angles)])
    return np.rint(directions * np.arange(1, radius + 1)).astype(np.int32)


def _find_candidates(
    celsius: np.ndarray, levels: SceneLevels, radius: int, min_rise: float
) -> np.ndarray:
    """Return the (N, 2) XY local maxima that a cheap test cannot reject, hottest first."""
    cell_size = radius // 3
    local_max = cv2.dilate(celsius, np.ones((2 * cell_size + 1,) * 2, np.uint8))
    min_peak = min(
        levels.surface_celsius - MAX_SHADE_DEFICIT_KELVIN + min_rise,
        levels.baseline_celsius + MIN_PART_RISE_KELVIN,
    )
    indices = np.flatnonzero((celsius == local_max) & (celsius >= min_peak))
    ys, xs = np.divmod(indices, celsius.shape[1])
    # Every pixel of a plateau is a maximum, so keep one in each grid cell.
    cell_ids = ys // cell_size * celsius.shape[1] + xs // cell_size
    points = np.stack([xs, ys], axis=1)[np.unique(cell_ids, return_index=True)[1]].astype(np.int32)
    peaks = celsius[points[:, 1], points[:, 0]]
    # Fewer rays give a lower bound of the reference.
    min_references = sample_rays(celsius, points, radius, 8).min(axis=2).max(axis=1)
    keep = peaks - min_references >= min_rise
    keep &= (peaks >= levels.surface_celsius + min_rise) | (
        min_references >= levels.surface_celsius - MAX_SHADE_DEFICIT_KELVIN
    )
    keep |= peaks >= _get_min_large_spot_peak(levels, min_rise)
    return points[keep][np.argsort(-peaks[keep], kind="stable")]


def _get_min_large_spot_peak(levels: SceneLevels, min_rise: float) -> float:
    """Return the lowest temperature at which a spot larger than a joint can be an exception."""
    return min(
        levels.surface_celsius + float(_RISE_MULTIPLES[1]) * min_rise,
        levels.baseline_celsius + MIN_PART_RISE_KELVIN,
    )


def _correct_stuck_pixels(celsius: np.ndarray, points: np.ndarray) -> bool:
    """Interpolate the maxima that have no point spread. Returns whether there were any."""
    height, width = celsius.shape
    # (N, axis, position, xy), with the positions -2, -1, 1 and 2 along each axis.
    positions = points[:, None, None] + _AXES[:, None] * np.array([-2, -1, 1, 2])[:, None]
    is_inside = ((positions >= 0) & (positions < (width, height))).all(axis=3, keepdims=True)
    positions = np.where(is_inside, positions, positions[:, :, ::-1])
    xs, ys = np.moveaxis(positions.clip(0, (width - 1, height - 1)), 3, 0)
    # In a corner, one diagonal is outside in both directions.
    profiles = np.where((is_inside | is_inside[:, :, ::-1])[..., 0], celsius[ys, xs], celsius.min())
    # The warmest axis runs along any edge or ridge that the pixel lies on.
    ridge_indices = profiles[..., 1:3].mean(axis=2).argmax(axis=1)
    ridges = profiles[np.arange(len(points)), ridge_indices]
    inner, outer = ridges[:, 1:3].mean(axis=1), ridges[:, [0, 3]].mean(axis=1)
    peaks = celsius[points[:, 1], points[:, 0]]
    is_stuck = (peaks - profiles[..., 1:3].max(axis=(1, 2)) > _MIN_STUCK_EXCESS_KELVIN) & (
        inner - outer < _MIN_POINT_SPREAD_FRACTION * (peaks - outer)
    )
    celsius[points[is_stuck, 1], points[is_stuck, 0]] = inner[is_stuck]
    return bool(is_stuck.any())


def _find_reference(
    celsius: np.ndarray, levels: SceneLevels, x: int, y: int, radius: int, min_rise: float
) -> tuple[float, tuple[int, int] | None] | None:
    """Return the reference of a local maximum and its pixel, or None if it is no exception."""
    peak, point, ray_count = float(celsius[y, x]), np.array([[x, y]], np.int32), 8 * radius
    rays = sample_rays(celsius, point, 2 * radius, ray_count)[0]
    floor = _get_joint_floor(rays, levels)
    rise = peak - max(rays[:, :radius].min(axis=1).max(), floor)
    is_joint = rise >= _RISE_MULTIPLES[1] * min_rise or (
        rise >= min_rise and peak - _get_annulus_quantile(rays, _ANNULUS_QUANTILE) >= min_rise
    )
    if not is_joint and peak < _get_min_large_spot_peak(levels, min_rise):
        return None
    if not is_joint and rays.max() > peak and peak - levels.baseline_celsius < MIN_PART_RISE_KELVIN:
        return None

    radii = radius * _RADIUS_MULTIPLES
    rays = sample_rays(celsius, point, int(radii[-1]), ray_count)[0]
    references = np.minimum.accumulate(rays, axis=1)[:, radii - 1].max(axis=0)
    # Normal load warms a clamp as much, but on every phase, so a faulty one has no equal nearby.
    is_exception = [is_joint] + [
        peak - max(references[index], levels.surface_celsius) >= _RISE_MULTIPLES[index] * min_rise
        and peak - rays[:, radii[index] :].max() >= min_rise
        for index in (1, 2)
    ]
    if peak - levels.baseline_celsius >= MIN_PART_RISE_KELVIN:
        floor = min(floor, levels.baseline_celsius) if is_joint else levels.baseline_celsius
    elif not is_joint:
        floor = levels.surface_celsius
    rises = peak - np.maximum(references, floor)
    is_exception.append(rises[-1] >= MIN_PART_RISE_KELVIN)
    if not any(is_exception):
        return (floor, None) if peak - floor >= MIN_REGION_RISE_KELVIN else None

    first_index = is_exception.index(True)
    is_overheated = references >= levels.baseline_celsius + MIN_REGION_RISE_KELVIN
    has_converged = (np.diff(rises) < _CONVERGENCE_FRACTION * rises[:-1]) & ~is_overheated[:-1]
    # Beyond a small device the rays measure its background, which is no reference for a joint.
    default_index = len(radii) - 1 if is_exception[-1] else first_index
    index = next((i for i in range(first_index, len(radii) - 1) if has_converged[i]), default_index)
    if references[index] < floor or is_overheated[index]:
        return floor, None
    ray_index = rays[:, : radii[index]].min(axis=1).argmax()
    step = rays[ray_index, : radii[index]].argmin()
    x_offset, y_offset = _get_ray_offsets(int(radii[-1]), ray_count)[:, ray_index, step].tolist()
    return float(references[index]), (x + x_offset, y + y_offset)


def _get_joint_floor(rays: np.ndarray, levels: SceneLevels) -> float:
    """Return the lowest valid reference of a joint, from (N, 2 * radius) rays."""
    minima = np.sort(rays[:, : rays.shape[1] // 2].min(axis=1))[::-1]
    surface_minimum = minima[int(_MIN_SURFACE_RAY_FRACTION * len(minima))]
    if surface_minimum < minima[0] - _SURFACE_TOLERANCE_KELVIN:
        return levels.surface_celsius
    # Cold objects in front of a warm surface lower every ray, but not the annulus.
    min_floor = levels.surface_celsius - MAX_SHADE_DEFICIT_KELVIN
    return float(np.clip(_get_annulus_quantile(rays, 0.75), min_floor, levels.surface_celsius))


def _get_annulus_quantile(rays: np.ndarray, fraction: float) -> float:
    """Return a quantile of the outer half of (N, length) rays.

    It covers nearby objects that no ray connects to the center, such as the members of a lattice.
    """
    return float(np.quantile(rays[:, rays.shape[1] // 2 :], fraction, method="lower"))


def _segment_spot(
    celsius: np.ndarray, x: int, y: int, reference: float, reference_point: tuple[int, int] | None
) -> HotSpot:
    peak = float(celsius[y, x])
    padded_mask = np.zeros(np.add(celsius.shape, 2), np.uint8)
    flags = 8 | cv2.FLOODFILL_FIXED_RANGE | cv2.FLOODFILL_MASK_ONLY | 1 << 8
    *_, (left, top, width, height) = cv2.floodFill(
        celsius, padded_mask, (x, y), (0,), ((peak - reference) / 2,), (np.inf,), flags
    )
    rows, columns = slice(top, top + height), slice(left, left + width)
    mask = padded_mask[1:, 1:][rows, columns].astype(bool)
    row, column = _get_central_pixel(mask & (celsius[rows, columns] == peak))
    box = left, top, left + width, top + height
    return HotSpot(left + column, top + row, peak, reference, reference_point, box, mask)


def _get_central_pixel(mask: np.ndarray) -> list[int]:
    """Return the row and column of the pixel of `mask` that is nearest to its centroid."""
    pixels = np.argwhere(mask)
    return list(pixels[np.square(pixels - pixels.mean(axis=0)).sum(axis=1).argmin()].tolist())
