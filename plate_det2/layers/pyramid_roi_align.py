"""RoIAlign over all levels of a feature pyramid in one Triton kernel launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def pyramid_roi_align(
    features: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    output_size: tuple[int, int],
    scales: Sequence[float],
    sampling_ratio: int,
) -> Tensor:
    """Compute `torchvision.ops.roi_align(..., aligned=True)` with a level for each RoI.

    Coordinates and sums are float32 whatever the dtype of `features`.

    Args:
        features: (N, C, H, W) for each level, preferably in channels-last memory.
        rois: (R, 5) float32: the image index, then XYXY in input pixels.
        levels: (R,) indices into `features`.
        output_size: The (height, width) of the result.
        scales: Feature pixels per input pixel, for each level.
        sampling_ratio: Samples per bin and axis. 0 takes about one per feature pixel.

    Returns:
        (R, C, *output_size) in the dtype of `features`, in channels-last memory.
    """
    image_indices, first_row = rois[:, 0].long(), 0
    boxes, maps = rois[:, 1:], levels.new_zeros(len(rois), 3)
    for level, (feature, scale) in enumerate(zip(features, scales, strict=True)):
        image_count, _, height, width = feature.shape
        first_rows = image_indices * (height * width) + first_row
        sizes = [torch.full_like(first_rows, side) for side in (height, width)]
        is_assigned = (levels == level)[:, None]
        maps = torch.where(is_assigned, torch.stack([first_rows, *sizes], dim=1), maps)
        boxes = torch.where(is_assigned, rois[:, 1:] * scale - 0.5, boxes)
        first_row += image_count * height * width
    table = torch.cat([feature.permute(0, 2, 3, 1).flatten(0, 2) for feature in features])
    pooled = _RoIAlign.apply(table, boxes.contiguous(), maps, output_size, sampling_ratio)
    return pooled.permute(0, 3, 1, 2)


class _RoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        table: Tensor,
        boxes: Tensor,
        maps: Tensor,
        output_size: tuple[int, int],
        sampling_ratio: int,
    ) -> Tensor:
        context.save_for_backward(boxes, maps)
        context.table_shape, context.sampling_ratio = table.shape, sampling_ratio
        pooled = table.new_empty(len(boxes), *output_size, table.shape[1])
        _launch_kernel(table, boxes, maps, pooled, sampling_ratio, is_backward=False)
        return pooled

    @staticmethod
    def backward(context: Any, pooled_gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        boxes, maps = context.saved_tensors
        gradient = pooled_gradient.new_zeros(context.table_shape, dtype=torch.float32)
        pooled_gradient = pooled_gradient.contiguous()
        _launch_kernel(gradient, boxes, maps, pooled_gradient, context.sampling_ratio, True)
        return gradient.to(pooled_gradient.dtype), None, None, None, None


def _launch_kernel(
    table: Tensor,
    boxes: Tensor,
    maps: Tensor,
    pooled: Tensor,
    sampling_ratio: int,
    is_backward: bool,
) -> None:
    from plate_det2.layers.kernels import roi_align_kernel

    roi_count, height, width, channel_count = pooled.shape
    roi_align_kernel[(roi_count * height * width,)](
        *(table, boxes, maps, pooled, channel_count, sampling_ratio, height, width),
        block_size=max(32, 1 << (channel_count - 1).bit_length()),
        is_backward=is_backward,
        num_warps=1,
    )
