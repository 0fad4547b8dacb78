"""Box clipping and box regression losses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from detectron2.layers import ciou_loss, diou_loss
from fvcore.nn import giou_loss
from torch import Tensor
from torch.nn import functional as F

from plate_det2.layers import g2iou_loss


def get_iou_loss(name: str, scale_weight: float) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return the per-pair loss of XYXY boxes for a BBOX_REG_LOSS_TYPE, or None for smooth L1."""
    losses = {
        "smooth_l1": None,
        "g2iou": partial(g2iou_loss, scale_weight=scale_weight),
        "giou": giou_loss,
        "diou": diou_loss,
        "ciou": ciou_loss,
    }
    if name not in losses:
        raise ValueError(f"Expected a box regression loss in {list(losses)}, got {name!r}")
    return losses[name]


def get_box_limits(image_sizes: Sequence[tuple[int, int]]) -> Tensor:
    """Return the greatest XYXY coordinates, (N, 4), in images of (height, width).

    Unlike `Boxes.clip`, clipping to these limits can be exported for any image size.
    """
    return torch.stack([torch.as_tensor(size) for size in image_sizes])[:, [1, 0, 1, 0]]


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Select (N, S) `indices` from (N, K, 4) `boxes`."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the IoU of (..., 4) XYXY boxes, with broadcasting. It is 0 for empty boxes."""
    x1, y1, x2, y2 = first.unbind(dim=-1)
    left, top, right, bottom = second.unbind(dim=-1)
    width = (x2.minimum(right) - x1.maximum(left)).clamp(min=0)
    intersection = width * (y2.minimum(bottom) - y1.maximum(top)).clamp(min=0)
    union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - intersection
    return intersection / union.clamp(min=1e-12)


def decode_boxes(head: Any, deltas: Tensor, source_boxes: Tensor) -> Tensor:
    """Apply (..., 4) `deltas` to XYXY `source_boxes`, with the transform of an RPN or box head."""
    boxes = head.box2box_transform.apply_deltas(deltas.reshape(-1, 4), source_boxes.reshape(-1, 4))
    return boxes.view(deltas.shape)


def compute_box_losses(head: Any, deltas: Tensor, source_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """Compute the regression loss of an RPN or a box predictor for each box.

    Args:
        head: Its `iou_loss` is used if it has one, and otherwise smooth L1.
        deltas: (..., 4) predictions.
        source_boxes: (..., 4) anchors or proposals, XYXY.
        gt_boxes: (..., 4) targets, XYXY.

    Returns:
        (...) losses.
    """
    if (iou_loss := getattr(head, "iou_loss", None)) is not None:
        boxes = decode_boxes(head, deltas, source_boxes)
        return iou_loss(boxes.view(-1, 4), gt_boxes.reshape(-1, 4)).view(deltas.shape[:-1])
    # Box2BoxTransform.get_deltas computes the same, but reads device memory for an assertion.
    size, gt_size = (boxes[..., 2:] - boxes[..., :2] for boxes in (source_boxes, gt_boxes))
    shift = (gt_boxes[..., :2] - source_boxes[..., :2] + (gt_size - size) / 2) / size
    columns = (*shift.unbind(dim=-1), *(gt_size / size).log().unbind(dim=-1))
    weights = head.box2box_transform.weights
    targets = torch.stack([w * column for w, column in zip(weights, columns, strict=True)], dim=-1)
    losses = F.smooth_l1_loss(deltas.float(), targets, reduction="none", beta=head.smooth_l1_beta)
    return losses.sum(dim=-1)


def has_static_box_loss(head: Any) -> bool:
    """Return whether `compute_box_losses` gives the loss of `head` without a host read.

    Detectron2's GIoU, DIoU and CIoU losses read device memory.
    """
    if (iou_loss := getattr(head, "iou_loss", None)) is not None:
        return getattr(iou_loss, "func", None) is g2iou_loss
    return head.box_reg_loss_type == "smooth_l1"
