"""Training samples as one padded batch of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# The side of the bitmap that holds each mask within its box: four times Mask R-CNN's output.
MASK_SIZE = 112
# Padding rows hold a valid box, so that their losses are finite before they are multiplied by 0.
PADDING_BOX = (0.0, 0.0, 1.0, 1.0)


class PaddedBatch(NamedTuple):
    """N images with up to G objects each.

    Attributes:
        images: (N, C, H, W) in the samples' dtype, padded at the bottom and the right.
        box_limits: (N, 4) float32: each image's width, height, width and height.
        gt_boxes: (N, G, 4) float32 XYXY.
        gt_classes: (N, G) int64, with -1 for padding.
        gt_masks: (N, G, MASK_SIZE, MASK_SIZE / 8) uint8: each mask within its box, eight
            pixels to a byte with the first in the lowest bit. Without masks, the sides are 0.
    """

    images: Tensor
    box_limits: Tensor
    gt_boxes: Tensor
    gt_classes: Tensor
    gt_masks: Tensor


def pad_targets(targets: Sequence[Instances]) -> tuple[Tensor, Tensor]:
    """Return the (N, G, 4) boxes and the (N, G) classes of `PaddedBatch`, with G at least 1."""
    boxes = [instances.gt_boxes.tensor for instances in targets]
    classes = [instances.gt_classes for instances in targets]
    # The extra row gives a batch of negative images one column.
    gt_boxes = pad_sequence([*boxes, boxes[0].new_zeros(1, 4)], batch_first=True)[:-1]
    gt_classes = pad_sequence([*classes, classes[0].new_zeros(1)], True, padding_value=-1)[:-1]
    return gt_boxes.where(gt_classes[..., None] >= 0, gt_boxes.new_tensor(PADDING_BOX)), gt_classes


def collate_samples(samples: Sequence[dict[str, Any]], has_masks: bool = True) -> PaddedBatch:
    """Pad samples in Detectron2's format to the largest image and object count among them."""
    sizes = np.array([sample["image"].shape[1:] for sample in samples])
    first_image = samples[0]["image"]
    images = first_image.new_zeros(len(samples), len(first_image), *sizes.max(axis=0).tolist())
    for image, sample, (height, width) in zip(images, samples, sizes, strict=True):
        image[:, :height, :width] = sample["image"]

    targets = [sample["instances"] for sample in samples]
    gt_boxes, gt_classes = pad_targets(targets)
    mask_size = MASK_SIZE if has_masks else 0
    gt_masks = np.zeros((*gt_classes.shape, mask_size, mask_size // 8), np.uint8)
    for index, instances in enumerate(targets):
        if mask_size and len(instances):
            bitmaps = instances.gt_masks.crop_and_resize(instances.gt_boxes.tensor, mask_size)
            gt_masks[index, : len(instances)] = np.packbits(bitmaps.numpy(), -1, bitorder="little")
    box_limits = torch.from_numpy(sizes[:, [1, 0, 1, 0]].astype(np.float32, order="C"))
    return PaddedBatch(images, box_limits, gt_boxes, gt_classes, torch.from_numpy(gt_masks))


@dataclass(frozen=True)
class PackedBatch:
    """A `PaddedBatch` in one buffer: one transfer from a worker, and one copy to the device."""

    buffer: Tensor
    layout: list[tuple[torch.dtype, torch.Size]]

    @classmethod
    def pack(cls, batch: PaddedBatch) -> Self:
        """Concatenate the bytes of `batch`, each field aligned to 8 bytes."""
        parts = []
        for field in batch:
            parts.append(torch.from_numpy(field.numpy().reshape(-1).view(np.uint8)))
            parts.append(torch.zeros(-field.nbytes % 8, dtype=torch.uint8))
        return cls(torch.cat(parts), [(field.dtype, field.shape) for field in batch])

    def pin_memory(self) -> Self:
        """Copy the buffer to page-locked memory. `DataLoader` calls this."""
        return type(self)(self.buffer.pin_memory(), self.layout)

    def unpack(self, device: torch.device) -> PaddedBatch:
        """Start an asynchronous copy to `device`, and return views of the result."""
        buffer, fields, start = self.buffer.to(device, non_blocking=True), [], 0
        for dtype, shape in self.layout:
            byte_count = shape.numel() * dtype.itemsize
            fields.append(buffer[start : start + byte_count].view(dtype).view(shape))
            start += byte_count + -byte_count % 8
        return PaddedBatch(*fields)
