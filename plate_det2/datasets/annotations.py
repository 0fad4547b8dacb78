"""Mapping declared annotations to image pixels, and normalizing them across a dataset."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from plate_det2.datasets.builtin_meta import SEVERITIES
from plate_det2.datasets.dataset import AnnotatedDataset, Annotation, ImageRecord
from plate_det2.datasets.diagnostics import Diagnostics, IssueType
from plate_det2.datasets.formats.base import LabelFormat, RawAnnotations
from plate_det2.errors import InputError
from plate_det2.images.readers.flir_registration import find_preview_box
from plate_det2.images.readers.registry import Header, read_header
from plate_det2.structures.segmentation import (
    Box,
    Segmentation,
    box_to_polygon,
    clip_polygons,
    decode_mask,
    encode_mask,
    segmentation_to_box,
)

Size = tuple[int, int]  # Width and height.

_IGNORED_CLASS_NAMES = ("__ignore__", "_background_")
# Inspection looks these classes up by name, so this spelling takes precedence.
_CANONICAL_CLASS_NAMES = (*SEVERITIES, "In", "Out")
_TOLERANCE_PIXELS = 0.01
_ASPECT_RATIO_TOLERANCE = 0.01


def map_annotations_to_image(
    raw: RawAnnotations, image_path: Path, diagnostics: Diagnostics, is_dataset_layout: bool = False
) -> ImageRecord:
    """Transform annotations to the pixels of `read_image(image_path)`, and clip them.

    Args:
        raw: The annotations as their file declares them.
        image_path: The annotated image.
        diagnostics: Receives each annotation that is skipped or modified.
        is_dataset_layout: The label file is a dataset's `<split>.json`, whose coordinates already
            refer to the thermal matrix of a radiometric JPEG.

    Returns:
        The image with its valid annotations. It is a negative example only if `raw.is_negative`.

    Raises:
        InputError: The image is unreadable or does not match the labels. Names the file.
    """
    header = read_header(image_path)
    source_size, target_box = _find_transform(
        raw, image_path, header, diagnostics, is_dataset_layout
    )
    image = ImageRecord(image_path, *header.size, extra=raw.extra)
    seen_keys, errors = set(), list(raw.errors)
    for annotation in raw.annotations:
        if annotation.label.strip().lower() in _IGNORED_CLASS_NAMES:
            diagnostics.add(IssueType.IGNORED_CLASS, raw)
            continue
        try:
            _validate_annotation(annotation, source_size)
            if target_box != (0, 0, *source_size):
                annotation = _transform_annotation(annotation, source_size, target_box, header.size)
            clipped = _clip_annotation(annotation, *header.size)
        except ValueError as error:
            errors.append(f"{annotation.label!r} {error}")
            continue
        key = (clipped.label, clipped.box, str(clipped.segmentation), clipped.plate)
        if key in seen_keys:
            diagnostics.add(IssueType.DUPLICATE_ANNOTATION, raw)
            continue
        seen_keys.add(key)
        if clipped is not annotation and not np.allclose(
            clipped.box, annotation.box, rtol=0, atol=_TOLERANCE_PIXELS
        ):
            diagnostics.add(IssueType.CLIPPED, raw)
        if clipped.is_crowd:
            diagnostics.add(IssueType.CROWD, raw)
        image.annotations.append(clipped)
    for message in errors:
        diagnostics.add(IssueType.INVALID_ANNOTATION, f"{raw}: {message}")
    return image


def _find_transform(
    raw: RawAnnotations,
    image_path: Path,
    header: Header,
    diagnostics: Diagnostics,
    is_dataset_layout: bool,
) -> tuple[Size, Box]:
    """Return the size of the annotations' coordinate space, and its box in the image."""
    image_box = (0, 0, *header.size)
    preview_size = None if raw.is_on_preview else header.preview_size
    displayed_size = preview_size or header.size
    source_size = (1, 1) if raw.format is LabelFormat.YOLO else raw.size or displayed_size
    if raw.size == header.size and (is_dataset_layout or displayed_size != header.size):
        return source_size, image_box
    if raw.size and raw.size != displayed_size:
        _check_aspect_ratio(raw, raw.size, displayed_size, header)
        diagnostics.add(IssueType.RESCALED, raw)
    if preview_size is None or not raw.annotations:
        return source_size, image_box
    preview_box = find_preview_box(image_path)
    diagnostics.add(IssueType.MAPPED_TO_MATRIX, raw)
    return source_size, preview_box


def _check_aspect_ratio(raw: RawAnnotations, declared: Size, actual: Size, header: Header) -> None:
    if abs(declared[0] * actual[1] / (declared[1] * actual[0]) - 1) <= _ASPECT_RATIO_TOLERANCE:
        return
    cause = "It was cropped, rotated or replaced after labelling"
    if header.is_transposed:
        cause = (
            "It has an EXIF orientation tag, which not all labelling tools apply. "
            "Remove the tag if the labels match the unrotated image"
        )
    raise InputError(
        f"{raw}: the labels declare an image size of {declared[0]}x{declared[1]}, "
        f"but it is {actual[0]}x{actual[1]}. {cause}"
    )


