"""The air temperature that the user states, and its check against the image."""

import math
from pathlib import Path

from plate_det2.errors import InputError
from plate_det2.inspection.equipment.scene import SceneLevels
from plate_det2.utils.image_table import ImageTable
from plate_det2.utils.parsing import parse_float

MIN_AMBIENT_CELSIUS, MAX_AMBIENT_CELSIUS = -90, 90
# Radiation to a clear night sky cools a surface by less than this below the air temperature.
MAX_RADIATIVE_COOLING_KELVIN = 10.0


class AmbientSource:
    """The air temperature of each image.

    Args:
        ambient: Degrees Celsius for all images, a CSV file with the columns `image` and
            `ambient`, or None.
    """

    def __init__(self, ambient: float | str | Path | None) -> None:
        self.table, self._constant = None, None
        if ambient is not None and Path(str(ambient)).is_file():
            self.table = ImageTable(Path(str(ambient)), "ambient")
            self._celsius_by_text = {
                text: _parse_ambient(text, f"{ambient}: ") for text in self.table.values()
            }
        elif ambient is not None:
            self._constant = _parse_ambient(str(ambient), "There is no such file, and ")

    def get_celsius(self, image_path: Path) -> float | None:
        """Return the air temperature of an image, or None if it was not stated."""
        if self.table is None:
            return self._constant
        return self._celsius_by_text.get(self.table.get(image_path) or "")


def check_ambient(ambient: float, levels: SceneLevels, image_name: str) -> None:
    """Raise InputError if even the warmest surfaces of an image are far below `ambient`.

    The opposite is not an error: a close-up of a fault can be far above the air everywhere.
    """
    if ambient > levels.high_celsius + MAX_RADIATIVE_COOLING_KELVIN:
        raise InputError(
            f"{image_name}: ambient={ambient:g} C contradicts the scene, whose warmest surfaces "
            f"are at {levels.high_celsius:.0f} C. Give the ambient in Celsius ({ambient:g} "
            f"Fahrenheit is {(ambient - 32) * 5 / 9:.0f} C), or check the image's unit."
        )


def _parse_ambient(text: str, message_prefix: str) -> float:
    try:
        celsius = parse_float(text.rstrip("°C "))
    except ValueError:
        celsius = math.nan
    if not MIN_AMBIENT_CELSIUS <= celsius <= MAX_AMBIENT_CELSIUS:
        raise InputError(
            f'{message_prefix}"{text}" is not an ambient from {MIN_AMBIENT_CELSIUS} to '
            f"{MAX_AMBIENT_CELSIUS} Celsius."
        )
    return celsius
