"""The multi-stage Gaussian NMS of Zhu et al. (2022), equation 1. It scripts with torch.jit."""

import torch
from torch import Tensor


def gaussian_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None = None,
    lower: float = 0.4,
    upper: float = 0.85,
    sigma: float = 0.65,
    min_score: float = 0.001,
) -> tuple[Tensor, Tensor]:
    """Select boxes by decreasing score; each decays or removes the boxes that overlap it.

    An IoU up to `lower` has no effect, one up to `upper` multiplies the score by
    exp(-IoU^2 / sigma), and a greater one removes the box.

    The result is that of the sequential algorithm. Scores only fall, so a box that outscores
    all of its undecided neighbors is final, and every such box is selected in the same iteration.

    Args:
        boxes: (N, 4), XYXY.
        scores: (N,), not negative: probabilities, never logits.
        groups: (N,) integers. Boxes of different groups do not affect each other.
        lower: The greatest IoU that has no effect.
        upper: The greatest IoU that decays a box without removing it.
        sigma: The width of the Gaussian decay.
        min_score: Boxes whose score falls below it are dropped.

    Returns:
        The indices of the selected boxes and their new scores, best first, ties to the lower index.
    """
    dtype = torch.float64 if scores.dtype == torch.float64 else torch.float32
    scores = scores.detach().to(dtype)
    if groups is None:
        groups = torch.zeros_like(scores, dtype=torch.int64)
    first, second, iou = _find_overlapping_pairs(boxes.detach().to(dtype), groups, lower)
    # An infinite penalty marks removal.
    penalty = (iou * iou / sigma).masked_fill(iou > upper, float("inf"))

    keep = scores >= min_score
    undecided = keep
    while first.size(0) > 0:
        pending = (undecided.gather(0, first) & undecided.gather(0, second)).nonzero()[:, 0]
        first, second = first.gather(0, pending), second.gather(0, pending)
        penalty = penalty.gather(0, pending)

        first_is_better = scores.gather(0, first) >= scores.gather(0, second)
        better = torch.where(first_is_better, first, second)
        worse = first + second - better
        outscored = torch.zeros_like(keep).scatter(0, worse, torch.ones_like(first_is_better))
        applied_penalty = penalty.masked_fill(outscored.gather(0, better), 0.0)
        total_penalty = torch.zeros_like(scores).scatter_add(0, worse, applied_penalty)

        scores = scores * torch.exp(-total_penalty)
        keep = keep & (total_penalty < float("inf")) & (scores >= min_score)
        undecided = outscored & keep

    indices = keep.nonzero()[:, 0]
    scores, order = torch.sort(scores[indices], stable=True, dim=0, descending=True)
    return indices[order], scores


def _find_overlapping_pairs(
    boxes: Tensor, groups: Tensor, lower: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the lower index, the higher index and the IoU of same-group pairs above `lower`."""
    groups, order = groups.sort()
    corners = boxes[order].t().contiguous()
    if torch.jit.is_scripting():  # an exported model sees one image, which fits in one block
        rows, columns, ious = _find_overlaps(corners, corners, lower)
    else:
        rows, columns, ious = _find_overlaps_by_block(corners, groups, lower)
    pair_indices = (
        (rows < columns) & (groups.gather(0, rows) == groups.gather(0, columns))
    ).nonzero()
    row_indices = order.gather(0, rows.gather(0, pair_indices[:, 0]))
    column_indices = order.gather(0, columns.gather(0, pair_indices[:, 0]))
    return (
        torch.minimum(row_indices, column_indices),
        torch.maximum(row_indices, column_indices),
        ious.gather(0, pair_indices[:, 0]),
    )


def _find_overlaps_by_block(
    corners: Tensor, groups: Tensor, lower: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Search one block of rows of the IoU matrix at a time, up to the end of its last group.

    This bounds the memory, and many small groups cost no more than their sum.
    """
    rows, columns, ious = [groups[:0].long()], [groups[:0].long()], [corners[0, :0]]
    block_size = 4096 if corners.is_cuda else 128
    for start in range(0, len(groups), block_size):
        end = int((groups <= groups[start : start + block_size].max()).sum())
        row, column, iou = _find_overlaps(
            corners[:, start : start + block_size], corners[:, start:end], lower
        )
        rows.append(row + start)
        columns.append(column + start)
        ious.append(iou)
    return torch.cat(rows), torch.cat(columns), torch.cat(ious)


def _find_overlaps(first: Tensor, second: Tensor, lower: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows, columns and values of IoUs above `lower`, of (4, N) and (4, M) boxes."""
    x1, y1, x2, y2 = first[0, :, None], first[1, :, None], first[2, :, None], first[3, :, None]
    width = torch.minimum(x2, second[2]) - torch.maximum(x1, second[0])
    height = torch.minimum(y2, second[3]) - torch.maximum(y1, second[1])
    intersection = width.clamp(min=0.0) * height.clamp(min=0.0)
    areas = (x2 - x1) * (y2 - y1) + (second[2] - second[0]) * (second[3] - second[1])
    iou = intersection / (areas - intersection)
    pairs = (iou > lower).nonzero()
    rows, columns = pairs[:, 0], pairs[:, 1]
    return rows, columns, iou.flatten().gather(0, rows * iou.size(1) + columns)
