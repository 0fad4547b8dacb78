"""Writing a model's detections as labelme files, for a person to review."""

import filecmp
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from plate_det2.images import ThermalImage, render_preview, write_image, write_preview
from plate_det2.images.previews import get_paired_paths
from plate_det2.images.readers.flir_sequence import get_source_file
from plate_det2.images.readers.registry import IMAGE_SUFFIXES
from plate_det2.structures.detections import Detections
from plate_det2.utils.file_io import atomic_write, iter_numbered_names

REVIEWED_FLAG = "reviewed"
DIGEST_KEY = "prelabelDigest"  # labelme preserves unknown keys when it saves a file.
_LABELME_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")
_CONTOUR_UPSAMPLING = 4


def write_prelabels(
    directory: Path,
    image: ThermalImage,
    detections: Detections,
    value_range: tuple[float, float] | None = None,
) -> Path | None:
    """Copy an image's file into `directory`, and write its detections as a labelme file.

    An 8-bit image goes to `directory` itself. Thermal data goes to `directory/images`, and is
    labeled on a preview in `directory/previews`. A frame of a recording is saved as a TIFF.
    No existing file is overwritten.

    Args:
        directory: The output directory.
        image: An image that was read from a file.
        detections: In the pixels of `image`.
        value_range: The values at the two extremes of the preview's colormap.

    Returns:
        The label file, whose directory is the one to open in labelme, or None if the image
        already has a label file there.
    """
    if image.path is None:
        raise ValueError("Pre-labels need an image that was read from a file, but path is None.")
    with _open_as_file(image, image.path) as path:
        copy_path, display_path = _find_output_paths(directory, path, image.kind.is_8_bit)
        label_path = display_path.with_suffix(".json")
        if label_path.exists():
            return None
        if not copy_path.exists():
            with atomic_write(copy_path) as temp_path:
                shutil.copyfile(path, temp_path)
    if not display_path.exists():
        write_preview(display_path, render_preview(image, value_range))

    shapes = list(_iter_shapes(detections))
    content = {
        "version": "5.0.1",
        "flags": {REVIEWED_FLAG: False},
        "shapes": shapes,
        "imagePath": display_path.name,
        "imageData": None,
        "imageHeight": image.size[1],
        "imageWidth": image.size[0],
        DIGEST_KEY: compute_shapes_digest((shape["label"], shape["points"]) for shape in shapes),
    }
    with label_path.open("x", encoding="ascii") as file:
        json.dump(content, file, indent=2)
    return label_path


@contextmanager
def _open_as_file(image: ThermalImage, path: Path) -> Iterator[Path]:
    """Yield `path`, or a temporary TIFF if `import` could not pair labels with that file."""
    if get_source_file(path) == path and path.suffix.lower() in IMAGE_SUFFIXES:
        yield path
        return
    with tempfile.TemporaryDirectory() as temp_directory:
        write_image(tiff_path := Path(temp_directory, f"{path.stem}.tiff"), image)
        yield tiff_path


def _find_output_paths(directory: Path, path: Path, is_8_bit: bool) -> tuple[Path, Path]:
    """Return the paths for a copy of `path` and for the image that labelme displays."""
    needs_preview = not (is_8_bit and path.suffix.lower() in _LABELME_IMAGE_SUFFIXES)
    for name in iter_numbered_names(path.name):
        copy_path, display_path = (
            get_paired_paths(directory, name) if needs_preview else (directory / name,) * 2
        )
        if copy_path.exists():
            if filecmp.cmp(copy_path, path, shallow=False):
                break
        elif not display_path.with_suffix(".json").exists() and not display_path.exists():
            break
    return copy_path, display_path


def compute_shapes_digest(shapes: Iterable[tuple[str, Sequence[Sequence[float]]]]) -> str:
    """Hash (label, points) pairs, regardless of their order. Pre-label files store the result."""
    canonical = sorted((label, [f"{x:.2f} {y:.2f}" for x, y in points]) for label, points in shapes)
    return hashlib.sha256(json.dumps(canonical).encode()).hexdigest()[:16]


def _iter_shapes(detections: Detections) -> Iterator[dict[str, Any]]:
    for index, box in enumerate(detections.boxes):
        polygons = [] if detections.masks is None else _extract_polygons(detections.masks[index])
        for points in polygons or [box.reshape(2, 2)]:
            yield {
                "label": str(detections.labels[index]),
                "points": points.astype(float).round(2).tolist(),
                "group_id": index if len(polygons) > 1 else None,
                "description": f"score {detections.scores[index]:.2f}",
                "shape_type": "polygon" if polygons else "rectangle",
                "flags": {},
            }


def _extract_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return the (K, 2) outer contours of a mask, simplified with a tolerance of one pixel."""
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    if not width:
        return []
    # Contours pass through pixel centers, which upsampling brings close to the pixel edges.
    scale = _CONTOUR_UPSAMPLING
    crop = mask[y : y + height, x : x + width].astype(np.uint8).repeat(scale, 0).repeat(scale, 1)
    contours, _ = cv2.findContours(crop, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygons = (cv2.approxPolyDP(contour, scale, closed=True)[:, 0] for contour in contours)
    offset = np.array([x, y])
    return [np.rint((points + 0.5) / scale) + offset for points in polygons if len(points) > 2]
