"""Selection of a reader by a file's content, for training, prediction and inspection alike."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from plate_det2.errors import InputError
from plate_det2.images.image import TemperatureScale, ThermalImage
from plate_det2.images.readers.base import SIGNATURE_BYTES, Header, ImageReader
from plate_det2.images.readers.csv_matrix import CsvMatrixReader
from plate_det2.images.readers.flir import FlirJpegReader
from plate_det2.images.readers.flir_sequence import FlirSequenceReader, get_source_file
from plate_det2.images.readers.infiray import InfiRayReader
from plate_det2.images.readers.npy import NpyReader
from plate_det2.images.readers.standard import StandardReader
from plate_det2.images.readers.tiff import TIFF_SUFFIXES, TiffReader
from plate_det2.utils.size_limits import PIXEL_LIMIT_MESSAGE

# The first reader whose probe matches is used, so a specific format precedes a general one.
READERS: list[ImageReader] = [
    CsvMatrixReader(),
    NpyReader(),
    TiffReader(),
    FlirSequenceReader(),
    InfiRayReader(),
    FlirJpegReader(),
    StandardReader(),
]

# The conventional suffixes of single-image files. Label files are matched to images by these.
MATRIX_SUFFIXES = (".csv", ".tsv", ".npy")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", ".pgm", ".rjpg", ".fff", ".irg"),
    *TIFF_SUFFIXES,
    *MATRIX_SUFFIXES,
)


def read_image(path: str | os.PathLike, scale: TemperatureScale | None = None) -> ThermalImage:
    """Read an image at full precision, in its EXIF orientation.

    Args:
        path: An image file, or the path of a recording's frame from `find_images`.
        scale: Converts values without a unit to Celsius. It does not apply to an 8-bit image or
            to a file that states its unit.

    Raises:
        InputError: The file cannot be read. Names the file and the cause.
    """
    path = Path(path)
    with wrap_read_errors(path):
        return replace(_select_reader(path).read(path).apply_scale(scale), path=path)


def as_image(
    source: str | os.PathLike | np.ndarray | ThermalImage, scale: TemperatureScale | None = None
) -> ThermalImage:
    """Convert a path, an array (gray, BGR or counts) or an image to an image with `scale`."""
    if isinstance(source, np.ndarray):
        source = ThermalImage.from_array(source)
    if isinstance(source, ThermalImage):
        return source.apply_scale(scale)
    return read_image(source, scale)


def read_header(path: Path) -> Header:
    """Read an image's sizes. Only a CSV matrix has to be decoded for this."""
    with wrap_read_errors(path):
        return _select_reader(path).read_header(path)


def read_image_size(path: str | os.PathLike) -> tuple[int, int]:
    """Return the width and height of `read_image(path)`."""
    return read_header(Path(path)).size


def read_visible_image(path: str | os.PathLike) -> np.ndarray | None:
    """Read the visible-light photo that is embedded in a FLIR JPEG or an InfiRay IRG file.

    Returns:
        (H, W, 3) uint8 BGR, or None if the file has no photo. The photo has its own size and
        field of view, and is not registered to the thermal image.
    """
    path = Path(path)
    with wrap_read_errors(path):
        return _select_reader(path).read_visible_image(path)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception from decoding `path` to an InputError that names it."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path}: no such file") from None
    except PermissionError:
        raise InputError(f"{path}: cannot be read (permission denied)") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: not an image of a known format") from None
    except Image.DecompressionBombError:
        raise InputError(f"{path}: {PIXEL_LIMIT_MESSAGE}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # The decoding libraries have no common exception type.
        raise InputError(f"{path}: cannot be read ({error})") from error


def _select_reader(path: Path) -> ImageReader:
    source_file = get_source_file(path)
    if source_file.is_dir():
        os.scandir(source_file).close()  # Raises the reason if it cannot be listed.
        raise InputError("it is a directory")
    if not source_file.stat().st_size:
        raise InputError("the file is empty")
    with source_file.open("rb") as file:
        signature = file.read(SIGNATURE_BYTES)
    for reader in READERS:
        if reader.probe(path, signature):
            return reader
    raise InputError(
        "not an image of a known format. If it is a camera file, export its temperatures as a "
        "TIFF or a CSV matrix"
    )
