"""Image writers. Python opens the files, because OpenCV fails on non-ASCII paths on Windows."""

import os
from pathlib import Path

import cv2
import numpy as np

from plate_det2.images.image import ThermalImage
from plate_det2.images.readers.tiff import TIFF_SUFFIXES, write_tiff


def write_image(path: str | os.PathLike, image: np.ndarray | ThermalImage) -> None:
    """Write an image losslessly: unsigned integers as .png, and any kind as .tiff or .npy.

    Only a TIFF stores the unit and the other metadata of a `ThermalImage`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(image, np.ndarray):
        image = ThermalImage.from_array(image)
    suffix = path.suffix.lower()
    if suffix in TIFF_SUFFIXES:
        write_tiff(path, image)
    elif suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, image.pixels)
    elif suffix == ".png" and image.pixels.dtype.kind == "u":
        write_preview(path, image.pixels)
    else:
        raise ValueError(
            f"{path}: the format {suffix!r} cannot hold {image.pixels.dtype} without loss"
        )


def write_preview(path: str | os.PathLike, pixels: np.ndarray) -> None:
    """Write a BGR or gray array in the format of the path's suffix, which may be lossy."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    is_encoded, data = cv2.imencode(path.suffix, pixels)
    if not is_encoded:
        raise OSError(f"{path}: OpenCV could not encode an array of shape {pixels.shape}")
    path.write_bytes(data.tobytes())
