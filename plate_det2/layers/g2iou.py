"""The G2-IoU loss of Zhu et al. (2022), equations 6 to 11."""

import torch
from torch import Tensor

# In pixels. The scale term is unbounded as a side goes to zero.
MIN_BOX_SIDE = 1e-3


def g2iou_loss(
    boxes: Tensor, targets: Tensor, reduction: str = "none", scale_weight: float = 1.0
) -> Tensor:
    """Compute 1 - IoU, plus a center-distance penalty and a penalty on aspect ratio and area.

    Half-precision input is computed in float32. The loss and its gradient are finite for boxes
    of zero or negative size.

    Args:
        boxes: (..., 4) predicted boxes, XYXY in pixels.
        targets: (..., 4) target boxes, paired with `boxes` row by row.
        reduction: "none", "mean" or "sum". The mean of no boxes is 0, and stays on the graph.
        scale_weight: The paper's lambda.

    Returns:
        (...) losses, or a scalar if they are reduced.
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    low, high = boxes.to(dtype).split(2, dim=-1)
    target_low, target_high = targets.to(dtype).split(2, dim=-1)
    size = (high - low).clamp(min=MIN_BOX_SIDE)
    target_size = (target_high - target_low).clamp(min=MIN_BOX_SIDE)

    area, target_area = _compute_area(size), _compute_area(target_size)
    intersection = _compute_area((high.minimum(target_high) - low.maximum(target_low)).clamp(min=0))
    iou_loss = 1 - intersection / (area + target_area - intersection)

    enclosing_size = (high.maximum(target_high) - low.minimum(target_low)).clamp(min=MIN_BOX_SIDE)
    offset = (low + high - target_low - target_high) / 2
    distance = offset.square().sum(-1) / enclosing_size.square().sum(-1)

    delta = _compute_min_max_ratio(
        size[..., 0] * target_size[..., 1], size[..., 1] * target_size[..., 0]
    )
    tau = _compute_min_max_ratio(area, target_area)
    scale = iou_loss * delta.log() * torch.where(delta >= 0.5, tau.log(), -1.0)

    loss = iou_loss + distance + scale_weight * scale
    if reduction == "none":
        return loss
    return loss.sum() / (max(loss.numel(), 1) if reduction == "mean" else 1)


def _compute_area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _compute_min_max_ratio(first: Tensor, second: Tensor) -> Tensor:
    return first.minimum(second) / first.maximum(second)
