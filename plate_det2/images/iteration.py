"""Reading of many image files, where one unreadable file does not stop the others."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from plate_det2.errors import InputError
from plate_det2.images.image import TemperatureScale, ThermalImage
from plate_det2.images.readers.registry import read_image


@dataclass(frozen=True)
class UnreadableImage:
    """The error record of a file that could not be read. `message` names the file and the cause."""

    path: Path
    message: str


def try_read_image(
    path: Path, scale: TemperatureScale | None = None
) -> ThermalImage | UnreadableImage:
    """Call `read_image`, and return an error record instead of raising InputError."""
    try:
        return read_image(path, scale)
    except InputError as error:
        return UnreadableImage(path, str(error))


def iter_images(
    paths: Iterable[Path], scale: TemperatureScale | None = None
) -> Iterator[ThermalImage | UnreadableImage]:
    """Yield exactly one image or error record per path, lazily and in order."""
    return (try_read_image(path, scale) for path in paths)
