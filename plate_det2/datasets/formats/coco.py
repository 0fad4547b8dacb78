"""Reading and writing COCO JSON. Classes are matched by name, never by id."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pydantic import Field

from plate_det2.datasets.dataset import Annotation, ImageRecord
from plate_det2.datasets.diagnostics import Diagnostics, IssueType
from plate_det2.datasets.formats.base import (
    DatasetInfo,
    LabelFile,
    LabelFormat,
    LabelModel,
    RawAnnotations,
    format_error,
    format_keys,
    parse_declared_size,
)
from plate_det2.images import TemperatureScale
from plate_det2.structures.segmentation import (
    Rle,
    Segmentation,
    compute_area,
    decode_mask,
    rotated_box_to_polygon,
    segmentation_to_box,
    validate_coordinates,
    validate_rle,
)
from plate_det2.utils.file_io import atomic_write

_UNUSED_IMAGE_KEYS = ("license", "flickr_url", "coco_url")
# File name prefixes of the COCO tasks other than object detection.
_OTHER_TASK_PREFIXES = ("captions_", "labels_", "panoptic_", "person_keypoints_", "stuff_")
# A mask is one object if its largest connected component has this fraction of its area.
_MIN_SINGLE_OBJECT_FRACTION = 0.9


class _Category(LabelModel):
    id: str
    name: str
    supercategory: str | None = None


class _Image(LabelModel, extra="allow"):
    id: str
    file_name: str
    width: int | None = Field(default=None, ge=0)
    height: int | None = Field(default=None, ge=0)


class _Rle(LabelModel):
    size: tuple[int, int]
    counts: list[int] | str = Field(union_mode="left_to_right")


class _CvatAttributes(LabelModel):
    rotation: float = 0  # Degrees clockwise. `bbox` holds the unrotated box.
    occluded: Any = None  # CVAT writes this key for every shape.


class _Annotation(LabelModel):
    image_id: str
    category_id: str
    bbox: list[float] | None = None
    segmentation: list[list[float]] | list[float] | _Rle | None = None
    iscrowd: bool | None = None
    plate: int | None = Field(default=None, ge=1)
    attributes: _CvatAttributes | list[Any] | None = None


class _Document(LabelModel):
    images: list[_Image]
    annotations: list[Any]
    categories: list[_Category]
    info: Any = None


def is_coco(content: object) -> bool:
    """Return whether parsed JSON has two of COCO's three keys, in any case or in the singular."""
    keys = {"images", "image", "annotations", "annotation", "categories", "category"}
    return isinstance(content, dict) and sum(key.lower() in keys for key in content) >= 2


def is_other_coco_task(path: Path) -> bool:
    """Return whether `path` is an image list, or another task's sibling of `instances_*.json`."""
    return path.name.startswith("image_info") or any(
        path.name.startswith(prefix)
        and path.with_name("instances_" + path.name.removeprefix(prefix)).exists()
        for prefix in _OTHER_TASK_PREFIXES
    )


def read_coco(path: Path, content: object, diagnostics: Diagnostics) -> LabelFile:
    """Convert the parsed JSON of a COCO file. Raises ValueError if its structure is invalid."""
    document = _Document.model_validate(content)
    info = DatasetInfo.model_validate(document.info if isinstance(document.info, dict) else {})
    names_by_id: dict[str, str] = {}
    for category in document.categories:
        if names_by_id.setdefault(category.id, category.name) != category.name:
            raise ValueError(f"two categories have the id {category.id}")
    images_by_id: dict[str, RawAnnotations] = {}
    for image in document.images:
        if image.id in images_by_id:
            raise ValueError(f"two images have the id {image.id}")
        images_by_id[image.id] = _convert_image(path, image)

    unmatched_errors = []
    for number, item in enumerate(document.annotations, 1):
        raw = images_by_id.get(str(item.get("image_id"))) if isinstance(item, dict) else None
        try:
            annotation = _Annotation.model_validate(item)
            if raw is None:
                raise ValueError(f"no image has the id {annotation.image_id}")
            if (label := names_by_id.get(annotation.category_id)) is None:
                raise ValueError(f"no category has the id {annotation.category_id}")
            if "bbox" not in item and not annotation.segmentation:
                raise ValueError(f"expected the key 'bbox', got the keys {format_keys(item)}")
            raw.annotations.append(_convert_annotation(annotation, label, raw, diagnostics))
        except ValueError as error:
            message = f"annotation {number}: {format_error(error)}"
            if raw:
                raw.errors.append(message)
            else:
                unmatched_errors.append(f"{path}: {message}")
    for raw in images_by_id.values():
        raw.has_omissions = bool(unmatched_errors)  # Any image may be the intended one.
        raw.is_image_list = not document.annotations

    parent_names = {
        category.supercategory
        for category in document.categories
        if category.supercategory != category.name
    }
    class_names = [name for name in names_by_id.values() if name not in parent_names]
    return LabelFile(list(images_by_id.values()), class_names, info, unmatched_errors)


