"""A region proposal network that learns from every anchor, for short schedules."""

import math
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from plate_det2.data.collate import pad_targets
from plate_det2.modeling.box_regression import (
    compute_box_losses,
    compute_iou,
    decode_boxes,
    gather_boxes,
)
from plate_det2.modeling.rpn import PlateRPN

OBJECT_PRIOR = 0.01
# An anchor inside a long box has the same IoU all along it, so its offset from the box's center,
# as a fraction of the diagonal, counts against it with this weight.
CENTER_OFFSET_WEIGHT = 0.2


@PROPOSAL_GENERATOR_REGISTRY.register()
class DenseRPN(PlateRPN):
    """An RPN whose objectness estimates the IoU of its proposal.

    The stock RPN samples a few hundred anchors, so it seldom sees a hard negative, and its IoU
    thresholds leave a thin box with one positive. Here each box takes its best anchors, and all
    others are negatives under the quality focal loss (Li et al. 2020). The matcher and the
    sampling arguments are unused.

    Args:
        anchors_per_box: how many anchors learn each labelled box.
    """

    @configurable
    def __init__(self, *, anchors_per_box: int = 9, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.anchors_per_box = anchors_per_box
        nn.init.constant_(self.rpn_head.objectness_logits.bias, math.log(OBJECT_PRIOR))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        """Return the constructor arguments that `cfg` specifies."""
        arguments = super().from_config(cfg, input_shape)
        return {**arguments, "anchors_per_box": cfg.MODEL.RPN.ANCHORS_PER_BOX}

    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[Tensor, Tensor]:
        """Return the padded (N, G) validity mask and (N, G, 4) boxes, for `losses` to assign."""
        gt_boxes, gt_classes = pad_targets(gt_instances)
        return gt_classes >= 0, gt_boxes

    def losses(  # type: ignore[override]
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        gt_is_valid: Tensor,
        deltas: list[Tensor],
        gt_boxes: Tensor,
    ) -> dict[str, Tensor]:
        """Concatenate the levels, and call `compute_losses`."""
        all_logits, all_deltas = (torch.cat(levels, dim=1).float() for levels in (logits, deltas))
        all_anchors = Boxes.cat(anchors).tensor
        return self.compute_losses(all_anchors, all_logits, all_deltas, gt_boxes, gt_is_valid)

    def compute_losses(
        self, anchors: Tensor, logits: Tensor, deltas: Tensor, gt_boxes: Tensor, gt_is_valid: Tensor
    ) -> dict[str, Tensor]:
        """Compute the quality focal loss and the box loss, with fixed shapes.

        Args:
            anchors: (A, 4) XYXY.
            logits: (N, A) objectness.
            deltas: (N, A, 4) box predictions.
            gt_boxes: (N, G, 4) XYXY.
            gt_is_valid: (N, G), false for padding.
        """
        indices, weights, targets = self._assign_anchors(anchors, gt_boxes, gt_is_valid)
        anchors, deltas = anchors[indices], gather_boxes(deltas, indices)
        box_losses = compute_box_losses(self, deltas, anchors, targets)
        iou = compute_iou(decode_boxes(self, deltas.detach(), anchors), targets)
        quality = torch.zeros_like(logits).scatter_add_(1, indices, iou * weights)
        bce_loss = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
        focal_loss = bce_loss * (logits.sigmoid() - quality).square()

        # The floor keeps a batch of negative images from weighing more than any other.
        normalizer = weights.sum().clamp(min=self.anchors_per_box * len(logits))
        sums = {"loss_rpn_cls": focal_loss.sum(), "loss_rpn_loc": (box_losses * weights).sum()}
        return {name: self.loss_weight.get(name, 1.0) * sums[name] / normalizer for name in sums}

    @torch.no_grad()
    def _assign_anchors(
        self, anchors: Tensor, gt_boxes: Tensor, gt_is_valid: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (N, K) indices and weights of the positive anchors, and their target boxes.

        An anchor that several boxes select has a total weight of 1, and learns the best of them.
        """
        boxes = gt_boxes[:, :, None]
        box_centers = (boxes[..., :2] + boxes[..., 2:]) / 2
        centers = (anchors[:, :2] + anchors[:, 2:]) / 2
        offsets = (box_centers[..., 0] - centers[:, 0]).hypot(box_centers[..., 1] - centers[:, 1])
        diagonals = (boxes[..., 2:] - boxes[..., :2]).norm(dim=-1)
        affinity = compute_iou(boxes, anchors) - offsets * (CENTER_OFFSET_WEIGHT / diagonals)
        affinity.masked_fill_(~gt_is_valid[..., None], -torch.inf)
        indices = affinity.topk(min(self.anchors_per_box, len(anchors)), dim=2).indices
        weights = gt_is_valid[..., None].expand_as(indices).flatten(1).float()
        indices = indices.flatten(1)
        repeats = torch.zeros_like(affinity[:, 0]).scatter_add_(1, indices, weights)
        gt_indices = affinity.max(dim=1).indices.gather(1, indices)
        weights /= repeats.gather(1, indices).clamp(min=1)
        return indices, weights, gather_boxes(gt_boxes, gt_indices)
