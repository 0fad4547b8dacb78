"""NumPy .npy files."""

from pathlib import Path

import numpy as np

from plate_det2.errors import InputError
from plate_det2.images.image import ThermalImage
from plate_det2.images.readers.base import Header, ImageReader
from plate_det2.utils.size_limits import check_pixel_count


class NpyReader(ImageReader):
    """Reads one (H, W), (1, H, W) or (H, W, C) array. Pickled objects are rejected."""

    def probe(self, path: Path, signature: bytes) -> bool:
        """Match NumPy's magic string."""
        return signature.startswith(np.lib.format.MAGIC_PREFIX)

    def read_header(self, path: Path) -> Header:
        """Read the array's shape."""
        height, width = _map_array(path).shape[:2]
        return Header((width, height))

    def read(self, path: Path) -> ThermalImage:
        """Copy the array into memory."""
        return ThermalImage.from_array(np.array(_map_array(path)))


def _map_array(path: Path) -> np.ndarray:
    array = np.lib.format.open_memmap(path, mode="r")
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim not in (2, 3) or array.shape[2:] > (4,):
        raise InputError(f"an array of shape {array.shape} is not one image")
    check_pixel_count(array.shape[1], array.shape[0])
    return array