def _convert_image(path: Path, image: _Image) -> RawAnnotations:
    extra = {
        key: value
        for key, value in (image.model_extra or {}).items()
        if key not in _UNUSED_IMAGE_KEYS
    }
    size = parse_declared_size(image.width, image.height)
    return RawAnnotations(LabelFormat.COCO, path, [image.file_name], size=size, extra=extra)


def _convert_annotation(
    annotation: _Annotation, label: str, raw: RawAnnotations, diagnostics: Diagnostics
) -> Annotation:
    segmentation = _convert_segmentation(annotation, raw, diagnostics)
    if segmentation and not any(annotation.bbox or ()):
        box = segmentation_to_box(segmentation)
    elif annotation.bbox and len(annotation.bbox) == 4:
        validate_coordinates(annotation.bbox)
        x, y, width, height = annotation.bbox
        box = (x, y, x + width, y + height)
    else:
        raise ValueError(f"expected four numbers in the key 'bbox', got {annotation.bbox}")

    is_crowd = bool(annotation.iscrowd)
    if isinstance(attributes := annotation.attributes, _CvatAttributes):
        if not segmentation and attributes.rotation:
            segmentation = rotated_box_to_polygon(box, np.radians(attributes.rotation))
            box = segmentation_to_box(segmentation)
        # CVAT sets iscrowd on every mask that is drawn with its brush.
        is_brush_mask = is_crowd and attributes.occluded is not None
        if is_brush_mask and isinstance(segmentation, dict) and _is_single_object(segmentation):
            diagnostics.add(IssueType.BRUSH_MASK, raw)
            is_crowd = False
    return Annotation(label, box, segmentation, annotation.plate, is_crowd)


def _convert_segmentation(
    annotation: _Annotation, raw: RawAnnotations, diagnostics: Diagnostics
) -> Segmentation | None:
    declared = annotation.segmentation
    if isinstance(declared, _Rle):
        return validate_rle(declared.model_dump())
    parts: Any = [declared] if declared and isinstance(declared[0], float) else declared or []
    polygons = []
    for part in filter(None, parts):
        validate_coordinates(part)
        if len(part) % 2:
            raise ValueError(f"a polygon has an odd number of coordinates, {len(part)}")
        if len(part) < 6:
            diagnostics.add(IssueType.NO_AREA, raw)
        else:
            polygons.append(part)
    return polygons or None


def _is_single_object(rle: Rle) -> bool:
    mask = decode_mask(rle, *rle["size"]).astype(np.uint8)
    areas = cv2.connectedComponentsWithStats(mask)[2][1:, cv2.CC_STAT_AREA]
    return bool(areas.size and areas.max() >= _MIN_SINGLE_OBJECT_FRACTION * areas.sum())


def write_coco(
    directory: str | os.PathLike,
    split: str,
    images: Iterable[ImageRecord],
    class_names: Sequence[str],
    simulated: bool = False,
    grey_range: float | None = None,
    temperature_scale: TemperatureScale | None = None,
) -> None:
    """Write `directory/<split>.json` atomically.

    Args:
        directory: The dataset directory.
        split: "train", "val" or "test".
        images: Records whose paths are under `directory/<split>/`.
        class_names: The categories, which get ids from 1 in this order.
        simulated: Stored in `info`.
        grey_range: The span from black to white in kelvin. Stored in `info`.
        temperature_scale: Stored in `info`.
    """
    directory = Path(directory)
    info = DatasetInfo(
        simulated=simulated, grey_range=grey_range, temperature_scale=temperature_scale
    )
    category_ids = {name: number for number, name in enumerate(class_names, 1)}
    image_entries: list[dict[str, Any]] = []
    annotation_entries: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        name = image.path.absolute().relative_to((directory / split).absolute()).as_posix()
        entry = {"id": image_id, "file_name": name, "width": image.width, "height": image.height}
        image_entries.append(image.extra | entry)
        for annotation in image.annotations:
            ids = {
                "id": len(annotation_entries) + 1,
                "image_id": image_id,
                "category_id": category_ids[annotation.label],
            }
            annotation_entries.append(ids | _serialize_annotation(annotation, image))
    content = {
        "info": info.model_dump(exclude_defaults=True),
        "categories": [{"id": number, "name": name} for name, number in category_ids.items()],
        "images": image_entries,
        "annotations": annotation_entries,
    }
    with atomic_write(directory / f"{split}.json") as temp_path:
        # ASCII, because pycocotools opens the file with the locale's encoding.
        text = json.dumps(content, default=lambda value: value.tolist())
        temp_path.write_text(text, encoding="ascii")


def _serialize_annotation(annotation: Annotation, image: ImageRecord) -> dict[str, Any]:
    x0, y0, x1, y1 = map(float, annotation.box)
    entry: dict[str, Any] = {
        "bbox": [round(value, 3) for value in (x0, y0, x1 - x0, y1 - y0)],
        "area": round((x1 - x0) * (y1 - y0), 3),
        "iscrowd": int(annotation.is_crowd),
    }
    if annotation.segmentation:
        entry["segmentation"] = annotation.segmentation
        entry["area"] = compute_area(annotation.segmentation, image.height, image.width)
    if annotation.plate is not None:
        entry["plate"] = annotation.plate
    return entry
