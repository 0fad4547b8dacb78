"""Drawing of boxes, masks and captions that stays readable for thin, adjacent objects."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.ImageFont import FreeTypeFont

Color = tuple[int, int, int]  # BGR

# Cool colors come first, because thermal palettes show the objects in warm colors.
_PALETTE: tuple[Color, ...] = (
    *((90, 255, 90), (255, 230, 40), (255, 130, 255), (60, 230, 255), (255, 160, 110)),
    *((60, 150, 255), (200, 255, 170), (170, 150, 255), (255, 255, 255), (40, 200, 170)),
    *((255, 170, 200), (180, 190, 20)),
)
BACKGROUND = (32, 32, 32)
_MIN_LONG_SIDE = 900
_MAX_OFFSET_STEPS = 24
# The package and the file of each font, in order of preference.
_FONT_FILES = (
    ("matplotlib", "mpl-data/fonts/ttf/DejaVuSans.ttf"),
    ("noto_cjk_sans_otc", "NotoSansCJK-Regular.ttc"),
)
_NONCHARACTER = "\U0010ffff"  # Every font draws its missing-glyph symbol for this.


def draw_detections(
    image: np.ndarray,
    boxes: np.ndarray | Sequence[Sequence[float]],
    captions: Sequence[str] | np.ndarray,
    classes: Sequence[str] | Sequence[int] | np.ndarray | None = None,
    masks: Iterable[np.ndarray | None] | None = None,
    long_side: int | None = None,
    class_colors: Mapping[str, Color] | None = None,
) -> np.ndarray:
    """Draw boxes, masks and captions on a copy of an image.

    Args:
        image: (H, W, 3) uint8 BGR.
        boxes: (N, 4) XYXY in the pixels of `image`.
        captions: One per box. An empty caption is not drawn.
        classes: The class name or index of each box, which selects its color.
        masks: An (H, W) bool mask, or None, per box.
        long_side: The longer side of the resized image. By default, a small image is enlarged.
        class_colors: Fixed BGR colors by class name. Other classes use the default palette.

    Returns:
        A BGR image. Captions that would overlap are moved outward, with a leader line to their
        box, and the image is padded if they need the space.
    """
    image_long_side = max(image.shape[:2])
    zoom = long_side / image_long_side if long_side else -(-_MIN_LONG_SIDE // image_long_side)
    size = [max(1, round(side * zoom)) for side in image.shape[1::-1]]
    canvas = cv2.resize(image, size, interpolation=cv2.INTER_LINEAR if zoom > 1 else cv2.INTER_AREA)
    corners = np.rint(np.reshape(boxes, (-1, 4)) * zoom).astype(int)
    colors = [
        get_class_color(name, class_colors)
        for name in ([0] * len(corners) if classes is None else classes)
    ]
    thickness = 1 + max(size) // 900

    for mask, color in zip(() if masks is None else masks, colors, strict=False):
        if mask is not None:
            _draw_mask(canvas, mask, color, thickness)
    # All black borders are drawn first, so that none covers an adjacent box.
    for x0, y0, x1, y1 in corners:
        cv2.rectangle(canvas, (x0, y0), (x1 - 1, y1 - 1), (0, 0, 0), thickness + 1)
    for (x0, y0, x1, y1), color in zip(corners, colors, strict=True):
        cv2.rectangle(canvas, (x0, y0), (x1 - 1, y1 - 1), color, thickness)

    font_size = max(12, round(max(size) / 75))
    captioned_indices = [index for index, caption in enumerate(captions) if caption]
    labels = [
        render_label(str(captions[index]), font_size, colors[index]) for index in captioned_indices
    ]
    return _draw_labels(canvas, corners[captioned_indices], labels) if labels else canvas


def get_class_color(name: str | int, class_colors: Mapping[str, Color] | None = None) -> Color:
    """Return the BGR color of a class name or index, which is the same in every image."""
    if isinstance(name, str):
        return (class_colors or {}).get(name) or _PALETTE[zlib.crc32(name.encode()) % len(_PALETTE)]
    return _PALETTE[name % len(_PALETTE)]


@lru_cache(maxsize=1024)
def render_label(text: str, size: int, color: Color) -> np.ndarray:
    """Render black `text` on a BGR rectangle of `color`."""
    text, font = select_font(text, size)
    label = Image.new("RGB", (round(font.getlength(text)) + 6, round(size * 1.35)), color)
    ImageDraw.Draw(label).text((3, label.height / 2), text, (0, 0, 0), font, anchor="lm")
    return np.asarray(label)


@lru_cache(maxsize=4096)
def select_font(text: str, size: int) -> tuple[str, FreeTypeFont]:
    """Return `text` on one line and a font for it. A character without a glyph becomes its code."""
    text = " ".join(text.split())
    for package, file_name in _FONT_FILES:
        font = _load_font(package, file_name, size)
        if all(_has_glyph(font, character) for character in text):
            return text, font
    font = _load_font(*_FONT_FILES[0], size)
    return "".join(char if _has_glyph(font, char) else f"<{ord(char):04X}>" for char in text), font


@cache
def _load_font(package: str, file_name: str, size: int) -> FreeTypeFont:
    spec = find_spec(package)  # Importing matplotlib would take longer than the drawing.
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return ImageFont.truetype(Path(spec.origin).parent / file_name, size)


@cache
def _has_glyph(font: FreeTypeFont, character: str) -> bool:
    if character.isascii():
        return True
    return bytes(font.getmask(character)) != bytes(font.getmask(_NONCHARACTER))


def _draw_mask(canvas: np.ndarray, mask: np.ndarray, color: Color, thickness: int) -> None:
    resized_mask = (cv2.resize(mask.astype(np.uint8) * 255, canvas.shape[1::-1]) > 127).view(
        np.uint8
    )
    x, y, width, height = cv2.boundingRect(resized_mask)
    patch, patch_mask = (
        array[y : y + height, x : x + width] for array in (canvas, resized_mask.view(bool))
    )
    patch[patch_mask] = patch[patch_mask] * 0.75 + np.multiply(color, 0.25)
    contours, _ = cv2.findContours(resized_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(canvas, contours, -1, color, thickness)


def _draw_labels(canvas: np.ndarray, boxes: np.ndarray, labels: list[np.ndarray]) -> np.ndarray:
    height, width = canvas.shape[:2]
    label_boxes = _layout_labels(boxes, labels, (width, height))
    left, top = np.maximum(0, -label_boxes[:, :2].min(axis=0))
    right, bottom = np.maximum(0, label_boxes[:, 2:].max(axis=0) - (width, height))
    canvas = cv2.copyMakeBorder(
        canvas, top, bottom, left, right, cv2.BORDER_CONSTANT, value=BACKGROUND
    )
    shift = np.array([left, top, left, top])
    for line, label in zip(_get_leader_lines(boxes, label_boxes) + shift, labels, strict=True):
        cv2.line(canvas, line[:2].tolist(), (line[2:] - 1).tolist(), label[0, 0].tolist(), 2)
    for (x0, y0, x1, y1), label in zip(label_boxes + shift, labels, strict=True):
        canvas[y0:y1, x0:x1] = label
    return canvas


def _layout_labels(
    boxes: np.ndarray, labels: list[np.ndarray], size: tuple[int, int]
) -> np.ndarray:
    """Return (N, 4) XYXY label boxes: the nearest that cover no label, line or object."""
    label_boxes, leader_lines = np.zeros_like(boxes), np.zeros_like(boxes)
    areas = np.maximum(1, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    # Right to left, so that a leader line passes to the left of the labels laid out before it.
    for index in np.argsort(-boxes[:, 0], kind="stable"):
        candidates = np.array(list(_iter_label_boxes(boxes[index], labels[index], size)))
        lines = _get_leader_lines(boxes[index], candidates)
        covers_label = _compute_intersection_areas(
            candidates + np.array([-1, -1, 1, 1]), label_boxes
        ).any(axis=1)
        crosses_line = _compute_intersection_areas(candidates, leader_lines).any(
            axis=1
        ) | _compute_intersection_areas(lines, label_boxes).any(axis=1)
        covers_box = (_compute_intersection_areas(candidates, boxes) / areas).max(axis=1) > 0.05
        best_index = np.argmin(
            np.arange(len(candidates)) + 8 * covers_box + 12 * crosses_line + 999 * covers_label
        )
        label_boxes[index], leader_lines[index] = candidates[best_index], lines[best_index]
    return label_boxes


def _get_leader_lines(boxes: np.ndarray, label_boxes: np.ndarray) -> np.ndarray:
    """Return the line from each label box to its object box, as a thin XYXY box."""
    start = np.clip(
        (boxes[..., :2] + boxes[..., 2:]) // 2, label_boxes[:, :2], label_boxes[:, 2:] - 1
    )
    end = np.clip(start, boxes[..., :2], boxes[..., 2:] - 1)
    return np.hstack([np.minimum(start, end), np.maximum(start, end) + 1])


def _iter_label_boxes(
    box: np.ndarray, label: np.ndarray, size: tuple[int, int]
) -> Iterator[list[int]]:
    """Yield positions at increasing distance: beside a horizontal box, else above and below."""
    x0, y0, x1, y1 = box
    height, width = label.shape[:2]
    is_horizontal = x1 - x0 > 3 * (y1 - y0) and y1 - y0 < 3 * height
    for step in range(_MAX_OFFSET_STEPS):
        if is_horizontal:
            y, gap = (y0 + y1 - height) // 2, 4 + step * (width // 2 + 2)
            corners = [(x1 + gap, y), (x0 - gap - width, y)]
        else:
            x, gap = max(0, min(x0, size[0] - width)), 1 + step * (height + 2)
            corners = [(x, y0 - gap - height), (x, y1 + gap)]
        yield from ([x, y, x + width, y + height] for x, y in corners)


def _compute_intersection_areas(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    bottom_right = np.minimum(boxes1[:, None, 2:], boxes2[:, 2:])
    top_left = np.maximum(boxes1[:, None, :2], boxes2[:, :2])
    return (bottom_right - top_left).clip(0).prod(axis=2)
