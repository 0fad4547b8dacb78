"""Detection of pixels that are clipped at the top of a sensor's range."""

import numpy as np

_MIN_PLATEAU_PIXELS = 4  # If they form a 2x2 block.
_MIN_SCATTERED_PLATEAU_PIXELS = 9
_COMPARED_LEVEL_COUNT = 5
_MIN_COUNT_RATIO = 4


def find_plateau(values: np.ndarray) -> np.ndarray:
    """Find the pixels of a plateau at the maximum of an image.

    Without clipping, the maximum is the rarest value, even in quantized data. Clipping collects
    all higher values there, which makes it several times as frequent as the next lower values.

    Args:
        values: (H, W) numbers. NaN is ignored.

    Returns:
        (H, W) bool mask, which is all False if there is no plateau or the image is constant.
    """
    maximum = np.fmax.reduce(values, axis=None)
    is_maximum = values == maximum
    pixel_count = np.count_nonzero(is_maximum)
    if pixel_count >= _MIN_SCATTERED_PLATEAU_PIXELS or (
        pixel_count >= _MIN_PLATEAU_PIXELS and _contains_2x2_block(is_maximum)
    ):
        level_counts = np.unique(values[values < maximum], return_counts=True)[1]
        lower_counts = level_counts[-_COMPARED_LEVEL_COUNT:]
        if lower_counts.size and pixel_count >= _MIN_COUNT_RATIO * np.median(lower_counts):
            return is_maximum
    return np.zeros(values.shape, bool)


def _contains_2x2_block(mask: np.ndarray) -> bool:
    return bool((mask[1:, 1:] & mask[1:, :-1] & mask[:-1, 1:] & mask[:-1, :-1]).any())
