"""JPEG, PNG, BMP, WebP and PGM files."""

import mmap
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from plate_det2.errors import InputError
from plate_det2.images.image import ThermalImage
from plate_det2.images.readers.base import Header, ImageReader
from plate_det2.images.readers.exif import (
    apply_exif_orientation,
    get_oriented_size,
    is_transposing,
    parse_capture_time,
    parse_timestamp,
)
from plate_det2.utils.size_limits import check_pixel_count

JPEG_SIGNATURE = b"\xff\xd8\xff"
_SIGNATURE = re.compile(JPEG_SIGNATURE + rb"|\x89PNG|BM|RIFF....WEBP|P[1-6f]\s", re.DOTALL)
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "PPM")
_PNG_BIT_DEPTH_OFFSET = 24
# The block that HIKMICRO cameras append: a tag, 8 bytes, and a 32-bit width and height.
_HIKMICRO_BLOCK = re.compile(rb"HDRI.{8}..\0\0..\0\0", re.DOTALL)

# Pillow warns from 89 megapixels, which is below the limit that `check_pixel_count` enforces.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class StandardReader(ImageReader):
    """Reads the formats that any viewer opens, including undecodable radiometric JPEGs."""

    def probe(self, path: Path, signature: bytes) -> bool:
        """Match the signature of one of the formats."""
        return _SIGNATURE.match(signature) is not None

    def read_header(self, path: Path) -> Header:
        """Read the size and the EXIF orientation."""
        with open_pillow_image(path) as file:
            orientation = get_exif_orientation(file)
            size = get_oriented_size(file.size, orientation)
            return Header(size, is_transposed=is_transposing(orientation))

    def read(self, path: Path) -> ThermalImage:
        """Decode 8-bit gray, 8-bit color or 16-bit counts."""
        with open_pillow_image(path) as file:
            orientation, captured_at = get_exif_orientation(file), get_capture_time(file)
            is_jpeg = file.format in ("JPEG", "MPO")
            undecoded_format = _identify_radiometric_jpeg(file, path) if is_jpeg else None
            if not is_jpeg and getattr(file, "is_animated", False):
                raise InputError("it holds several frames. Save each as a separate file")
            if _is_multichannel_16_bit_png(file, path):
                pixels = _decode_with_opencv(path)
            else:
                pixels = convert_to_array(file)
        image = ThermalImage.from_array(apply_exif_orientation(pixels, orientation))
        return replace(image, captured_at=captured_at, undecoded_format=undecoded_format)


@contextmanager
def open_pillow_image(source: Path | BinaryIO) -> Iterator[ImageFile]:
    """Parse the header of an image file, and check the pixel limit."""
    with Image.open(source, formats=_PILLOW_FORMATS) as file:
        check_pixel_count(*file.size)
        yield file


def get_exif_orientation(file: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8."""
    return _get_exif(file).get(ExifTags.Base.Orientation, 1)


def get_capture_time(file: Image.Image) -> datetime | None:
    """Return the time in the EXIF tags, or in a PNG's "Creation Time" text."""
    exif = _get_exif(file)
    tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    tags_by_name = {ExifTags.TAGS.get(code, ""): value for code, value in tags.items()}
    return parse_capture_time(tags_by_name) or parse_timestamp(file.info.get("Creation Time", ""))


def get_jpeg_segments(file: Image.Image, marker: str) -> list[bytes]:
    """Return the payloads of a JPEG's application segments with a `marker` such as "APP1"."""
    return [payload for name, payload in getattr(file, "applist", ()) if name == marker]


def convert_to_array(file: Image.Image) -> np.ndarray:
    """Decode a single-channel image as (H, W), and any other as (H, W, 3) BGR."""
    if file.mode in ("L", "F") or file.mode.startswith("I"):
        return np.array(file)
    if file.mode == "P":
        file = file.convert("RGBA")  # Pillow warns if a palette's transparency is dropped directly.
    rgb = file if file.mode == "RGB" else file.convert("RGB")
    return cv2.cvtColor(np.asarray(rgb), cv2.COLOR_RGB2BGR)


def _get_exif(file: Image.Image) -> Image.Exif:
    # For a PNG without EXIF in its header, getexif() would decode the whole image.
    return file.getexif() if "exif" in file.info else Image.Exif()


def _identify_radiometric_jpeg(file: Image.Image, path: Path) -> str | None:
    """Return the name of the proprietary format that holds this JPEG's temperatures, if any."""
    if any(payload[4:9] == b"IJPEG" for payload in get_jpeg_segments(file, "APP2")):
        return "InfiRay IJPEG"
    # DJI stores a 16-bit frame of at least 160x120 in APP3, and its parameters in APP4.
    frame_byte_count = sum(map(len, get_jpeg_segments(file, "APP3")))
    if frame_byte_count >= 2 * 160 * 120 and get_jpeg_segments(file, "APP4"):
        return "DJI R-JPEG"
    manufacturer = str(_get_exif(file).get(ExifTags.Base.Make, "")).casefold()
    if re.search(r"\bguide", manufacturer):
        return "Guide radiometric JPEG"
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        has_hikmicro_block = _HIKMICRO_BLOCK.search(data) is not None
    return "HIKMICRO radiometric JPEG" if has_hikmicro_block or "hikmicro" in manufacturer else None


def _is_multichannel_16_bit_png(file: Image.Image, path: Path) -> bool:
    """Return whether Pillow would reduce the file's channels to 8 bits."""
    if file.format != "PNG" or not file.mode.startswith("RGB"):
        return False
    with path.open("rb") as stream:
        return stream.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16


def _decode_with_opencv(path: Path) -> np.ndarray:
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise InputError("the file is damaged")
    return pixels
