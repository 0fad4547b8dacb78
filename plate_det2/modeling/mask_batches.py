"""Few batch sizes for the mask head on a GPU, since cuDNN builds a plan for each new shape."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from torch import Tensor, nn

MIN_BATCH_SIZE = 32


@contextmanager
def pad_mask_rois(model: GeneralizedRCNN) -> Iterator[None]:
    """Within the block, the mask head's layers see a power of two of RoIs.

    The extra ones repeat real ones, which leaves a batch norm's statistics about as they were.
    """
    head = getattr(model.roi_heads, "mask_head", None)
    if model.device.type != "cuda" or not isinstance(head, MaskRCNNConvUpsampleHead):
        yield
        return
    roi_count = 0

    def pad_rois(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        nonlocal roi_count
        roi_count = len(rois := inputs[0])
        padded_count = max(MIN_BATCH_SIZE, 1 << (roi_count - 1).bit_length())
        return (
            rois[torch.arange(padded_count, device=rois.device) % roi_count] if roi_count else rois
        )

    def trim_logits(layer: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        return logits[:roi_count]

    with head[0].register_forward_pre_hook(pad_rois), head[-1].register_forward_hook(trim_logits):
        yield
