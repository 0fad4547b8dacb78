"""Anchor shapes fitted to a dataset's boxes. A shape is (width, height) in pixels."""

from collections.abc import Sequence

import numpy as np

from plate_det2.datasets import AnnotatedDataset, ImageRecord
from plate_det2.structures.resize import ResizeSpec

ANCHOR_COUNT = 6
COVERING_IOU = 0.5


def get_box_shapes(
    images: Sequence[ImageRecord], resize_spec: ResizeSpec | None = None
) -> np.ndarray:
    """Return the (N, 2) shapes of all boxes, in input pixels if `resize_spec` is given."""
    shapes = [np.empty((0, 2))]
    for image in images:
        boxes = np.array(
            [annotation.box for annotation in image.annotations if not annotation.is_crowd]
        ).reshape(-1, 4)
        if resize_spec:
            boxes = resize_spec.get_transform(image.width, image.height).apply_coords(boxes)
        shapes.append(boxes[:, 2:] - boxes[:, :2])
    return np.concatenate(shapes).clip(min=1)


def compute_shape_iou(shapes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the (N, M) IoU of N shapes and M anchors that have one center."""
    intersection = np.minimum(shapes[:, None], anchors).prod(axis=-1)
    return intersection / (shapes.prod(axis=-1)[:, None] + anchors.prod(axis=-1) - intersection)


def fit_anchors(shapes: np.ndarray, anchor_count: int = ANCHOR_COUNT) -> np.ndarray:
    """Cluster (N, 2) shapes by IoU, deterministically. Return the anchors by increasing area."""
    shapes = shapes[:: len(shapes) // 5000 + 1]
    rng = np.random.default_rng(0)
    fits = [_run_kmeans(shapes, _initialize_centers(shapes, anchor_count, rng)) for _ in range(4)]
    # The logarithm penalizes a shape that is far from every anchor more than a mean IoU would.
    best = max(
        fits, key=lambda anchors: np.log(compute_shape_iou(shapes, anchors).max(axis=1)).mean()
    )
    return best[np.argsort(best.prod(axis=1), kind="stable")]


def fit_level_anchors(shapes: np.ndarray, level_count: int) -> list[list[list[float]]]:
    """Fit equally many anchors for each pyramid level, with the thinnest on the finest."""
    anchors_per_level = max(1, ANCHOR_COUNT // level_count)
    anchors = fit_anchors(shapes, anchors_per_level * level_count)
    anchors = anchors[np.argsort(anchors.min(axis=1), kind="stable")]
    return anchors.round(1).reshape(level_count, anchors_per_level, 2).tolist()


def compute_anchor_coverage(dataset: AnnotatedDataset) -> float:
    """Return the fraction of all boxes with `COVERING_IOU` to an anchor of the train split."""
    train_shapes = get_box_shapes(dataset.splits.get("train", []))
    if not len(train_shapes):
        return 0.0
    all_shapes = get_box_shapes([image for split in dataset.splits.values() for image in split])
    best_iou = compute_shape_iou(all_shapes, fit_anchors(train_shapes)).max(axis=1)
    return float(np.mean(best_iou >= COVERING_IOU))


def _initialize_centers(
    shapes: np.ndarray, anchor_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample cluster centers as k-means++ does."""
    anchors = shapes[[rng.integers(len(shapes))]]
    while len(anchors) < anchor_count:
        weights = (1 - compute_shape_iou(shapes, anchors).max(axis=1)) ** 2 + 1e-9
        anchors = np.vstack([anchors, rng.choice(shapes, p=weights / weights.sum())])
    return anchors


def _run_kmeans(shapes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    for _ in range(15):
        nearest = compute_shape_iou(shapes, anchors).argmax(axis=1)
        for cluster in np.unique(nearest):
            anchors[cluster] = np.exp(np.log(shapes[nearest == cluster]).mean(axis=0))
    return anchors
