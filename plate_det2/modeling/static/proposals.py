"""The RPN's losses and proposals, for a padded batch."""

import torch
from detectron2.modeling.proposal_generator import RPN
from torch import Tensor, nn
from torch.nn import functional as F

from plate_det2.data.collate import PaddedBatch
from plate_det2.layers.padded_nms import padded_nms
from plate_det2.modeling.box_regression import compute_box_losses, decode_boxes, gather_boxes
from plate_det2.modeling.dense_rpn import DenseRPN
from plate_det2.modeling.static.sampling import match_boxes, sample_labels


def compute_rpn_losses(
    rpn: RPN, anchors: Tensor, logits: Tensor, deltas: Tensor, batch: PaddedBatch
) -> dict[str, Tensor]:
    """Compute the losses of (A, 4) anchors from their (N, A) logits and (N, A, 4) deltas."""
    gt_is_valid = batch.gt_classes >= 0
    if isinstance(rpn, DenseRPN):
        return rpn.compute_losses(anchors, logits, deltas, batch.gt_boxes, gt_is_valid)

    gt_indices, labels = match_boxes(rpn.anchor_matcher, batch.gt_boxes, gt_is_valid, anchors[None])
    if (margin := rpn.anchor_boundary_thresh) >= 0:
        is_inside = (anchors[:, :2] >= -margin) & (
            anchors[:, 2:] < batch.box_limits[:, None, :2] + margin
        )
        labels.masked_fill_(~is_inside.all(dim=2), -1)
    indices, is_positive, is_valid = sample_labels(
        labels, rpn.batch_size_per_image, rpn.positive_fraction
    )
    gt_boxes = gather_boxes(batch.gt_boxes, gt_indices.gather(1, indices))
    box_losses = compute_box_losses(rpn, gather_boxes(deltas, indices), anchors[indices], gt_boxes)
    sums = {
        "loss_rpn_cls": F.binary_cross_entropy_with_logits(
            logits.gather(1, indices), is_positive.float(), is_valid.float(), reduction="sum"
        ),
        "loss_rpn_loc": (box_losses * is_positive).sum(),
    }
    sample_count = rpn.batch_size_per_image * len(logits)
    return {name: sums[name] * (rpn.loss_weight.get(name, 1.0) / sample_count) for name in sums}


@torch.no_grad()
def select_proposals(
    rpn: RPN, anchors: list[Tensor], logits: list[Tensor], deltas: list[Tensor], box_limits: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Select the proposals from each level's anchors, logits and deltas.

    Returns:
        (N, K, 4) XYXY boxes by decreasing score, their (N, K) logits, and an (N, K) mask that is
        false for padding.
    """
    level_size = min(rpn.pre_nms_topk[rpn.training], max(map(len, anchors)))
    top_logits, top_deltas, top_anchors = [], [], []
    for level_anchors, level_logits, level_deltas in zip(anchors, logits, deltas, strict=True):
        if (padding := level_size - len(level_anchors)) > 0:
            # Anchors of no area give empty boxes, which are dropped below.
            level_anchors = F.pad(level_anchors, (0, 0, 0, padding))
            level_deltas = F.pad(level_deltas, (0, 0, 0, padding))
            level_logits = F.pad(level_logits, (0, padding), value=-torch.inf)
        level_logits, indices = level_logits.topk(level_size, dim=1)
        top_logits.append(level_logits)
        top_deltas.append(gather_boxes(level_deltas, indices))
        top_anchors.append(level_anchors[indices])
    boxes = decode_boxes(rpn, torch.cat(top_deltas, dim=1), torch.cat(top_anchors, dim=1))
    boxes = boxes.clamp(min=0).minimum(box_limits[:, None])
    is_nonempty = (boxes[..., 2:] - boxes[..., :2] > rpn.min_box_size).all(dim=2)
    all_logits = torch.cat(top_logits, dim=1)
    scores = all_logits.sigmoid().nan_to_num(-1.0).where(is_nonempty, -1.0)

    thresholds = get_nms_thresholds(rpn, rpn.nms_thresh)
    proposal_count = min(rpn.post_nms_topk[rpn.training], scores.shape[1])
    scores = padded_nms(
        boxes.view(-1, level_size, 4), scores.view(-1, level_size), *thresholds, proposal_count
    )
    scores, indices = scores.view(len(boxes), -1).topk(proposal_count, dim=1)
    return gather_boxes(boxes, indices), all_logits.gather(1, indices), scores >= 0


def get_nms_thresholds(head: nn.Module, hard_threshold: float) -> tuple[float, float, float]:
    """Return `padded_nms`'s lower, upper and sigma for an RPN or a box predictor."""
    if gaussian := getattr(head, "gaussian_nms", None):
        return gaussian.lower, gaussian.upper, gaussian.sigma
    return hard_threshold, hard_threshold, 1.0
