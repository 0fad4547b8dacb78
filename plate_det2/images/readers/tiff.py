"""TIFF files. Those that `write_tiff` writes keep an image's metadata as JSON."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from plate_det2.errors import InputError
from plate_det2.images.camera import CameraSettings
from plate_det2.images.image import ImageKind, TemperatureScale, ThermalImage
from plate_det2.images.readers.base import Header, ImageReader
from plate_det2.images.readers.exif import (
    apply_exif_orientation,
    get_oriented_size,
    parse_capture_time,
)
from plate_det2.utils.size_limits import check_pixel_count

TIFF_SUFFIXES = (".tif", ".tiff")
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NO_DATA_TAG = "GDAL_NODATA"  # Marks the border of an orthomosaic.


class TiffReader(ImageReader):
    """Reads a single-frame TIFF or BigTIFF with any compression that imagecodecs decodes."""

    def probe(self, path: Path, signature: bytes) -> bool:
        """Match the TIFF signatures of both byte orders."""
        return signature.startswith(_SIGNATURES)

    def read_header(self, path: Path) -> Header:
        """Read the size of the first page."""
        with tifffile.TiffFile(path) as tiff:
            page = _get_single_page(tiff)
            size = (page.imagewidth, page.imagelength)
            return Header(get_oriented_size(size, _get_orientation(page)))

    def read(self, path: Path) -> ThermalImage:
        """Decode the first page, with its no-data value and capture time."""
        with tifffile.TiffFile(path) as tiff:
            page = _get_single_page(tiff)
            image = _build_image(_decode_pixels(page), page)
            tags = {"DateTime": page.tags.valueof("DateTime"), **page.tags.valueof("ExifTag", {})}
            metadata = (tiff.shaped_metadata or [{}])[0]
        return _apply_metadata(replace(image, captured_at=parse_capture_time(tags)), metadata)


def write_tiff(path: Path, image: ThermalImage) -> None:
    """Write `image` losslessly, with its unit, capture time, camera settings and saturation."""
    metadata: dict[str, Any] = {
        "unit": "celsius" if image.kind is ImageKind.CELSIUS else None,
        "captured_at": image.captured_at.isoformat() if image.captured_at else None,
        "emissivity": image.emissivity,
        "camera": image.camera.model_dump(exclude_none=True) if image.camera else None,
    }
    if image.saturated is not None and image.saturated.any():
        # The row-major indices at which the mask changes its value, starting from False.
        changes = np.diff(image.saturated.ravel(), prepend=False)
        metadata["saturated_runs"] = np.flatnonzero(changes).tolist()
    pixels = image.pixels[..., ::-1] if image.kind is ImageKind.COLOR else image.pixels
    tifffile.imwrite(
        path, pixels, metadata={key: value for key, value in metadata.items() if value is not None}
    )


def _get_single_page(tiff: tifffile.TiffFile) -> tifffile.TiffPage:
    page = tiff.pages.first
    check_pixel_count(page.imagewidth, page.imagelength)
    if page.imagedepth > 1 or page.samplesperpixel > 4 or _has_second_frame(tiff):
        raise InputError("it holds several frames. Save each as a separate file")
    return page


def _has_second_frame(tiff: tifffile.TiffFile) -> bool:
    """Return whether the file has more full-size data than its first page. Thumbnails are not."""
    first_page = tiff.pages.first
    return tiff.series[0].size > first_page.size or any(
        (series.shape, series.dtype) == (first_page.shape, first_page.dtype)
        for series in tiff.series[1:]
    )


def _get_orientation(page: tifffile.TiffPage) -> int:
    return page.tags.valueof("Orientation", 1)


def _decode_pixels(page: tifffile.TiffPage) -> np.ndarray:
    """Return oriented (H, W) values, or (H, W, C) with the color channels in BGR order."""
    pixels = page.asarray()
    if page.axes == "SYX":
        pixels = np.moveaxis(pixels, 0, -1)
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        indices = pixels if pixels.ndim == 2 else pixels[..., 0]
        # A 16-bit index is a measurement with a display palette, as ImageJ writes it.
        if page.bitspersample <= 8:
            pixels = (page.colormap.T >> 8).astype(np.uint8)[indices.astype(np.uint8)]
    elif page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype == np.uint8:
        pixels = ~pixels  # Deeper values are measurements, whatever their display polarity.
    elif page.photometric in (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB):
        raise InputError(f"its color space is {PHOTOMETRIC(page.photometric).name}. Save it as RGB")
    pixels = apply_exif_orientation(pixels, _get_orientation(page))
    return pixels[..., 2::-1] if pixels.ndim == 3 and pixels.shape[2] in (3, 4) else pixels


def _build_image(pixels: np.ndarray, page: tifffile.TiffPage) -> ThermalImage:
    """Wrap `pixels`, with NaN for the no-data value. An 8-bit image cannot have missing pixels."""
    has_no_data_value = _NO_DATA_TAG in page.tags and pixels.dtype != np.uint8
    if not (has_no_data_value and (is_missing := pixels == page.nodata).any()):
        return ThermalImage.from_array(pixels)
    image = ThermalImage.from_array(np.where(is_missing, np.nan, pixels))
    if pixels.dtype.kind == "f" or pixels.ndim == 3:
        return image
    is_over_range = (pixels == np.iinfo(pixels.dtype).max) & ~is_missing
    return replace(image, saturated=image.saturated | is_over_range)


def _apply_metadata(image: ThermalImage, metadata: dict[str, Any]) -> ThermalImage:
    if metadata.get("unit") == "celsius":
        image = image.apply_scale(TemperatureScale(unit="celsius"))
    if captured_at := metadata.get("captured_at"):
        image = replace(image, captured_at=datetime.fromisoformat(captured_at))
    # Other programs also write JSON with tifffile, and may use the key "camera" for a name.
    if isinstance(camera := metadata.get("camera"), dict):
        fields = {name: camera.get(name) for name in CameraSettings.model_fields}
        image = replace(image, camera=CameraSettings.model_validate(fields))
    if indices := metadata.get("saturated_runs"):
        changes = np.zeros(image.pixels.shape[:2], bool)
        changes.flat[indices] = True
        saturated = np.logical_xor.accumulate(changes.ravel()).reshape(changes.shape)
        image = replace(image, saturated=saturated)
    return replace(image, emissivity=metadata.get("emissivity"))
