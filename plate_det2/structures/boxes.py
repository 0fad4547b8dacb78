"""Area, IoU and non-maximum suppression of XYXY boxes, in NumPy."""

import numpy as np


def box_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Compute the (N, M) IoU of (N, 4) and (M, 4) boxes. A box without area has an IoU of 0."""
    boxes1, boxes2 = np.reshape(boxes1, (-1, 1, 4)), np.reshape(boxes2, (1, -1, 4))
    top_left = np.maximum(boxes1[..., :2], boxes2[..., :2])
    bottom_right = np.minimum(boxes1[..., 2:], boxes2[..., 2:])
    intersection = box_area(np.concatenate([top_left, bottom_right], axis=-1))
    return intersection / np.maximum(box_area(boxes1) + box_area(boxes2) - intersection, 1e-9)


def box_area(boxes: np.ndarray) -> np.ndarray:
    """Compute the (...) areas of (..., 4) boxes. An inverted box has an area of 0."""
    size = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return size[..., 0] * size[..., 1]


def nms(boxes: np.ndarray, iou_threshold: float) -> np.ndarray:
    """Apply class-agnostic non-maximum suppression.

    Args:
        boxes: (N, 4) XYXY boxes, sorted by decreasing score.
        iou_threshold: A box is discarded if its IoU with a retained box exceeds this value.

    Returns:
        (K,) indices of the retained boxes, in increasing order.
    """
    suppresses = np.triu(box_iou(boxes, boxes) > iou_threshold, k=1)
    keep = np.ones(len(boxes), dtype=bool)
    for index in np.flatnonzero(suppresses.any(axis=1)):
        if keep[index]:
            keep &= ~suppresses[index]
    return np.flatnonzero(keep)
