"""Geometric augmentation. Nothing here changes brightness, since brightness is the label."""

from collections.abc import Sequence

import cv2
import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.data.transforms import Augmentation, NoOpTransform, Transform

from plate_det2.errors import InputError
from plate_det2.structures.resize import ResizeSpec

BORDER_COLOR = (114, 114, 114)
# The other crops are placed uniformly, so that the background is learned too.
OBJECT_CROP_PROBABILITY = 0.75
NO_RESIZE = ResizeSpec(short_side=0, long_side=1)


class AffineTransform(Transform):
    """Map points by a 2x3 matrix onto a (width, height) canvas, for pixels of any precision."""

    def __init__(self, matrix: np.ndarray, size: tuple[int, int]) -> None:
        super().__init__()
        self.matrix, self.size = matrix, size

    def apply_image(self, img: np.ndarray) -> np.ndarray:
        """Warp with bilinear interpolation."""
        return self._warp(img, cv2.INTER_LINEAR, BORDER_COLOR)

    def apply_segmentation(self, segmentation: np.ndarray) -> np.ndarray:
        """Warp with nearest-neighbor interpolation."""
        return self._warp(segmentation, cv2.INTER_NEAREST, (0,))

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        """Map (N, 2) points."""
        return coords @ self.matrix[:, :2].T + self.matrix[:, 2]

    def _warp(self, pixels: np.ndarray, interpolation: int, border: tuple[int, ...]) -> np.ndarray:
        # Annotations have their origin at a pixel's corner, and OpenCV at its center.
        shift = self.apply_coords(np.array([0.5, 0.5])) - 0.5
        matrix = np.column_stack([self.matrix[:, :2], shift])
        return cv2.warpAffine(pixels, matrix, self.size, flags=interpolation, borderValue=border)


class RandomJitter(Augmentation):
    """Scale, translate, rotate and crop at random, onto a canvas of constant size.

    Args:
        zoom: The scale is sampled between 1 / `zoom` and `zoom`.
        shift: The maximum margin that translation leaves, as a fraction of the canvas.
        degrees: The maximum rotation. It enlarges boxes that have no segmentation.
        window: The crop's (width, height). Empty keeps whole images.
        aspect: The maximum ratio of the horizontal and the vertical scale.
        turn: Rotate half of the images by 90 degrees.
    """

    def __init__(
        self,
        zoom: float = 1.0,
        shift: float = 0.0,
        degrees: float = 0.0,
        window: Sequence[int] = (),
        aspect: float = 1.0,
        turn: bool = False,
    ) -> None:
        super().__init__()
        self.zoom, self.shift, self.degrees, self.window = zoom, shift, degrees, tuple(window)
        self.aspect, self.turn = aspect, turn

    def get_transform(self, image: np.ndarray, boxes: np.ndarray) -> Transform:
        """Sample a transform for `image`, whose (N, 4) XYXY `boxes` attract the crop."""
        size = np.array(image.shape[1::-1])
        canvas = np.minimum(size, self.window or size)
        is_cropped = (canvas < size).any()
        keeps_shape = (self.zoom, self.aspect, self.degrees, self.turn) == (1, 1, 0, False)
        if keeps_shape and not (self.shift or is_cropped):
            return NoOpTransform()
        zoom = np.full(2, self.zoom ** float(self._rand_range(-1, 1)))
        if self.aspect != 1:
            zoom *= self.aspect ** (self._rand_range(-0.5, 0.5) * np.array([1, -1]))
        is_rotated_90 = self.turn and self._rand_range() < 0.5
        source_size = (canvas[::-1] if is_rotated_90 else canvas) / zoom
        max_offset = np.abs(size - source_size) / 2 + self.shift * source_size
        offset = max_offset * self._rand_range(-1, 1, 2)
        if is_cropped and len(boxes) and self._rand_range() < OBJECT_CROP_PROBABILITY:
            box = boxes[int(self._rand_range(len(boxes)))]
            margin = np.abs(source_size - (box[2:] - box[:2])) / 2
            target_offset = (box[:2] + box[2:] - size) / 2 + margin * self._rand_range(-1, 1, 2)
            offset = target_offset.clip(-max_offset, max_offset)
        angle = float(self._rand_range(-self.degrees, self.degrees)) + 90 * is_rotated_90
        linear = cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2] * zoom
        matrix = np.column_stack([linear, canvas / 2 - linear @ (size / 2 + offset)])
        return AffineTransform(matrix, (int(canvas[0]), int(canvas[1])))


class ResizeStretch(T.ResizeShortestEdge):
    """Resize the short side to `short_edge_length` and the long side to `max_size`."""

    def get_transform(self, image: np.ndarray) -> Transform:
        """Sample a transform for `image`."""
        # The short side that the base class samples for a square is the target's.
        square = super().get_transform(np.empty((1, 1)))
        if isinstance(square, NoOpTransform):
            return square
        height, width = image.shape[:2]
        sides = (square.new_h, self.max_size)
        return T.ResizeTransform(height, width, *(sides if width >= height else sides[::-1]))


def build_augmentations(cfg: CfgNode, is_train: bool) -> list[Augmentation]:
    """Build the augmentations of `DatasetMapper`, and those of our keys under INPUT."""
    node = cfg.INPUT
    resize_class = ResizeStretch if node.STRETCH else T.ResizeShortestEdge
    if not is_train:
        return [resize_class(node.MIN_SIZE_TEST, node.MAX_SIZE_TEST, "choice")]
    augmentations = [T.RandomCrop(node.CROP.TYPE, node.CROP.SIZE)] if node.CROP.ENABLED else []
    augmentations.append(
        resize_class(node.MIN_SIZE_TRAIN, node.MAX_SIZE_TRAIN, node.MIN_SIZE_TRAIN_SAMPLING)
    )
    if (flip := node.RANDOM_FLIP) not in ("none", "horizontal", "vertical"):
        raise InputError(f"Expected INPUT.RANDOM_FLIP none, horizontal or vertical, got {flip}.")
    if flip == "horizontal":
        augmentations.append(T.RandomFlip())
    if flip == "vertical" or node.VERTICAL_FLIP:
        augmentations.append(T.RandomFlip(horizontal=False, vertical=True))
    jitter = RandomJitter(
        zoom=node.JITTER.ZOOM,
        shift=node.JITTER.SHIFT,
        degrees=node.JITTER.DEGREES,
        window=node.JITTER.WINDOW,
        aspect=node.JITTER.ASPECT,
        turn=node.JITTER.TURN,
    )
    return augmentations if vars(jitter) == vars(RandomJitter()) else [*augmentations, jitter]


def split_fixed_resize(
    augmentations: Sequence[Augmentation],
) -> tuple[ResizeSpec, list[Augmentation]]:
    """Separate a leading resize to one size, whose result can be cached, from the rest."""
    first = augmentations[0] if augmentations else None
    if first is None or type(first) not in (T.ResizeShortestEdge, ResizeStretch):
        return NO_RESIZE, list(augmentations)
    if len(set(first.short_edge_length)) > 1:
        return NO_RESIZE, list(augmentations)
    resize_spec = ResizeSpec(
        short_side=first.short_edge_length[0],
        long_side=first.max_size,
        stretch=isinstance(first, ResizeStretch),
    )
    return resize_spec, list(augmentations[1:])
