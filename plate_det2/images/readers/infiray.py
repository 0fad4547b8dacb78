"""InfiRay IRG files, which several other brands also write."""

import struct
from dataclasses import replace
from pathlib import Path

import infiray_irg
import numpy as np

from plate_det2.images.image import ThermalImage, check_plausible_temperatures
from plate_det2.images.readers.base import Header, ImageReader
from plate_det2.images.readers.standard import convert_to_array
from plate_det2.utils.size_limits import check_pixel_count

_SIGNATURES = (b"\xca\xac", b"\xba\xab", b"\x04\xa0")
_HEADER = struct.Struct("<4xIHH18xI")  # Pixel count, height, width and emissivity * 10,000.


class InfiRayReader(ImageReader):
    """Reads the temperatures that the camera computed."""

    def probe(self, path: Path, signature: bytes) -> bool:
        """Match a signature, and a pixel count that equals the width times the height."""
        if len(signature) < _HEADER.size or not signature.startswith(_SIGNATURES):
            return False
        pixel_count, height, width, _ = _HEADER.unpack_from(signature)
        return pixel_count == width * height

    def read_header(self, path: Path) -> Header:
        """Read the size."""
        return Header(_parse_header(path)[0])

    def read(self, path: Path) -> ThermalImage:
        """Decode the temperatures and the emissivity."""
        _, emissivity = _parse_header(path)
        _, celsius, _ = infiray_irg.load(path.read_bytes())
        check_plausible_temperatures(celsius, "the camera's calibration")
        image = ThermalImage.from_celsius(celsius)
        return replace(image, emissivity=emissivity if 0 < emissivity <= 1 else None)

    def read_visible_image(self, path: Path) -> np.ndarray | None:
        """Decode the photo that follows the temperatures."""
        _parse_header(path)
        _, _, photo = infiray_irg.load(path.read_bytes())
        if photo is None:
            return None
        check_pixel_count(*photo.size)
        return convert_to_array(photo.convert("RGB"))


def _parse_header(path: Path) -> tuple[tuple[int, int], float]:
    """Return the (width, height) and the emissivity, after checking the pixel limit."""
    with path.open("rb") as file:
        _, height, width, emissivity = _HEADER.unpack(file.read(_HEADER.size))
    check_pixel_count(width, height)
    return (width, height), emissivity / 10_000
