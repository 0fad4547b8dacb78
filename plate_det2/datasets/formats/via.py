"""Reading the JSON exports and projects of VGG Image Annotator (VIA) 1 and 2."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, TypeAdapter

from plate_det2.datasets.dataset import Annotation
from plate_det2.datasets.diagnostics import Diagnostics, IssueType
from plate_det2.datasets.formats.base import (
    LabelFile,
    LabelFormat,
    LabelModel,
    RawAnnotations,
    format_error,
    format_keys,
)
from plate_det2.structures.segmentation import (
    Polygons,
    box_to_polygon,
    ellipse_to_polygon,
    segmentation_to_box,
    validate_coordinates,
)

_PROJECT_IMAGES_KEY = "_via_img_metadata"
_DEFAULT_CLASS_NAME = "object"
_CLASS_ATTRIBUTE_PATTERN = re.compile(r"(class(es)?|labels?|category)([ _]?name)?", re.IGNORECASE)
# A polyline is closed if the gap between its endpoints is at most this fraction of its length.
_MAX_CLOSING_GAP_FRACTION = 0.1


class _Point(LabelModel):
    name: Literal["point"]

    def to_polygons(self) -> Polygons | None:
        return None


class _Rectangle(LabelModel):
    name: Literal["rect"]
    x: float
    y: float
    width: float
    height: float

    def to_polygons(self) -> Polygons | None:
        corners = [self.x, self.y, self.x + self.width, self.y + self.height]
        validate_coordinates(corners)
        return box_to_polygon(segmentation_to_box([corners]))


class _Circle(LabelModel):
    name: Literal["circle"]
    cx: float
    cy: float
    r: float

    def to_polygons(self) -> Polygons | None:
        validate_coordinates([self.cx, self.cy, self.r])
        return ellipse_to_polygon((self.cx, self.cy), (self.r, self.r))


class _Ellipse(LabelModel):
    name: Literal["ellipse"]
    cx: float
    cy: float
    rx: float
    ry: float
    theta: float = 0

    def to_polygons(self) -> Polygons | None:
        validate_coordinates([self.cx, self.cy, self.rx, self.ry])
        return ellipse_to_polygon((self.cx, self.cy), (self.rx, self.ry), self.theta)


class _Polygon(LabelModel):
    name: Literal["polygon", "polyline"]
    all_points_x: list[float]
    all_points_y: list[float]

    def to_polygons(self) -> Polygons | None:
        xs, ys = self.all_points_x, self.all_points_y
        if len(xs) != len(ys):
            raise ValueError(f"all_points_x has {len(xs)} values, but all_points_y has {len(ys)}")
        validate_coordinates(xs + ys)
        points = np.column_stack([xs, ys])
        if len(np.unique(points, axis=0)) < 3:
            return None
        length = np.linalg.norm(np.diff(points, axis=0), axis=1).sum()
        gap = np.linalg.norm(points[-1] - points[0])
        is_closed = self.name == "polygon" or gap <= _MAX_CLOSING_GAP_FRACTION * length
        return [points.ravel().tolist()] if is_closed else None


class _Region(LabelModel):
    shape_attributes: Annotated[
        _Point | _Rectangle | _Circle | _Ellipse | _Polygon, Field(discriminator="name")
    ]
    # The value of a checkbox attribute maps each option to whether it is checked.
    region_attributes: dict[str, str | dict[str, bool] | None]

    def get_values(self, attribute: str) -> list[str]:
        value = self.region_attributes.get(attribute) or ""
        if isinstance(value, dict):
            return [option for option, is_checked in value.items() if is_checked]
        return [value] if value.strip() else []


class _Image(LabelModel):
    filename: str
    regions: list[Any] | dict[str, Any]  # VIA 1 keys the regions by their index.


_IMAGES_ADAPTER = TypeAdapter(dict[str, _Image])


def is_via(content: object) -> bool:
    """Return whether parsed JSON is a VIA project or export."""
    return isinstance(content, dict) and (
        _PROJECT_IMAGES_KEY in content
        or any(
            isinstance(value, dict) and ("regions" in value or "file_attributes" in value)
            for value in content.values()
        )
    )


def read_via(
    path: Path, content: Any, diagnostics: Diagnostics, class_attribute: str | None = None
) -> LabelFile:
    """Convert the parsed JSON of a VIA file.

    Args:
        path: The label file.
        content: Its parsed JSON, for which `is_via` is true.
        diagnostics: Receives the regions that enclose no area.
        class_attribute: The region attribute that holds the class. Defaults to the only attribute
            with values, or else to the only one that is named like "class", "label" or "category".

    Raises:
        ValueError: The structure is invalid, or the class attribute is ambiguous.
    """
    images = _IMAGES_ADAPTER.validate_python(content.get(_PROJECT_IMAGES_KEY, content)).values()
    is_image_list = not any(image.regions for image in images)
    label_file = LabelFile()
    regions: list[tuple[RawAnnotations, int, _Region, Polygons]] = []
    for image in images:
        raw = RawAnnotations(LabelFormat.VIA, path, [image.filename], is_image_list=is_image_list)
        label_file.images.append(raw)
        items = image.regions.values() if isinstance(image.regions, dict) else image.regions
        for number, item in enumerate(items, 1):
            try:
                region = _Region.model_validate(item)
                polygons = region.shape_attributes.to_polygons()
            except ValueError as error:
                raw.errors.append(f"region {number}: {format_error(error)}")
                continue
            if polygons:
                regions.append((raw, number, region, polygons))
            else:
                diagnostics.add(IssueType.NO_AREA, raw)
                raw.has_omissions = True
    if not regions:
        return label_file

    attribute = _select_class_attribute([region for _, _, region, _ in regions], class_attribute)
    if attribute is None:
        diagnostics.add(IssueType.DEFAULT_CLASS, path)
    for raw, number, region, polygons in regions:
        labels = [_DEFAULT_CLASS_NAME] if attribute is None else region.get_values(attribute)
        if len(labels) == 1:
            raw.annotations.append(Annotation(labels[0], segmentation_to_box(polygons), polygons))
        else:
            raw.errors.append(
                f"region {number}: expected one class in the attribute {attribute!r}, got {labels}"
            )
    return label_file


def _select_class_attribute(regions: list[_Region], requested: str | None) -> str | None:
    """Return the attribute that holds the class, or None if the regions have no attributes."""
    defined = sorted({name for region in regions for name in region.region_attributes})
    if requested is not None:
        if requested not in defined:
            raise ValueError(
                f"--class-attribute is {requested!r}, but the region attributes are: "
                f"{format_keys(defined)}"
            )
        return requested
    used = [name for name in defined if any(region.get_values(name) for region in regions)]
    candidates = list(filter(_CLASS_ATTRIBUTE_PATTERN.fullmatch, used)) or used or defined
    if len(candidates) > 1:
        raise ValueError(
            f"the class could be in any of the region attributes {format_keys(candidates)}. "
            "Select one with `plate-det2 import --class-attribute`"
        )
    return candidates[0] if candidates else None
