"""Registration of the rendered image in a FLIR JPEG to its thermal frame.

The rendered image has an unknown palette, with text and a scale drawn over it. Where the two are
aligned, color predicts temperature, so the alignment maximizes their mutual information.
"""

from pathlib import Path

import cv2
import numpy as np

from plate_det2.errors import InputError
from plate_det2.images.dead_pixels import inpaint_dead_pixels
from plate_det2.images.readers.flir import read_rendered_image
from plate_det2.images.readers.registry import read_image, wrap_read_errors

_SAMPLE_SIDE = 96
_TEMPERATURE_BIN_COUNT = 12
_ZOOM_FACTORS = 2 ** (np.arange(97) / 32)  # From 1 to 8.
_MIN_MUTUAL_INFORMATION = 0.35
_TEST_SHIFT_PIXELS = 2
_ASPECT_RATIO_TOLERANCE = 0.02


def find_preview_box(path: Path) -> tuple[float, float, float, float]:
    """Find the region of the thermal frame that the rendered image shows.

    Returns:
        An XYXY box in thermal pixels: the whole frame, or its center if digital zoom was used.

    Raises:
        InputError: The two cannot be aligned, as in a fused or picture-in-picture view.
    """
    celsius = inpaint_dead_pixels(read_image(path).pixels)
    with wrap_read_errors(path):
        preview = read_rendered_image(path)
    height, width = celsius.shape
    if abs(preview.shape[1] * height / (preview.shape[0] * width) - 1) < _ASPECT_RATIO_TOLERANCE:
        zoom = _estimate_zoom(celsius, preview)
        if zoom is not None:
            margin = (1 - 1 / zoom) / 2
            return margin * width, margin * height, (1 - margin) * width, (1 - margin) * height
    raise InputError(
        f"{path}: its rendered image does not line up with its thermal matrix, so labels drawn on "
        "it cannot be mapped. Label a preview from `plate-det2 predict --format labelme`"
    )


def _estimate_zoom(celsius: np.ndarray, preview: np.ndarray) -> float | None:
    size = (_SAMPLE_SIDE, _SAMPLE_SIDE)
    sample = cv2.resize(preview, size, interpolation=cv2.INTER_AREA).astype(int)
    color_bins = np.unique((sample >> 4).reshape(-1, 3) @ [256, 16, 1], return_inverse=True)[1]
    scores = [_compute_mutual_information(celsius, color_bins, zoom) for zoom in _ZOOM_FACTORS]
    zoom, best_score = float(_ZOOM_FACTORS[np.argmax(scores)]), max(scores)
    shifts = _TEST_SHIFT_PIXELS * np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])
    is_local_maximum = all(
        _compute_mutual_information(celsius, color_bins, zoom, shift) < best_score
        for shift in shifts
    )
    return zoom if is_local_maximum and best_score >= _MIN_MUTUAL_INFORMATION else None


def _compute_mutual_information(
    celsius: np.ndarray, color_bins: np.ndarray, zoom: float, shift: np.ndarray | float = 0.0
) -> float:
    """Return the mutual information as a fraction of the entropy of the temperature bins."""
    size = np.array(celsius.shape[::-1])
    step = size / (zoom * _SAMPLE_SIDE)
    start = size * (1 - 1 / zoom) / 2 + shift + (step - 1) / 2
    sample = cv2.warpAffine(
        celsius,
        np.column_stack([np.diag(step), start]),
        (_SAMPLE_SIDE, _SAMPLE_SIDE),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    ).ravel()
    edge_indices = np.arange(1, _TEMPERATURE_BIN_COUNT) * sample.size // _TEMPERATURE_BIN_COUNT
    temperature_bins = np.searchsorted(np.sort(sample)[edge_indices], sample)
    joint_entropy = _compute_entropy(color_bins * _TEMPERATURE_BIN_COUNT + temperature_bins)
    information = _compute_entropy(temperature_bins) + _compute_entropy(color_bins) - joint_entropy
    return information / np.log(_TEMPERATURE_BIN_COUNT)


def _compute_entropy(bins: np.ndarray) -> float:
    """Return the entropy with the Miller-Madow correction, which a photo's many colors need."""
    counts = np.bincount(bins)
    probabilities = counts[counts > 0] / bins.size
    bias = (len(probabilities) - 1) / (2 * bins.size)
    return float(-(probabilities * np.log(probabilities)).sum()) + bias
