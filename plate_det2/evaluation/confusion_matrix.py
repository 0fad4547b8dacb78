"""The confusion matrix of matched detections."""

from collections.abc import Sequence

import numpy as np

from plate_det2.evaluation.matching import MatchResult


def compute_confusion_matrix(matches: Sequence[MatchResult], class_names: list[str]) -> np.ndarray:
    """Count the pairs of annotated and predicted classes.

    Returns:
        (C + 1, C + 1) counts. Rows are annotated classes and columns are predicted classes. The
        last row counts unmatched detections, and the last column unmatched annotations.
    """
    counts = np.zeros((len(class_names) + 1,) * 2, dtype=int)
    for match in matches:
        gt_classes = [class_names.index(annotation.label) for annotation in match.annotations]
        for label, gt_index in zip(match.detections.labels, match.matched_gt_indices, strict=True):
            counts[-1 if gt_index < 0 else gt_classes[gt_index], class_names.index(label)] += 1
        for gt_index in set(range(len(gt_classes))) - set(match.matched_gt_indices):
            counts[gt_classes[gt_index], -1] += 1
    return counts
