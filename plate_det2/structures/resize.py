"""Transposition and resizing of a model's input, and the inverse mapping of its boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from plate_det2.utils.parsing import StrictModel

# Horizontal and vertical, in the spelling that model files store.
Orientation = Literal["lying", "standing"]

# Cell crops exceed this. Camera frames, which must not be transposed, do not.
MIN_ASPECT_RATIO = 2.0
EXAMPLE_SIZE, MAX_EXAMPLE_ASPECT_RATIO = (240, 320), 16


def get_orientation(width: int, height: int) -> Orientation | None:
    """Return the orientation of an elongated image, or None for any other."""
    if width >= MIN_ASPECT_RATIO * height:
        return "lying"
    return "standing" if height >= MIN_ASPECT_RATIO * width else None


def find_dominant_orientation(sizes: Sequence[tuple[int, int]]) -> Orientation | None:
    """Return the majority orientation of (width, height) sizes; None unless over half have one."""
    orientations = [get_orientation(*size) for size in sizes]
    if 2 * orientations.count(None) >= len(orientations):
        return None
    return "lying" if orientations.count("lying") >= orientations.count("standing") else "standing"


@dataclass(frozen=True)
class ResizeTransform:
    """An optional transposition, then a scaling by (x, y) `scale` to (width, height) `size`."""

    transposed: bool
    scale: tuple[float, float]
    size: tuple[int, int]

    def apply_image(self, pixels: np.ndarray) -> np.ndarray:
        """Transform an (H, W) or (H, W, C) image."""
        if self.transposed:
            pixels = cv2.transpose(pixels)
        if pixels.shape[1::-1] == self.size:
            return pixels
        interpolation = cv2.INTER_AREA if min(self.scale) < 1 else cv2.INTER_LINEAR
        return cv2.resize(pixels, self.size, interpolation=interpolation)

    def apply_coords(self, coordinates: np.ndarray) -> np.ndarray:
        """Transform x, y pairs in an array of any shape: boxes, points or a flat polygon."""
        points = coordinates.reshape(-1, 2)
        return ((points[:, ::-1] if self.transposed else points) * self.scale).reshape(
            coordinates.shape
        )

    def invert_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Map (N, 4) XYXY boxes from the model's input back to the original image."""
        points = boxes.reshape(-1, 2) / self.scale
        return (points[:, ::-1] if self.transposed else points).reshape(-1, 4).astype(np.float32)


class ResizeSpec(StrictModel):
    """Fit an image inside `short_side` by `long_side`, as Detectron2's ResizeShortestEdge does.

    Attributes:
        short_side: 0 keeps every image at its own size.
        stretch: Resize to exactly that size, instead of preserving the aspect ratio.
        pose: The target orientation. An elongated image of the other one is transposed.
    """

    short_side: NonNegativeInt
    long_side: PositiveInt
    stretch: bool = False
    pose: Orientation | None = None

    def get_example_size(self) -> tuple[int, int]:
        """Return a plausible (short, long) input size, even if the sides have no limit."""
        if not self.short_side:
            return EXAMPLE_SIZE
        return self.short_side, min(self.long_side, MAX_EXAMPLE_ASPECT_RATIO * self.short_side)

    def get_transform(self, width: int, height: int) -> ResizeTransform:
        """Return the transform for an image of this size."""
        orientation = get_orientation(width, height)
        transposed = self.pose is not None and orientation not in (None, self.pose)
        if transposed:
            width, height = height, width
        if not self.short_side:
            return ResizeTransform(transposed, (1.0, 1.0), (width, height))
        sides = (self.long_side, self.short_side)
        size = sides if width >= height else sides[::-1]
        if not self.stretch:
            factor = min(size[0] / width, size[1] / height)
            size = max(1, int(width * factor + 0.5)), max(1, int(height * factor + 0.5))
        return ResizeTransform(transposed, (size[0] / width, size[1] / height), size)
