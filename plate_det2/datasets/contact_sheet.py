"""Rendering a sample of a dataset's images with their annotations, as one image."""

import math
import random
from pathlib import Path

import cv2
import numpy as np

from plate_det2.datasets.builtin_meta import PLATE_COLORS
from plate_det2.datasets.dataset import AnnotatedDataset, ImageRecord
from plate_det2.errors import InputError
from plate_det2.images import draw_detections, render_preview
from plate_det2.images.visualizer import BACKGROUND, render_label
from plate_det2.structures.segmentation import decode_mask, is_non_rectangular
from plate_det2.utils.file_io import check_output_is_empty, find_unused_path

SHEET_NAME = "contact-sheet"
_TILE_COUNT = 20
_TILE_AREA = 480 * 360
_SHEET_WIDTH = 2100
_TILE_GAP = 8
_MAX_CAPTION_COUNT = 12


def get_sheet_path(data_directory: Path, requested_path: Path | None) -> Path:
    """Validate `requested_path`, or return an unused path in the working directory."""
    if requested_path is None:
        return find_unused_path(Path(f"{data_directory.resolve().name}-{SHEET_NAME}.jpg"))
    if requested_path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise InputError(f"Expected a .jpg or .png path for --sheet, got {requested_path}.")
    check_output_is_empty(requested_path)
    return requested_path


def render_contact_sheet(dataset: AnnotatedDataset, seed: int = 0) -> np.ndarray:
    """Return an (H, W, 3) BGR grid of a seeded sample that covers as many classes as possible."""
    tiles = [_render_tile(dataset, split, image) for split, image in _sample_images(dataset, seed)]
    rows: list[list[np.ndarray]] = [[]]
    for tile in sorted(tiles, key=len):
        row_width = sum(row_tile.shape[1] for row_tile in rows[-1])
        if rows[-1] and row_width + tile.shape[1] > _SHEET_WIDTH:
            rows.append([])
        rows[-1].append(tile)
    strips = [np.hstack([_pad_image(tile, height=len(row[-1])) for tile in row]) for row in rows]
    width = max(strip.shape[1] for strip in strips)
    return np.vstack([_pad_image(strip, width=width) for strip in strips])


def _sample_images(dataset: AnnotatedDataset, seed: int) -> list[tuple[str, ImageRecord]]:
    items = [(split, image) for split, images in dataset.splits.items() for image in images]
    random.Random(seed).shuffle(items)
    seen_names: set[str] = set()
    has_new_class = {}
    for _, image in items:
        class_names = {annotation.label for annotation in image.annotations}
        has_new_class[image.path] = not class_names <= seen_names
        seen_names |= class_names
    return sorted(items, key=lambda item: not has_new_class[item[1].path])[:_TILE_COUNT]


def _render_tile(dataset: AnnotatedDataset, split: str, image: ImageRecord) -> np.ndarray:
    labels = [annotation.label for annotation in image.annotations]
    captions = labels
    if len(labels) > _MAX_CAPTION_COUNT:  # Caption one object per class; color identifies the rest.
        captions = [
            label if labels.index(label) == index else "" for index, label in enumerate(labels)
        ]
    has_plate_classes = set(dataset.class_names) <= PLATE_COLORS.keys()
    aspect_ratio = max(image.width, image.height) / min(image.width, image.height)
    rendering = draw_detections(
        render_preview(dataset.read(image)),
        [annotation.box for annotation in image.annotations],
        captions,
        labels if has_plate_classes else [dataset.class_names.index(label) for label in labels],
        (
            decode_mask(segmentation, image.height, image.width)
            if (segmentation := annotation.segmentation) and is_non_rectangular(segmentation)
            else None
            for annotation in image.annotations
        ),
        long_side=min(_SHEET_WIDTH // 2, round(math.sqrt(_TILE_AREA * aspect_ratio))),
        class_colors=PLATE_COLORS,
    )
    width = rendering.shape[1]
    title = render_label(f"{split}: {image.path.name}", 13, (220, 220, 220))[:, :width]
    tile = np.vstack([_pad_image(title, width=width), rendering])
    return _pad_image(tile, len(tile) + _TILE_GAP, width + _TILE_GAP)


def _pad_image(image: np.ndarray, height: int = 0, width: int = 0) -> np.ndarray:
    bottom, right = max(0, height - image.shape[0]), max(0, width - image.shape[1])
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=BACKGROUND)
