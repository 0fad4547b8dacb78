"""Input sizes, pyramid levels and flips, chosen from a dataset and a compute budget."""

import math
from collections import defaultdict

import numpy as np

from plate_det2.autoconfig.anchors import get_box_shapes
from plate_det2.autoconfig.presets import DEFAULT_PRESET_NAME, PRESETS, Preset
from plate_det2.config.adapter import InputPlan
from plate_det2.datasets import AnnotatedDataset, ImageRecord
from plate_det2.structures.resize import ResizeSpec, find_dominant_orientation

# The pixels in a resized image, for a budget of up to one unit.
BASE_IMAGE_AREA = 320 * 320
# The pixels in a batch at that budget, for which many small batches beat a few large ones.
BASE_BATCH_AREA = 100_000
# Wide objects need more context than thin ones.
MIN_CROP_SIDE, MIN_THIN_CROP_SIDE = 224, 160
# The image area grows, by up to MAX_AREA_FACTOR, until thin objects are this many pixels wide.
MIN_OBJECT_SIDE, MAX_AREA_FACTOR = 8, 10
# Boxes that are thinner than this, in input pixels, need proposals from p2.
THIN_BOX_SIDE = 16
# A class with this fraction of its objects in one half of the image depends on its position.
ONE_SIDED_FRACTION = 0.95


def group_shapes_by_class(images: list[ImageRecord], resize_spec: ResizeSpec) -> list[np.ndarray]:
    """Return the (N, 2) widths and heights of each class's boxes, in input pixels."""
    annotations = [annotation for image in images for annotation in image.annotations]
    labels = np.array([annotation.label for annotation in annotations if not annotation.is_crowd])
    shapes = get_box_shapes(images, resize_spec)
    return [shapes[labels == name] for name in np.unique(labels)]


def plan_input(
    dataset: AnnotatedDataset,
    compute_budget: float = 1,
    preset: Preset = PRESETS[DEFAULT_PRESET_NAME],
) -> InputPlan:
    """Choose sizes at which objects stay visible and `compute_budget` buys enough iterations."""
    images = dataset.splits["train"]
    growth = float(np.clip(compute_budget, 1, 36)) ** 0.5
    area = BASE_IMAGE_AREA * (growth if preset.scales_with_budget else 1)
    resize_spec = _plan_resize(images, area)
    is_thin = np.percentile(get_box_shapes(images, resize_spec).min(axis=1), 25) < THIN_BOX_SIDE
    min_crop_side = (MIN_THIN_CROP_SIDE if is_thin else MIN_CROP_SIDE) * growth**0.5
    crop_size = _plan_crop_size(images, resize_spec, min_crop_side)
    batch_size = round(BASE_BATCH_AREA * preset.batch_factor * growth**2 / math.prod(crop_size))
    levels = list(preset.fixed_levels) or ([2, 3, 4] if is_thin or dataset.has_masks else [3, 4])
    return InputPlan(
        resize_spec=resize_spec,
        crop_size=crop_size,
        batch_size=int(np.clip(batch_size, 2, 16)),
        flips=_plan_flips(images, resize_spec),
        levels=levels,
        proposal_levels=[2, 3, 4] if is_thin and 2 in levels else [3, 4],
    )


def _plan_resize(images: list[ImageRecord], area: float) -> ResizeSpec:
    """Shrink the median image to about `area` pixels, or by less if its objects are small."""
    sizes = [(image.width, image.height) for image in images]
    short, long = np.median(np.sort(sizes, axis=1), axis=0)
    thin_side = np.percentile(get_box_shapes(images).min(axis=1), 20)
    area = np.clip(short * long * (MIN_OBJECT_SIDE / thin_side) ** 2, area, MAX_AREA_FACTOR * area)
    scale = math.sqrt(area / (short * long))
    long_side = _round_to_stride(long * scale) if scale < 0.9 else round(long)
    short_side = math.ceil(short * long_side / long)
    return ResizeSpec(
        short_side=short_side, long_side=long_side, pose=find_dominant_orientation(sizes)
    )


def _plan_crop_size(
    images: list[ImageRecord], resize_spec: ResizeSpec, min_side: float
) -> list[int]:
    """Return a (width, height) that holds the median box of every class, with a margin."""
    medians = [np.median(shapes, axis=0) for shapes in group_shapes_by_class(images, resize_spec)]
    image_sizes = [resize_spec.get_transform(image.width, image.height).size for image in images]
    target_size = [_round_to_stride(max(min_side, 1.25 * side)) for side in np.max(medians, axis=0)]
    return np.minimum(target_size, np.max(image_sizes, axis=0)).tolist()


def _plan_flips(images: list[ImageRecord], resize_spec: ResizeSpec) -> list[bool]:
    """Flip along x and y, unless two classes are in opposite halves, as In and Out can be."""
    centers_by_class = defaultdict(list)
    for image in images:
        transform = resize_spec.get_transform(image.width, image.height)
        for annotation in image.annotations:
            corners = transform.apply_coords(np.reshape(annotation.box, (2, 2)))
            centers_by_class[annotation.label].append(corners.mean(axis=0) / transform.size)
    in_first_half = np.array(
        [np.mean(np.less(centers, 0.5), axis=0) for centers in centers_by_class.values()]
    )
    has_first_half_class = in_first_half.max(axis=0) >= ONE_SIDED_FRACTION
    has_second_half_class = in_first_half.min(axis=0) <= 1 - ONE_SIDED_FRACTION
    return (~(has_first_half_class & has_second_half_class)).tolist()


def _round_to_stride(side: float) -> int:
    return 16 * max(1, round(side / 16))
