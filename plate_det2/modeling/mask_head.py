"""A mask head for long thin objects."""

from typing import Any

import torch
from detectron2.modeling import ROI_MASK_HEAD_REGISTRY
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F


@ROI_MASK_HEAD_REGISTRY.register()
class DiceMaskHead(MaskRCNNConvUpsampleHead):
    """Detectron2's mask head, trained with a Dice loss beside the cross-entropy.

    A slanted rod fills little of its box, so cross-entropy alone favors an empty mask.
    """

    def forward(self, x: Tensor, instances: list[Instances]) -> Any:
        """Return the loss in training, and add `pred_masks` to `instances` in inference."""
        if not self.training or not len(x):
            return super().forward(x, instances)
        logits = self.layers(x).float()
        instances = [image_instances for image_instances in instances if len(image_instances)]
        classes = torch.cat([image_instances.gt_classes for image_instances in instances])
        targets = torch.cat(
            [
                image_instances.gt_masks.crop_and_resize(
                    image_instances.proposal_boxes.tensor, logits.shape[-1]
                )
                for image_instances in instances
            ]
        )
        return {"loss_mask": compute_mask_loss(self, logits, targets, classes)}


def compute_mask_loss(
    head: MaskRCNNConvUpsampleHead, logits: Tensor, targets: Tensor, gt_classes: Tensor
) -> Tensor:
    """Compute the loss of a stock or Dice mask head, with fixed shapes.

    Args:
        head: Its type selects the loss.
        logits: (R, 1, M, M) or (R, classes, M, M), float32.
        targets: (R, M, M) bool.
        gt_classes: (R,), with -1 for rows to ignore.
    """
    if logits.shape[1] > 1:
        logits = logits.gather(
            1, gt_classes.clamp(min=0).view(-1, 1, 1, 1).expand_as(logits[:, :1])
        )
    logits, targets = logits.flatten(1), targets.flatten(1).to(logits)
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=1)
    if isinstance(head, DiceMaskHead):
        masks = logits.sigmoid()
        losses = losses + 1 - (2 * (masks * targets).sum(1) + 1) / ((masks + targets).sum(1) + 1)
    is_used = gt_classes >= 0
    return head.loss_weight * (losses * is_used).sum() / is_used.sum().clamp(min=1)
