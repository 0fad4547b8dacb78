"""RoIAlign as one weighted gather, whose backward pass is fast on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional as F


def gather_roi_align(
    features: Tensor, rois: Tensor, output_size: tuple[int, int], scale: float, sampling_ratio: int
) -> Tensor:
    """Compute the values of `torchvision.ops.roi_align(..., aligned=True)`, in float32.

    Args:
        features: (N, C, H, W), best in channels-last memory.
        rois: (R, 5): the image's index, then XYXY in input pixels.
        output_size: The (height, width) of the result.
        scale: Feature pixels per input pixel.
        sampling_ratio: Samples per bin and axis, at least 1.

    Returns:
        (R, C, *output_size), in channels-last memory.
    """
    _, channels, height, width = features.shape
    x1, y1, x2, y2 = (rois[:, 1:].float() * scale - 0.5).unbind(1)
    rows, row_weights = _compute_taps(y1, y2, output_size[0], sampling_ratio, height)
    columns, column_weights = _compute_taps(x1, x2, output_size[1], sampling_ratio, width)
    rows = (rows + rois[:, 0].long()[:, None, None] * height) * width

    tap_count = (2 * sampling_ratio) ** 2
    pixels = rows[:, :, None, :, None] + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    table = features.permute(0, 2, 3, 1).reshape(-1, channels).float()
    pooled = F.embedding_bag(
        pixels.view(-1, tap_count),
        table,
        per_sample_weights=weights.view(-1, tap_count),
        mode="sum",
    )
    return pooled.view(len(rois), *output_size, channels).permute(0, 3, 1, 2)


def _compute_taps(
    start: Tensor, stop: Tensor, bin_count: int, sampling_ratio: int, size: int
) -> tuple[Tensor, Tensor]:
    """Return the (R, bins, taps) pixels that each bin reads along one axis, and their weights."""
    steps = (torch.arange(bin_count * sampling_ratio, device=start.device) + 0.5) / (
        bin_count * sampling_ratio
    )
    position = start[:, None] + (stop - start)[:, None] * steps
    sample_weight = ((position >= -1) & (position <= size)) / sampling_ratio
    position = position.clamp(0, size - 1)
    below = position.floor()
    fraction = position - below
    pixels = torch.stack([below, (below + 1).clamp(max=size - 1)], dim=-1).long()
    weights = torch.stack([(1 - fraction) * sample_weight, fraction * sample_weight], dim=-1)
    return pixels.view(-1, bin_count, 2 * sampling_ratio), weights.view(
        -1, bin_count, 2 * sampling_ratio
    )
