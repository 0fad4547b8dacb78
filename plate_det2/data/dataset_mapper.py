"""Annotated images as the inputs of a Detectron2 model, at their full bit depth."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.data.transforms import AugInput, Augmentation, AugmentationList, Transform
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks

from plate_det2.checkpoint.metadata import ModelMetadata
from plate_det2.data.augmentation import RandomJitter
from plate_det2.data.tensors import to_image_tensor
from plate_det2.datasets import AnnotatedDataset, ImageRecord, decode_mask
from plate_det2.errors import InputError
from plate_det2.structures.boxes import box_area
from plate_det2.structures.resize import ResizeSpec, ResizeTransform
from plate_det2.structures.segmentation import box_to_polygon
from plate_det2.utils.concurrency import parallel_map

CACHE_BYTES = 2**30
# An object is dropped if `RandomJitter` leaves less than this fraction of its box in the image.
MIN_VISIBLE_FRACTION = 0.2


class SampleKey(NamedTuple):
    """An image index and the seed of its augmentation, so that any worker gives one result."""

    image: int
    seed: tuple[int, ...]


class DetectionDataset(torch.utils.data.Dataset):
    """Maps a `SampleKey` to a sample with "image", (3, H, W), and "instances".

    Normalized and resized images stay in memory up to `cache_bytes`. Without `RandomJitter`, the
    annotations are those of Detectron2's `DatasetMapper`, whose arguments the last two are.
    """

    def __init__(
        self,
        dataset: AnnotatedDataset,
        images: Sequence[ImageRecord],
        metadata: ModelMetadata,
        input_format: str | None,
        resize_spec: ResizeSpec,
        augmentations: Sequence[Augmentation] = (),
        instance_mask_format: str = "polygon",
        recompute_boxes: bool = False,
    ) -> None:
        self.dataset, self.images, self.metadata = dataset, images, metadata
        self.input_format, self.resize_spec = input_format, resize_spec
        self.augmentations = AugmentationList(augmentations)
        has_jitter = any(isinstance(augmentation, RandomJitter) for augmentation in augmentations)
        # A mask's bounds are tighter than a rotated box.
        self.recompute_boxes = recompute_boxes or has_jitter
        self.min_visible_fraction = MIN_VISIBLE_FRACTION if has_jitter else 0.0
        self.has_masks = metadata.has_masks
        self.has_bitmasks = instance_mask_format == "bitmask" or any(
            isinstance(annotation.segmentation, dict) and not annotation.is_crowd
            for image in images
            for annotation in image.annotations
        )
        self.cache_bytes = CACHE_BYTES
        self._cache: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, key: SampleKey) -> dict[str, Any]:
        image = self.images[key.image]
        resize = self.resize_spec.get_transform(image.width, image.height)
        annotations = [annotation for annotation in image.annotations if not annotation.is_crowd]
        boxes = resize.apply_coords(
            np.array([annotation.box for annotation in annotations]).reshape(-1, 4)
        )

        np.random.seed(key.seed)  # noqa: NPY002 (Detectron2's augmentations draw from it)
        sample = AugInput(self._load_pixels(key.image, resize), boxes=boxes)
        transform = self.augmentations(sample)
        height, width = sample.image.shape[:2]

        instances = Instances((height, width))
        classes = [self.metadata.class_names.index(annotation.label) for annotation in annotations]
        instances.gt_classes = torch.tensor(classes, dtype=torch.int64)
        boxes = unclipped_boxes = sample.boxes
        if self.has_masks:
            segmentations = [
                annotation.segmentation or box_to_polygon(annotation.box)
                for annotation in annotations
            ]
            instances.gt_masks = self._transform_masks(
                segmentations, image, resize, transform, (height, width)
            )
            if self.recompute_boxes:
                boxes = instances.gt_masks.get_bounding_boxes().tensor.numpy()
                unclipped_boxes = unclipped_boxes if self.has_bitmasks else boxes
        clipped_boxes = boxes.clip(0, (width, height) * 2)
        instances.gt_boxes = Boxes(torch.tensor(clipped_boxes))
        keep = instances.gt_boxes.nonempty(threshold=1e-5)
        if self.has_masks:
            keep &= instances.gt_masks.nonempty()
        if self.min_visible_fraction:
            min_areas = self.min_visible_fraction * box_area(
                np.nan_to_num(unclipped_boxes, posinf=0)
            )
            keep &= torch.from_numpy(box_area(clipped_boxes) > min_areas)
        return {
            "image": to_image_tensor(sample.image, self.input_format),
            "instances": instances[keep],
        }

    def describe_images(self) -> list[tuple[list[Any], bool]]:
        """Return each image's classes, and whether its input is wider than it is tall."""
        sizes = (
            self.resize_spec.get_transform(image.width, image.height).size for image in self.images
        )
        return [
            ([annotation.label for annotation in image.annotations], width > height)
            for image, (width, height) in zip(self.images, sizes, strict=True)
        ]

    def fill_cache(self) -> None:
        """Decode images in threads until the cache is full, and keep it from growing later."""

        def cache_image(index: int) -> bool:
            image = self.images[index]
            self._load_pixels(index, self.resize_spec.get_transform(image.width, image.height))
            return index in self._cache

        all(parallel_map(cache_image, range(len(self))))
        self.cache_bytes = 0

    def _load_pixels(self, index: int, resize: ResizeTransform) -> np.ndarray:
        if index in self._cache:
            return self._cache[index]
        pixels = self.metadata.normalizer.apply(self.dataset.read(self.images[index]))
        pixels = resize.apply_image(pixels)
        if pixels.nbytes <= self.cache_bytes:
            self.cache_bytes -= pixels.nbytes
            self._cache[index] = pixels
        return pixels

    def _transform_masks(
        self,
        segmentations: list[Any],
        image: ImageRecord,
        resize: ResizeTransform,
        transform: Transform,
        shape: tuple[int, int],
    ) -> BitMasks | PolygonMasks:
        if self.has_bitmasks:
            masks = np.zeros((len(segmentations), *shape), dtype=bool)
            for mask, segmentation in zip(masks, segmentations, strict=True):
                full_size = decode_mask(segmentation, image.height, image.width).view(np.uint8)
                mask[:] = transform.apply_segmentation(resize.apply_image(full_size))
            return BitMasks(masks)

        def transform_polygons(polygons: list[list[float]]) -> list[np.ndarray]:
            points = [resize.apply_coords(np.reshape(polygon, (-1, 2))) for polygon in polygons]
            # A crop intersects the polygons with its rectangle here.
            return [polygon.ravel() for polygon in transform.apply_polygons(points)]

        return PolygonMasks([transform_polygons(polygons) for polygons in segmentations])


