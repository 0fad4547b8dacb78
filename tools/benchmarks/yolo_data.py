"""Convert a dataset to the format of Ultralytics."""

from pathlib import Path

import cv2
import numpy as np
import yaml

from plate_det2.datasets import AnnotatedDataset, Annotation, ImageRecord
from plate_det2.images import IntensityNormalizer, ThermalImage


def fit_normalizer(dataset: AnnotatedDataset) -> IntensityNormalizer:
    """Fit the normalizer that a plate-det2 model would use on `dataset`."""
    return IntensityNormalizer.fit(map(dataset.read, dataset.splits["train"]), dataset.grey_range)


def to_bgr(image: ThermalImage, normalizer: IntensityNormalizer) -> np.ndarray:
    """Return the normalized image as (H, W, 3) uint8, the only input type that YOLO accepts."""
    pixels = normalizer.apply(image).clip(0, 255).round().astype(np.uint8)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 else pixels


def write_dataset(
    dataset: AnnotatedDataset, normalizer: IntensityNormalizer, directory: Path
) -> Path:
    """Write the training and validation splits, and return their data.yaml."""
    with_masks = dataset.has_masks
    for split in ("train", "val"):
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(dataset.splits[split]):
            pixels = to_bgr(dataset.read(image), normalizer)
            cv2.imwrite(str(directory / f"images/{split}/{index}.bmp"), pixels)
            rows = [
                [
                    dataset.class_names.index(annotation.label),
                    *_get_yolo_coordinates(annotation, image, with_masks),
                ]
                for annotation in image.annotations
                if not annotation.is_crowd
            ]
            text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
            (directory / f"labels/{split}/{index}.txt").write_text(text)
    splits = {"train": "images/train", "val": "images/val"}
    dataset_config = {"path": str(directory.resolve()), **splits, "names": dataset.class_names}
    (path := directory / "data.yaml").write_text(yaml.safe_dump(dataset_config))
    return path


def _get_yolo_coordinates(
    annotation: Annotation, image: ImageRecord, with_masks: bool
) -> list[float]:
    size = (image.width, image.height)
    if not with_masks:
        top_left, bottom_right = (np.reshape(annotation.box, (2, 2)) / size).clip(0, 1)
        return [*((top_left + bottom_right) / 2).tolist(), *(bottom_right - top_left).tolist()]
    if not isinstance(annotation.segmentation, list):
        raise ValueError(f"YOLO needs polygons, and {image.path} has a bitmap mask.")
    # Each polygon is closed, and connected to the first by a zero-width edge.
    polygons = [np.reshape(polygon, (-1, 2)) for polygon in annotation.segmentation]
    path = [points for polygon in polygons for points in (polygon, polygon[:1], polygons[0][:1])]
    return (np.concatenate(path) / size).clip(0, 1).ravel().tolist()
