"""Reading labelme JSON: one file per image."""

import base64
import io
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from plate_det2.datasets.dataset import Annotation
from plate_det2.datasets.diagnostics import Diagnostics, IssueType
from plate_det2.datasets.formats.base import (
    LabelFormat,
    LabelModel,
    RawAnnotations,
    format_error,
    parse_declared_size,
)
from plate_det2.datasets.prelabels import DIGEST_KEY, REVIEWED_FLAG, compute_shapes_digest
from plate_det2.structures.segmentation import (
    Segmentation,
    box_to_polygon,
    decode_mask,
    ellipse_to_polygon,
    encode_mask,
    segmentation_to_box,
    validate_coordinates,
)
from plate_det2.utils.size_limits import check_pixel_count

_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation")


class _Shape(LabelModel):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: str | None = None
    mask: str | None = None


class _Document(BaseModel):
    shapes: list[Any]
    flags: dict[str, Any] | None = None
    image_path: str | None = Field(default=None, alias="imagePath")
    image_data: str | None = Field(default=None, alias="imageData")
    width: int | None = Field(default=None, alias="imageWidth", ge=0)
    height: int | None = Field(default=None, alias="imageHeight", ge=0)
    digest: str | None = Field(default=None, validation_alias=DIGEST_KEY)


def is_labelme(content: object) -> bool:
    """Return whether parsed JSON has one of labelme's keys."""
    return isinstance(content, dict) and ("shapes" in content or "imagePath" in content)


def read_labelme(path: Path, content: object, diagnostics: Diagnostics) -> RawAnnotations:
    """Convert the parsed JSON of a labelme file. Raises ValueError if its structure is invalid."""
    document = _Document.model_validate(content)
    raw = RawAnnotations(
        LabelFormat.LABELME,
        path,
        _list_image_names(path, document),
        size=parse_declared_size(document.width, document.height),
        image_data=document.image_data,
    )
    shapes = []
    objects: dict[tuple[str, str | int], tuple[str, list[Segmentation]]] = {}
    for number, item in enumerate(document.shapes, 1):
        try:
            shapes.append(shape := _Shape.model_validate(item))
            part = _convert_shape(shape, raw.size)
        except (ValueError, OSError) as error:
            raw.errors.append(f"shape {number}: {format_error(error)}")
            continue
        if part is None:
            diagnostics.add(IssueType.NO_AREA, path)
            raw.has_omissions = True
        else:
            key = shape.label.strip().casefold(), shape.group_id or number
            objects.setdefault(key, (shape.label, []))[1].append(part)
    for label, parts in objects.values():
        segmentation = _merge_parts(parts)
        raw.annotations.append(Annotation(label, segmentation_to_box(segmentation), segmentation))

    if document.digest and not (document.flags or {}).get(REVIEWED_FLAG):
        digest = compute_shapes_digest((shape.label, shape.points) for shape in shapes)
        raw.is_unreviewed = digest == document.digest
    return raw


def _list_image_names(path: Path, document: _Document) -> list[str]:
    image_path = document.image_path
    if image_path and PureWindowsPath(image_path).stem == path.stem:
        return [image_path, path.name]
    # After a bulk rename, imagePath is stale and may name another image.
    return [path.name, image_path] if image_path and not document.image_data else [path.name]


def _convert_shape(shape: _Shape, size: tuple[int, int] | None) -> Segmentation | None:
    """Return the segmentation of `shape`, or None if it encloses no area."""
    shape_type = (shape.shape_type or "polygon").lower()
    coordinates = [value for point in shape.points for value in point]
    validate_coordinates(coordinates)
    if shape_type in _TYPES_WITHOUT_AREA:
        return None
    if shape_type in _POLYGON_TYPES:
        return [coordinates] if len(set(shape.points)) >= 3 else None
    if shape_type not in ("rectangle", "circle", "mask"):
        raise ValueError(f"unknown shape_type {shape_type!r}")
    if len(shape.points) < 2:
        raise ValueError(f"a {shape_type} needs two points, got {len(shape.points)}")
    if shape_type == "rectangle":
        return box_to_polygon(segmentation_to_box([coordinates]))
    if shape_type == "circle":
        radius = np.hypot(*np.subtract(shape.points[1], shape.points[0]))
        return ellipse_to_polygon(shape.points[0], (radius, radius))
    return _convert_mask(shape, coordinates, size)


def _convert_mask(
    shape: _Shape, corners: list[float], size: tuple[int, int] | None
) -> Segmentation:
    if not shape.mask or not size:
        raise ValueError("a mask shape needs the keys mask, imageWidth and imageHeight")
    check_pixel_count(*size)
    left, top, _, _ = segmentation_to_box([corners])
    canvas = Image.new("L", size)
    with Image.open(io.BytesIO(base64.b64decode(shape.mask)), formats=["PNG"]) as patch:
        canvas.paste(patch.convert("L"), (int(left), int(top)))
    return encode_mask(np.asarray(canvas) > 0)


def _merge_parts(parts: list[Segmentation]) -> Segmentation:
    masks = [part for part in parts if isinstance(part, dict)]
    if not masks:
        return [polygon for part in parts if isinstance(part, list) for polygon in part]
    return encode_mask(np.any([decode_mask(part, *masks[0]["size"]) for part in parts], axis=0))