def _validate_annotation(annotation: Annotation, source_size: Size) -> None:
    x0, y0, x1, y1 = annotation.box
    if not _clean_class_name(annotation.label):
        raise ValueError("has no class name")
    if x1 <= x0 or y1 <= y0:
        raise ValueError(f"has a box with no area, {annotation.box}")
    if isinstance(annotation.segmentation, dict):
        mask_size = tuple(annotation.segmentation["size"])[::-1]
        if mask_size != source_size:
            raise ValueError(f"has a mask of size {mask_size}, but the image size is {source_size}")


def _transform_annotation(
    annotation: Annotation, source_size: Size, target_box: Box, image_size: Size
) -> Annotation:
    origin = np.array(target_box[:2])
    scale = (target_box[2:] - origin) / source_size

    def transform_coordinates(coordinates: list[float] | Box) -> list[float]:
        return (np.reshape(coordinates, (-1, 2)) * scale + origin).round(3).ravel().tolist()

    segmentation: Segmentation | None = annotation.segmentation
    if isinstance(segmentation, dict):
        mask = decode_mask(segmentation, *source_size[::-1]).astype(np.uint8) * 255
        # OpenCV's coordinates refer to pixel centers, and those of annotations to pixel corners.
        matrix = np.column_stack([np.diag(scale), origin + (scale - 1) / 2])
        warped_mask = cv2.warpAffine(mask, matrix, image_size, flags=cv2.INTER_LINEAR)
        segmentation = encode_mask(warped_mask > 127)
    elif segmentation:
        segmentation = [transform_coordinates(polygon) for polygon in segmentation]
    box = segmentation_to_box([transform_coordinates(annotation.box)])
    return replace(annotation, box=box, segmentation=segmentation)


def _clip_annotation(annotation: Annotation, width: int, height: int) -> Annotation:
    """Clip to the image. An annotation that is entirely inside is returned itself."""

    def exceeds_image(box: Box) -> bool:
        return box[0] < 0 or box[1] < 0 or box[2] > width or box[3] > height

    box, segmentation = annotation.box, annotation.segmentation
    if isinstance(segmentation, list) and exceeds_image(segmentation_to_box(segmentation)):
        segmentation = clip_polygons(segmentation, width, height)
        box = segmentation_to_box(segmentation) if segmentation else (0, 0, 0, 0)
    if exceeds_image(box):
        box = (max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height))
    if min(box[2] - box[0], box[3] - box[1]) < _TOLERANCE_PIXELS:
        raise ValueError(f"has no area inside the {width}x{height} image")
    if box is annotation.box:
        return annotation
    return replace(annotation, box=box, segmentation=segmentation)


def normalize_annotations(dataset: AnnotatedDataset, declared_names: Iterable[str] = ()) -> None:
    """Give each class one spelling, and in a mask dataset, each annotation a segmentation.

    Args:
        dataset: Modified in place, including `class_names`.
        declared_names: The classes that come first, in this order. The others are sorted.
    """
    counts = Counter(annotation.label for image in dataset for annotation in image.annotations)
    declared_names = list(filter(_clean_class_name, declared_names))
    names_by_frequency = sorted(counts, key=lambda name: (-counts[name], name))
    spellings_by_key: dict[str, str] = {}
    for name in (*_CANONICAL_CLASS_NAMES, *declared_names, *names_by_frequency):
        spellings_by_key.setdefault(normalize_class_name(name), _clean_class_name(name))
    spellings = {
        name: spellings_by_key[normalize_class_name(name)]
        for name in (*declared_names, *sorted(counts, key=normalize_class_name))
    }
    dataset.class_names = list(dict.fromkeys(spellings.values()))

    has_masks = dataset.has_masks
    for image in dataset:
        for index, annotation in enumerate(image.annotations):
            if (name := spellings[annotation.label]) != annotation.label:
                dataset.diagnostics.add(IssueType.CLASS_MERGED, f"{annotation.label!r} as {name!r}")
                annotation = replace(annotation, label=name)
            if has_masks and not annotation.segmentation:
                dataset.diagnostics.add(IssueType.BOX_AS_MASK, image.path)
                annotation = replace(annotation, segmentation=box_to_polygon(annotation.box))
            image.annotations[index] = annotation


def normalize_class_name(name: str) -> str:
    """Return the form in which class names are compared, across case, spacing and width."""
    return _clean_class_name(unicodedata.normalize("NFKC", name)).casefold()


def _clean_class_name(name: str) -> str:
    """Remove unprintable characters and redundant whitespace."""
    printable = "".join(char for char in name if char.isprintable() or char.isspace())
    return " ".join(unicodedata.normalize("NFC", printable).split())
