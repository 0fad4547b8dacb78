"""NMS with an output of fixed shape, which a CUDA graph can contain."""

import torch
from torch import Tensor
from torchvision.ops import nms

from plate_det2.layers.nms import gaussian_nms
from plate_det2.layers.triton_support import supports_triton


def padded_nms(
    boxes: Tensor, scores: Tensor, lower: float, upper: float, sigma: float, max_count: int
) -> Tensor:
    """Apply `gaussian_nms` to each row. With `lower == upper`, it is the hard NMS.

    With Triton on a GPU, this is one kernel launch and reads nothing on the host.

    Args:
        boxes: (G, K, 4) float32 XYXY boxes in G independent groups.
        scores: (G, K) float32 probabilities. A negative score marks padding.
        lower: An IoU up to this value has no effect.
        upper: An IoU above this value removes a box.
        sigma: The width of the Gaussian decay between `lower` and `upper`.
        max_count: Only the best `max_count` results of each group are defined. The others are
            either correct or -1.

    Returns:
        (G, K) scores after decay, with -1 for padding and for removed boxes.
    """
    if supports_triton(boxes.device):
        return run_triton_nms(boxes, scores, lower, upper, sigma, max_count)
    return run_host_nms(boxes, scores, lower, upper, sigma)


def run_triton_nms(
    boxes: Tensor, scores: Tensor, lower: float, upper: float, sigma: float, max_count: int
) -> Tensor:
    """Compute `padded_nms` in one kernel launch."""
    from plate_det2.layers.kernels import nms_kernel

    group_count, box_count = scores.shape
    output = scores.new_empty(scores.shape)
    block_size = max(32, 1 << (box_count - 1).bit_length())
    nms_kernel[(group_count,)](
        *(boxes.contiguous(), scores.contiguous(), output, box_count, max_count),
        *(float(lower), float(upper), float(sigma)),
        block_size=block_size,
        num_warps=min(max(block_size // 256, 1), 16),
    )
    return output


def run_host_nms(boxes: Tensor, scores: Tensor, lower: float, upper: float, sigma: float) -> Tensor:
    """Compute `padded_nms` with operators that read device memory on the host."""
    output = torch.full_like(scores, -1.0)
    groups, columns = (scores >= 0).nonzero(as_tuple=True)
    boxes, scores = boxes[groups, columns], scores[groups, columns]
    if lower == upper:
        # One call per group, since offsetting the groups' coordinates would round the IoUs.
        rows = torch.arange(len(groups), device=groups.device)
        group_rows = rows.split(groups.bincount(minlength=1).tolist())
        keep = torch.cat([rows[nms(boxes[rows], scores[rows], upper)] for rows in group_rows])
        new_scores = scores[keep]
    else:
        keep, new_scores = gaussian_nms(boxes, scores, groups, lower, upper, sigma, min_score=0.0)
    output[groups[keep], columns[keep]] = new_scores
    return output
