"""Detectron2's matching and sampling, for a padded batch."""

from typing import NamedTuple

import torch
from detectron2.modeling.matcher import Matcher
from torch import Tensor

from plate_det2.modeling.box_regression import compute_iou

# The IoU matrix is computed in slices of at most this many elements.
MAX_IOU_ELEMENTS = 2**26


class Samples(NamedTuple):
    """(N, S) sampled columns. In each row the positives come first, and the padding last."""

    indices: Tensor
    is_positive: Tensor
    is_valid: Tensor


def match_boxes(
    matcher: Matcher, gt_boxes: Tensor, gt_is_valid: Tensor, boxes: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute what `matcher` returns for each image.

    Args:
        matcher: Supplies the thresholds, the labels and the rule for low-quality matches.
        gt_boxes: (N, G, 4) XYXY.
        gt_is_valid: (N, G), false for padding.
        boxes: (N, K, 4) proposals, or (1, K, 4) anchors.

    Returns:
        The (N, K) index of each box's best object, and its (N, K) label: 1, 0 or -1 (ignored).
    """
    slice_size = max(1, MAX_IOU_ELEMENTS // (len(gt_boxes) * boxes.shape[1]))
    for start in range(0, gt_boxes.shape[1], slice_size):
        is_valid = gt_is_valid[:, start : start + slice_size, None]
        iou = compute_iou(gt_boxes[:, start : start + slice_size, None], boxes[:, None])
        iou = iou.where(is_valid, -1.0)
        slice_iou, slice_indices = iou.max(dim=1)
        if start == 0:
            best_iou, gt_indices = slice_iou, slice_indices
            is_best_for_object = torch.zeros_like(best_iou, dtype=torch.bool)
        else:
            gt_indices = gt_indices.where(best_iou >= slice_iou, slice_indices + start)
            best_iou = best_iou.maximum(slice_iou)
        if matcher.allow_low_quality_matches:
            object_iou = iou.amax(dim=2, keepdim=True).where(is_valid, 2.0)
            is_best_for_object |= (iou == object_iou).any(dim=1)

    labels = torch.full_like(gt_indices, matcher.labels[0], dtype=torch.int8)
    for label, threshold in zip(matcher.labels[1:], matcher.thresholds[1:-1], strict=True):
        labels.masked_fill_(best_iou >= threshold, label)
    return gt_indices, labels.masked_fill_(is_best_for_object, 1)


def sample_labels(labels: Tensor, sample_count: int, positive_fraction: float) -> Samples:
    """Sample as Detectron2's `subsample_labels` does, from (N, K) labels of 1, 0 or -1."""
    sample_count_or_all = min(sample_count, labels.shape[1])
    positive_count = min(int(sample_count * positive_fraction), sample_count_or_all)
    keys = draw_keys(labels)
    positive_keys, positive_indices = keys.where(labels == 1, -1.0).topk(positive_count, dim=1)
    negative_keys, negative_indices = keys.where(labels == 0, -1.0).topk(sample_count_or_all, dim=1)
    is_valid = torch.cat([positive_keys, negative_keys], dim=1) >= 0
    order = is_valid.byte().argsort(dim=1, descending=True, stable=True)[:, :sample_count_or_all]
    indices = torch.cat([positive_indices, negative_indices], dim=1).gather(1, order)
    is_valid = is_valid.gather(1, order)
    return Samples(indices, is_valid & (order < positive_count), is_valid)


def draw_keys(labels: Tensor) -> Tensor:
    """Draw a sort key in [0, 1) for each label. The greatest keys are sampled."""
    return torch.rand(labels.shape, device=labels.device)
