"""The interface of an image reader."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from plate_det2.images.image import ThermalImage

SIGNATURE_BYTES = 64


@dataclass(frozen=True)
class Header:
    """What is known about an image without decoding it. Sizes are (width, height), as displayed.

    Attributes:
        size: The size of the image that `read_image` returns.
        preview_size: The size of the rendered image in a radiometric JPEG, which viewers show.
        is_transposed: Whether the EXIF orientation swaps the stored width and height.
    """

    size: tuple[int, int]
    preview_size: tuple[int, int] | None = None
    is_transposed: bool = False


class ImageReader(Protocol):
    """A decoder of one file format. The registry adds the path to any error that it raises."""

    def probe(self, path: Path, signature: bytes) -> bool:
        """Return whether this reader handles `path`, whose first bytes are `signature`."""

    def read(self, path: Path) -> ThermalImage:
        """Decode the image at full precision, and apply its orientation."""

    def read_header(self, path: Path) -> Header:
        """Read the size. Override this if the format has a header."""
        return Header(self.read(path).size)

    def read_visible_image(self, path: Path) -> np.ndarray | None:
        """Decode the embedded visible-light photo as BGR. Override this if the format has one."""
        return None
