"""Conversion of box-relative masks to full-image masks."""

import cv2
import numpy as np


def paste_masks(masks: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize each mask to its box, and threshold it at 0.5.

    Args:
        masks: (N, M, M) probabilities.
        boxes: (N, 4) XYXY boxes that lie inside the image.
        size: The width and height of the image.

    Returns:
        (N, height, width) bool. Each mask is in column-major order, which COCO's RLE requires.
    """
    transposed_masks = np.zeros((len(masks), *size), dtype=bool)
    top_left, bottom_right = np.floor(boxes[:, :2]).astype(int), np.ceil(boxes[:, 2:]).astype(int)
    scales = np.divide(masks.shape[:0:-1], boxes[:, 2:] - boxes[:, :2])
    transforms = np.zeros((len(masks), 2, 3))
    # Each patch is computed transposed, so that it is written to contiguous memory.
    transforms[:, [0, 1], [1, 0]] = scales
    transforms[:, :, 2] = (top_left + 0.5 - boxes[:, :2]) * scales - 0.5
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for index, (x0, y0, x1, y1) in enumerate(np.hstack([top_left, bottom_right]).tolist()):
        patch = cv2.warpAffine(masks[index], transforms[index], (y1 - y0, x1 - x0), flags=flags)
        np.greater_equal(patch, 0.5, out=transposed_masks[index, x0:x1, y0:y1])
    return transposed_masks.transpose(0, 2, 1)
