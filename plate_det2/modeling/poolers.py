"""Additions to Detectron2's RoI pooler: a faster RoIAlign for the CPU, and box context."""

from functools import partial

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from torch import Tensor

from plate_det2.layers import gather_roi_align


class GatherROIAlign(ROIAlign):
    """`ROIAlign` that runs `gather_roi_align` on a CPU."""

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """Pool (N, C, H, W) features in (R, 5) RoIs: the image index, then XYXY."""
        if features.is_cuda:
            return super().forward(features, rois)
        return gather_roi_align(
            features, rois, self.output_size, self.spatial_scale, self.sampling_ratio
        ).to(features.dtype)


def use_gather_roi_align(pooler: ROIPooler) -> None:
    """Replace the pooler's operators by `GatherROIAlign` wherever it gives the same values."""
    for level, stock in enumerate(pooler.level_poolers):
        if type(stock) is ROIAlign and stock.aligned and stock.sampling_ratio > 0:
            pooler.level_poolers[level] = GatherROIAlign(
                stock.output_size, stock.spatial_scale, stock.sampling_ratio
            )


def expand_boxes(boxes: Tensor, fraction: float) -> Tensor:
    """Increase the width and height of (R, 4) XYXY boxes by `fraction`, about their centers."""
    low, high = boxes[:, :2], boxes[:, 2:]
    margin = (high - low) * (fraction / 2)
    return torch.cat([low - margin, high + margin], dim=1)


def add_box_context(pooler: ROIPooler, fraction: float) -> None:
    """Make `pooler` apply `expand_boxes` to its input."""
    pooler.register_forward_pre_hook(partial(_expand_input_boxes, fraction))


def _expand_input_boxes(
    fraction: float, pooler: ROIPooler, inputs: tuple[list[Tensor], list[Boxes]]
) -> tuple[list[Tensor], list[Boxes]]:
    features, box_lists = inputs
    return features, [Boxes(expand_boxes(boxes.tensor, fraction)) for boxes in box_lists]
