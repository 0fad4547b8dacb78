"""FLIR radiometric JPEGs, which DJI's XT, XT2 and XTR also write."""

from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import Image

from plate_det2.errors import InputError
from plate_det2.images.image import ThermalImage
from plate_det2.images.readers import fff
from plate_det2.images.readers.base import Header, ImageReader
from plate_det2.images.readers.exif import apply_exif_orientation, get_oriented_size, is_transposing
from plate_det2.images.readers.standard import (
    JPEG_SIGNATURE,
    convert_to_array,
    get_capture_time,
    get_exif_orientation,
    get_jpeg_segments,
    open_pillow_image,
)

# A segment starts with this tag, a version byte, its index and the index of the last segment.
_SEGMENT_TAG = b"FLIR\0"


class FlirJpegReader(ImageReader):
    """Reads the thermal frame in the APP1 segments, instead of the rendered JPEG image."""

    def probe(self, path: Path, signature: bytes) -> bool:
        """Match a JPEG whose FLIR segments include thermal data."""
        if not signature.startswith(JPEG_SIGNATURE):
            return False
        with open_pillow_image(path) as file:
            return fff.RAW_DATA_RECORD in _read_records(file)

    def read_header(self, path: Path) -> Header:
        """Read the sizes of the thermal frame and of the rendered image."""
        with open_pillow_image(path) as file:
            orientation = get_exif_orientation(file)
            return Header(
                get_oriented_size(fff.get_frame_size(_read_records(file)), orientation),
                get_oriented_size(file.size, orientation),
                is_transposing(orientation),
            )

    def read(self, path: Path) -> ThermalImage:
        """Compute the temperatures."""
        with open_pillow_image(path) as file:
            image = fff.decode_frame(_read_records(file), get_exif_orientation(file))
            exif_time = get_capture_time(file)
        return replace(image, captured_at=_select_capture_time(exif_time, image.captured_at))

    def read_visible_image(self, path: Path) -> np.ndarray | None:
        """Decode the photo from the camera's visible-light sensor."""
        with open_pillow_image(path) as file:
            photo = fff.decode_visible_image(_read_records(file))
            return None if photo is None else _orient_like(photo, file)


def read_rendered_image(path: Path) -> np.ndarray:
    """Decode the (H, W, 3) BGR image that a viewer displays for a radiometric JPEG."""
    with open_pillow_image(path) as file:
        return _orient_like(convert_to_array(file.convert("RGB")), file)


def _orient_like(pixels: np.ndarray, file: Image.Image) -> np.ndarray:
    return np.ascontiguousarray(apply_exif_orientation(pixels, get_exif_orientation(file)))


def _read_records(file: Image.Image) -> fff.Records:
    segments = [data for data in get_jpeg_segments(file, "APP1") if data.startswith(_SEGMENT_TAG)]
    if not segments:
        return {}
    segments.sort(key=lambda segment: segment[6])
    indices, segment_count = [segment[6] for segment in segments], segments[0][7] + 1
    if indices != list(range(segment_count)):
        raise InputError(f"it has the FLIR segments {indices}, expected 0 to {segment_count - 1}")
    return fff.read_records(b"".join(segment[8:] for segment in segments))


def _select_capture_time(exif_time: datetime | None, fff_time: datetime | None) -> datetime | None:
    """Prefer the FLIR time, which has a UTC offset, unless it contradicts the EXIF time.

    Older cameras store an offset of zero whatever their clock shows.
    """
    if exif_time is None or fff_time is None or exif_time.tzinfo is not None:
        return exif_time or fff_time
    is_consistent = abs(fff_time.replace(tzinfo=None) - exif_time) < timedelta(seconds=2)
    return fff_time if is_consistent else exif_time
