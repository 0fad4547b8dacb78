"""Inpainting of missing and stuck pixels."""

import cv2
import numpy as np

_NEIGHBOR_KERNEL = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)
# The optics blur a real peak, which makes its neighbors differ from each other. A stuck pixel
# differs from all of its neighbors by more than this multiple of their range.
_MIN_OUTLIER_RATIO = 8


def inpaint_dead_pixels(array: np.ndarray) -> np.ndarray:
    """Fill NaN and isolated stuck pixels from their neighbors.

    Two adjacent hot pixels are not isolated, so a small hot joint is preserved.

    Args:
        array: (H, W) values of any numeric dtype.

    Returns:
        An (H, W) float32 copy.
    """
    values = array.astype(np.float32)
    if not (is_valid := np.isfinite(values)).all():
        values = _fill_missing_pixels(values, is_valid)
    if values.size <= _NEIGHBOR_KERNEL.size:
        return values
    neighbor_max = cv2.dilate(values, _NEIGHBOR_KERNEL)
    neighbor_min = cv2.erode(values, _NEIGHBOR_KERNEL)
    # The two buffers are reused, because allocating a frame costs more than the arithmetic.
    tolerance, excess = neighbor_max - neighbor_min, values - neighbor_max
    tolerance *= _MIN_OUTLIER_RATIO
    is_dead = excess > tolerance
    is_dead |= np.subtract(neighbor_min, values, out=excess) > tolerance
    indices = np.flatnonzero(is_dead)
    values.flat[indices] = (neighbor_max.flat[indices] + neighbor_min.flat[indices]) / 2
    return values


def _fill_missing_pixels(values: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Use the mean of the valid neighbors, or the image's median where there are none."""
    median = np.median(values[is_valid]) if is_valid.any() else 0
    weighted_sum = cv2.blur(np.where(is_valid, values, np.float32(0)), (3, 3))
    weight = cv2.blur(is_valid.astype(np.float32), (3, 3))
    mean = np.divide(weighted_sum, weight, out=np.full_like(values, median), where=weight > 0.05)
    return np.where(is_valid, values, mean)
