"""Thumbnails of the inspected images, for reports."""

from dataclasses import dataclass

import cv2
import numpy as np
from pydantic import with_config

from plate_det2.images import ImageKind, ThermalImage, render_preview
from plate_det2.images.previews import apply_palette

MAX_SIDE_PIXELS = 720
JPEG_QUALITY = 75
# With a narrower palette range, a mild fault would be as bright as a severe one.
MIN_SPAN_KELVIN = 25


@with_config(ser_json_bytes="base64", val_json_bytes="base64")
@dataclass(frozen=True, slots=True)
class Thumbnail:
    """An image in false color, encoded as JPEG.

    Attributes:
        size: The width and height of the source image, before it is transposed or mirrored.
        value_range: The values at the limits of the palette, in `unit`. None for an 8-bit image.
    """

    size: tuple[int, int]
    is_transposed: bool
    is_mirrored: bool
    value_range: tuple[float, float] | None
    unit: str
    jpeg: bytes

    @property
    def display_size(self) -> tuple[int, int]:
        """The width and height after transposition."""
        return self.size[::-1] if self.is_transposed else self.size

    def get_css_box(self, x1: float, y1: float, x2: float, y2: float) -> dict[str, float]:
        """Map a box in source pixels to CSS left, top, width and height, in percent."""
        corners = np.array([[x1, y1], [x2, y2]]) * 100 / self.size
        (left, top), (right, bottom) = corners[:, ::-1] if self.is_transposed else corners
        box = (100 - right if self.is_mirrored else left), top, right - left, bottom - top
        return dict(zip(("left", "top", "width", "height"), np.round(box, 2).tolist(), strict=True))


def render_thumbnail(
    image: ThermalImage, transpose: bool = False, mirror: bool = False, long_side: int | None = None
) -> Thumbnail:
    """Render and encode `image`.

    Args:
        image: An image whose dead pixels are corrected.
        transpose: Swap the axes.
        mirror: Flip left and right, after any transposition.
        long_side: The length to resize to, in pixels. By default, only an image over
            `MAX_SIDE_PIXELS` is resized.
    """
    scale = (long_side or min(MAX_SIDE_PIXELS, max(image.size))) / max(image.size)
    size = [max(1, round(side * scale)) for side in image.size]
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    if image.kind.is_8_bit:
        value_range = None
        preview = cv2.resize(render_preview(image), size, interpolation=interpolation)
    else:
        low, high = np.floor(np.quantile(image.pixels[::4, ::4], 0.02)), np.ceil(image.pixels.max())
        min_span = MIN_SPAN_KELVIN if image.kind is ImageKind.CELSIUS else 1
        value_range = float(low), max(float(high), float(low) + min_span)
        values = image.pixels.astype(np.float32, copy=False)
        preview = apply_palette(cv2.resize(values, size, interpolation=interpolation), *value_range)
    preview = cv2.transpose(preview) if transpose else preview
    preview = cv2.flip(preview, 1) if mirror else preview
    jpeg = cv2.imencode(".jpg", preview, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()
    unit = "°C" if image.kind is ImageKind.CELSIUS else "counts"
    return Thumbnail(image.size, transpose, mirror, value_range, unit, jpeg)


def get_palette_colors(count: int = 16) -> list[str]:
    """Return `count` CSS colors of the preview palette, from cold to hot."""
    ramp = render_preview(
        np.linspace(0, 1, count, dtype=np.float32)[None].repeat(3, axis=0), (0, 1)
    )
    return [f"#{red:02x}{green:02x}{blue:02x}" for blue, green, red in ramp[1]]