class MappedDataset(torch.utils.data.Dataset):
    """Maps a `SampleKey` to the result of a user's mapper on a dataset dict, with a seed."""

    cache_bytes = 0

    def __init__(
        self, dataset_dicts: Sequence[dict[str, Any]], mapper: Callable[[dict[str, Any]], Any]
    ) -> None:
        self.dataset_dicts, self.mapper = dataset_dicts, mapper

    def __len__(self) -> int:
        return len(self.dataset_dicts)

    def __getitem__(self, key: SampleKey) -> dict[str, Any]:
        np.random.seed(key.seed)  # noqa: NPY002
        random.seed(hash(key.seed))
        # As in Detectron2, a mapper skips an image by returning None.
        for offset in range(len(self)):
            if (
                sample := self.mapper(self.dataset_dicts[(key.image + offset) % len(self)])
            ) is not None:
                return sample
        raise InputError("The mapper of dataloader.train returned None for every image.")

    def fill_cache(self) -> None:
        """Do nothing: a mapper's result is random."""

    def describe_images(self) -> list[tuple[list[Any], bool]]:
        """Return each image's classes, and whether it is wider than it is tall."""
        return [
            (get_category_ids(record), record.get("width", 1) > record.get("height", 0))
            for record in self.dataset_dicts
        ]


def get_category_ids(dataset_dict: dict[str, Any]) -> list[int]:
    """Return the class of each annotation in a dataset dict."""
    return [annotation["category_id"] for annotation in dataset_dict.get("annotations", [])]
