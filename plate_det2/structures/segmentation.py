"""COCO segmentations: polygons and run-length encoded (RLE) masks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from plate_det2.utils.size_limits import check_pixel_count

Box = tuple[float, float, float, float]  # XYXY.
Polygons = list[list[float]]  # Each polygon is [x0, y0, x1, y1, ...].
Rle = dict[str, Any]
Segmentation = Polygons | Rle

_MAX_COORDINATE = 1e7
_ELLIPSE_VERTEX_COUNT = 48


def encode_mask(mask: np.ndarray) -> Rle:
    """Encode an (H, W) bool mask as compressed, JSON-serializable RLE."""
    return _make_serializable(coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8)))


def decode_mask(segmentation: Segmentation, height: int, width: int) -> np.ndarray:
    """Rasterize polygons or RLE to a (height, width) bool mask."""
    if not segmentation:
        return np.zeros((height, width), bool)
    return coco_mask.decode(_convert_to_rle(segmentation, height, width)).astype(bool, order="C")


def compute_area(segmentation: Segmentation, height: int, width: int) -> float:
    """Count the pixels of `segmentation` in an image of the given size."""
    return float(coco_mask.area(_convert_to_rle(segmentation, height, width)))


def segmentation_to_box(segmentation: Segmentation) -> Box:
    """Return the XYXY bounding box of polygons or compressed RLE."""
    if isinstance(segmentation, dict):
        x, y, width, height = coco_mask.toBbox(segmentation).tolist()
        return x, y, x + width, y + height
    xs = [x for polygon in segmentation for x in polygon[0::2]]
    ys = [y for polygon in segmentation for y in polygon[1::2]]
    return min(xs), min(ys), max(xs), max(ys)


def box_to_polygon(box: Box) -> Polygons:
    """Return an XYXY box as one polygon, clockwise from its top left corner."""
    x0, y0, x1, y1 = box
    return [[x0, y0, x1, y0, x1, y1, x0, y1]]


def rotated_box_to_polygon(box: Box, angle: float) -> Polygons:
    """Rotate an XYXY box clockwise about its center by `angle` radians."""
    corners = np.reshape(box_to_polygon(box), (4, 2))
    center = corners.mean(axis=0)
    return _rotate_and_translate(corners - center, angle, center)


def ellipse_to_polygon(
    center: tuple[float, float], radii: tuple[float, float], angle: float = 0
) -> Polygons:
    """Approximate an ellipse with x and y `radii`, rotated clockwise by `angle` radians."""
    phases = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    points = np.column_stack([np.cos(phases), np.sin(phases)]) * radii
    return _rotate_and_translate(points, angle, np.array(center))


def _rotate_and_translate(points: np.ndarray, angle: float, offset: np.ndarray) -> Polygons:
    validate_coordinates([angle])
    sin, cos = np.sin(angle), np.cos(angle)
    return [(points @ [[cos, sin], [-sin, cos]] + offset).round(3).ravel().tolist()]


def is_non_rectangular(segmentation: Segmentation | None) -> bool:
    """Return whether `segmentation` is present and is not just an axis-aligned rectangle."""
    if not segmentation or isinstance(segmentation, dict):
        return bool(segmentation)
    vertices = set(zip(segmentation[0][0::2], segmentation[0][1::2], strict=True))
    distinct_counts = [len(set(axis)) for axis in zip(*vertices, strict=True)]
    return len(segmentation) > 1 or len(vertices) != 4 or distinct_counts != [2, 2]


def validate_coordinates(coordinates: Iterable[float]) -> None:
    """Raise ValueError for a coordinate that is NaN, infinite or too large to rasterize."""
    for value in coordinates:
        if not abs(value) < _MAX_COORDINATE:
            raise ValueError(
                f"expected a coordinate of magnitude below {_MAX_COORDINATE:g}, got {value}"
            )


def validate_rle(rle: Rle) -> Rle:
    """Validate untrusted RLE, which pycocotools would use without bounds checks.

    Args:
        rle: `size` is (height, width), and `counts` is a list or a compressed string.

    Returns:
        The mask as compressed RLE.
    """
    height, width = rle["size"]
    check_pixel_count(width, height)
    run_lengths = _decode_run_lengths(rle["counts"])
    if min(height - 1, width - 1, *run_lengths) < 0 or sum(run_lengths) != height * width:
        raise ValueError(f"the RLE counts do not describe a mask of size {width}x{height}")
    return _convert_to_rle({"size": [height, width], "counts": run_lengths}, height, width)


def clip_polygons(polygons: Polygons, width: int, height: int) -> Polygons:
    """Clip polygons to the image. Unlike clamping the vertices, this preserves edge slopes."""
    clipped_polygons = []
    for polygon in polygons:
        points = np.reshape(polygon, (-1, 2)).astype(float)
        for axis, limit, sign in ((0, 0, 1), (1, 0, 1), (0, width, -1), (1, height, -1)):
            points = _clip_to_half_plane(points, sign * (points[:, axis] - limit))
        if len(points) >= 3:
            clipped_polygons.append(points.clip(0, (width, height)).ravel().tolist())
    return clipped_polygons


def _clip_to_half_plane(points: np.ndarray, signed_distances: np.ndarray) -> np.ndarray:
    """Apply one Sutherland-Hodgman step, which keeps the side with non-negative distances."""
    vertices = []
    for index, point in enumerate(points):
        previous, current = signed_distances[index - 1], signed_distances[index]
        if min(previous, current) < 0 < max(previous, current):
            vertices.append(point + (points[index - 1] - point) * (current / (current - previous)))
        if current >= 0:
            vertices.append(point)
    return np.reshape(vertices, (-1, 2))


def _make_serializable(rle: Rle) -> Rle:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode("ascii")}


def _convert_to_rle(segmentation: Segmentation, height: int, width: int) -> Rle:
    if isinstance(segmentation, list):
        parts = coco_mask.frPyObjects(segmentation, height, width)
        return _make_serializable(coco_mask.merge(parts))
    if isinstance(segmentation["counts"], list):
        return _make_serializable(coco_mask.frPyObjects(segmentation, height, width))
    return segmentation


def _decode_run_lengths(counts: list[int] | str) -> list[int]:
    """Decode compressed RLE counts. pycocotools does not expose the run lengths."""
    if isinstance(counts, list):
        return counts
    run_lengths: list[int] = []
    value = shift = 0
    for character in counts.encode():
        bits = character - 48
        value |= (bits & 0x1F) << shift
        shift += 5
        if not bits & 0x20:
            value -= (1 << shift) if bits & 0x10 else 0
            run_lengths.append(value + (run_lengths[-2] if len(run_lengths) > 2 else 0))
            value = shift = 0
    return run_lengths
