"""Reading Pascal VOC XML, including roLabelImg's rotated boxes: one file per image."""

import math
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from plate_det2.datasets.dataset import Annotation
from plate_det2.datasets.formats.base import LabelFormat, RawAnnotations, parse_declared_size
from plate_det2.structures.segmentation import (
    rotated_box_to_polygon,
    segmentation_to_box,
    validate_coordinates,
)
from plate_det2.utils.parsing import parse_float

_METADATA_TAGS = ("folder", "filename", "path", "source", "owner", "size", "segmented")
_GEOMETRY_TAGS = ("bndbox", "robndbox", "bbox", "box", "polygon", "xmin")


def read_voc(path: Path) -> RawAnnotations | None:
    """Read a VOC file, or return None for XML with another root element.

    Raises:
        ValueError: The file is not well-formed XML, or its size is not a number.
    """
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ValueError(f"invalid XML, or an encoding other than UTF-8 ({error})") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        return None

    # LabelImg pairs files by stem, so <filename> is often stale.
    image_names = list(filter(None, [path.name, _get_text(root, "filename")]))
    if Path(image_names[-1]).stem == path.stem:
        image_names.reverse()
    raw = RawAnnotations(LabelFormat.VOC, path, image_names)
    if _get_text(root, "size/width") and _get_text(root, "size/height"):
        raw.size = parse_declared_size(*_parse_numbers(root, "size", "width", "height"))
    for number, element in enumerate(root.iter("object"), 1):
        try:
            raw.annotations.append(_convert_object(element))
        except ValueError as error:
            raw.errors.append(f"object {number}: {error}")
    for element in root:
        if _has_geometry_outside_objects(element):
            raw.errors.append(f"expected objects in <object>, got one in <{element.tag}>")
        elif element.tag not in _METADATA_TAGS and not _is_empty(element):
            raw.has_omissions = True
    return raw


def _convert_object(element: Element) -> Annotation:
    label = _get_text(element, "name")
    if element.find("robndbox") is not None:
        x, y, width, height, angle = _parse_numbers(
            element, "robndbox", "cx", "cy", "w", "h", "angle"
        )
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        corners = _parse_numbers(element, "bndbox", "xmin", "ymin", "xmax", "ymax")
        x0, y0, x1, y1 = segmentation_to_box([corners])
        # As in Detectron2, the corners are inclusive 1-based pixel indices.
        box = (x0 - 1, y0 - 1, x1, y1)
        # CVAT stores the unrotated box, and the angle in degrees as an attribute.
        degrees = _get_text(element, "attributes/attribute[name='rotation']/value")
        angle = math.radians(parse_float(degrees or "0"))
    if not angle:
        return Annotation(label, box)
    polygons = rotated_box_to_polygon(box, angle)
    return Annotation(label, segmentation_to_box(polygons), polygons)


def _has_geometry_outside_objects(element: Element) -> bool:
    unvisited = [element]
    while unvisited:
        if (descendant := unvisited.pop()).tag in _GEOMETRY_TAGS:
            return True
        if descendant.tag != "object":
            unvisited.extend(descendant)
    return False


def _is_empty(element: Element) -> bool:
    return not (len(element) or element.attrib or (element.text or "").strip())


def _get_text(element: Element, xpath: str) -> str:
    return (element.findtext(xpath) or "").strip()


def _parse_numbers(element: Element, parent_tag: str, *tags: str) -> list[float]:
    values = []
    for tag in tags:
        text = _get_text(element, f"{parent_tag}/{tag}")
        try:
            values.append(parse_float(text))
        except ValueError:
            raise ValueError(f"expected a number in {parent_tag}/{tag}, got {text!r}") from None
    validate_coordinates(values)
    return values
