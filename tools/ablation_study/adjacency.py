"""Recall on adjacent objects, which an NMS can suppress as duplicates."""

from collections.abc import Sequence

import numpy as np

from plate_det2.evaluation.matching import MatchResult


def find_adjacent_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return which of (N, 4) XYXY boxes are closer to another than half the smaller width."""
    low, high = boxes[:, :2], boxes[:, 2:]
    gaps = (np.maximum(low[:, None], low) - np.minimum(high[:, None], high)).max(axis=2)
    np.fill_diagonal(gaps, np.inf)
    widths = (high - low).min(axis=1)
    return (gaps < np.minimum(widths[:, None], widths) / 2).any(axis=1)


def compute_adjacent_recall(matches: Sequence[MatchResult]) -> float | None:
    """Return the class-agnostic recall on adjacent objects in percent, or None without any."""
    is_detected: list[bool] = []
    for match in matches:
        boxes = np.array([gt.box for gt in match.annotations], dtype=float).reshape(-1, 4)
        is_detected += np.isin(
            np.flatnonzero(find_adjacent_boxes(boxes)), match.matched_gt_indices
        ).tolist()
    return 100 * float(np.mean(is_detected)) if is_detected else None
