"""An image in memory, and the scale that converts its values to temperatures."""

from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Literal, Self

import cv2
import numpy as np
from pydantic import Field, PrivateAttr, ValidationError, field_validator, model_validator

from plate_det2.errors import InputError
from plate_det2.images.camera import ABSOLUTE_ZERO, CameraSettings, correct_emissivity
from plate_det2.images.saturation import find_plateau
from plate_det2.utils.parsing import StrictModel

# A scene is implausible if most of it is above the maximum, or nearly all is below the minimum.
MIN_SCENE_CELSIUS, MAX_SCENE_CELSIUS = -100.0, 2000.0
# No thermal camera measures above this, so a higher value is an over-range marker such as 9999.
MAX_PIXEL_CELSIUS = 4000.0
_MIN_PIXEL_CELSIUS = ABSOLUTE_ZERO - 0.5  # Allows for an offset that was rounded.
# The largest difference between the channels of a gray image that lossy compression causes.
_GRAY_TOLERANCE = 8
_GAIN_AND_OFFSET_BY_UNIT = {
    "celsius": (1.0, 0.0),
    "kelvin": (1.0, ABSOLUTE_ZERO),
    "fahrenheit": (5 / 9, -32 * 5 / 9),
}


class ImageKind(StrEnum):
    """What the pixel values represent. The enum values are stored in model files."""

    GRAY = "grey"
    COLOR = "colour"
    COUNTS = "counts"
    CELSIUS = "celsius"

    @property
    def is_8_bit(self) -> bool:
        """Whether the values are display levels instead of measurements."""
        return self in (ImageKind.GRAY, ImageKind.COLOR)

    @property
    def description(self) -> str:
        """A noun phrase for messages."""
        return {
            ImageKind.GRAY: "8-bit grey",
            ImageKind.COLOR: "8-bit colour",
            ImageKind.COUNTS: "sensor values with no unit",
            ImageKind.CELSIUS: "temperatures",
        }[self]


class TemperatureScale(StrictModel):
    """The meaning of a file's values: either a `unit`, or Celsius = `gain` * value + `offset`."""

    unit: Literal["celsius", "kelvin", "fahrenheit"] | None = None
    gain: float | None = Field(default=None, gt=0)
    offset: float | None = None
    # A stored scale is a default for files without a unit. --unit is a claim about every file.
    _is_option: bool = PrivateAttr(default=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TemperatureScale) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash((self.unit, self.gain, self.offset))

    @field_validator("unit", mode="before")
    @classmethod
    def _expand_unit_symbol(cls, unit: object) -> object:
        if not isinstance(unit, str):
            return unit
        symbol = unit.strip("° ").lower()
        return next((name for name in _GAIN_AND_OFFSET_BY_UNIT if symbol == name[0]), symbol)

    @model_validator(mode="after")
    def _check_exclusive_fields(self) -> Self:
        number_count = (self.gain is not None) + (self.offset is not None)
        if number_count != (0 if self.unit else 2):
            raise ValueError("give either a unit, or both gain and offset")
        return self

    @classmethod
    def from_options(
        cls, unit: str | None, gain: float | None, offset: float | None
    ) -> Self | None:
        """Build a scale from --unit, --gain and --offset. Returns None if none of them is set."""
        if unit is None and gain is None and offset is None:
            return None
        try:
            scale = cls.model_validate({"unit": unit, "gain": gain, "offset": offset})
        except ValidationError:
            raise InputError(
                "Give either --unit (celsius, kelvin or fahrenheit), or both a --gain above 0 "
                f"and an --offset; got unit={unit}, gain={gain}, offset={offset}."
            ) from None
        scale._is_option = True
        return scale

    def check_stated_unit(self, stated_unit: str | None) -> None:
        """Raise InputError if this scale is from --unit, and a file states a different unit."""
        if self._is_option and self.unit and stated_unit not in (None, self.unit):
            raise InputError(
                f"its header states the unit {stated_unit}, which contradicts --unit {self.unit}. "
                "Omit --unit, or correct the header"
            )

    @property
    def description(self) -> str:
        """The fields that are set, for messages."""
        return f"unit={self.unit}" if self.unit else f"gain={self.gain:g}, offset={self.offset:g}"

    def to_celsius(self, values: np.ndarray) -> np.ndarray:
        """Convert `values` of any shape to float32 degrees Celsius."""
        gain, offset = _GAIN_AND_OFFSET_BY_UNIT.get(
            self.unit or "", (self.gain or 1, self.offset or 0)
        )
        return (values.astype(np.float64) * gain + offset).astype(np.float32)


@dataclass(frozen=True, eq=False)
class ThermalImage:
    """Pixels at their full precision, with the metadata of their file.

    Attributes:
        pixels: (H, W) uint8 for GRAY, (H, W, 3) uint8 BGR for COLOR, (H, W) uint16 or float32 for
            COUNTS, and (H, W) float32 for CELSIUS. A missing pixel is NaN; none is infinite.
        kind: What the pixel values represent.
        captured_at: The capture time. It is timezone-aware only if the file records its offset.
        emissivity: The emissivity that the temperatures were computed with.
        saturated: (H, W) bool, True where the value is only a lower bound. None if unknown, as
            for 8-bit images.
        path: The source file, or the virtual path of a frame in a recording.
        camera: The other settings that the temperatures were computed with.
        undecoded_format: The name of a radiometric format of which only the 8-bit image was read.
        stated_unit: The unit that the header of a text matrix states for its values.
    """

    pixels: np.ndarray
    kind: ImageKind
    captured_at: datetime | None = None
    emissivity: float | None = None
    saturated: np.ndarray | None = None
    path: Path | None = None
    camera: CameraSettings | None = None
    undecoded_format: str | None = None
    stated_unit: str | None = None

    @property
    def celsius(self) -> np.ndarray | None:
        """The (H, W) float32 temperatures, or None if the image has none."""
        return self.pixels if self.kind is ImageKind.CELSIUS else None

    @property
    def size(self) -> tuple[int, int]:
        """The width and height."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def display_name(self) -> str:
        """The path, or a generic subject for messages about an image without one."""
        return str(self.path or "The image")

    @classmethod
    def from_celsius(cls, array: np.ndarray) -> Self:
        """Wrap an (H, W) array of degrees Celsius."""
        return replace(cls.from_array(np.asarray(array, dtype=np.float32)), kind=ImageKind.CELSIUS)

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """Wrap a gray, BGR or BGRA array. Any dtype except uint8 gives the kind COUNTS.

        NaN and -inf are missing pixels. +inf is saturated, and becomes the highest finite value.
        """
        channel_count = array.shape[2] if array.ndim == 3 else 1
        if array.ndim not in (2, 3) or channel_count > 4 or not array.size:
            raise InputError(f"an array of shape {array.shape} is not one image")
        if array.dtype.kind not in "uif":
            raise InputError(f"an array of {array.dtype} is not an image")
        if array.ndim == 3:
            array = array[..., 0] if channel_count < 3 else _merge_equal_channels(array[..., :3])
        if array.dtype == np.uint8:
            kind = ImageKind.GRAY if array.ndim == 2 else ImageKind.COLOR
            return cls(np.ascontiguousarray(array), kind)
        if array.dtype.kind == "u" and array.itemsize == 2:
            values = np.ascontiguousarray(array, dtype=np.uint16)
        else:
            values = np.ascontiguousarray(array, dtype=np.float32)
        if array.dtype.kind in "ui":
            is_over_range = array == np.iinfo(array.dtype).max
            return cls(values, ImageKind.COUNTS, saturated=is_over_range | find_plateau(values))
        values, saturated = _replace_infinities(values)
        return cls(values, ImageKind.COUNTS, saturated=saturated)

    def apply_scale(self, scale: TemperatureScale | None) -> Self:
        """Convert COUNTS to CELSIUS. Any other kind, or a `scale` of None, returns this image.

        Values below absolute zero are no-data markers, and become NaN.

        Raises:
            InputError: The resulting temperatures are implausible, or `scale` contradicts the
                file's header. Names the scale.
        """
        if scale is not None:
            scale.check_stated_unit(self.stated_unit)
        if scale is None or self.kind is not ImageKind.COUNTS:
            return self
        celsius, saturated = scale.to_celsius(self.pixels), self.saturated
        check_plausible_temperatures(celsius, f"the temperature scale ({scale.description})")
        celsius[celsius < _MIN_PIXEL_CELSIUS] = np.nan
        if self.pixels.dtype.kind == "f" and (is_marker := celsius > MAX_PIXEL_CELSIUS).any():
            celsius, saturated = _replace_infinities(np.where(is_marker, np.inf, celsius))
        return replace(self, pixels=celsius, kind=ImageKind.CELSIUS, saturated=saturated)

    def check_decoded(self) -> None:
        """Raise InputError if the file has temperatures that could not be decoded."""
        if self.undecoded_format is None:
            return
        is_dji = self.undecoded_format.startswith("DJI")
        software = "dji_irp from the DJI Thermal SDK" if is_dji else "the manufacturer's software"
        raise InputError(
            f"{self.display_name} has the format {self.undecoded_format}, whose temperatures "
            f"cannot be decoded. Export them with {software}, and save them as a TIFF, .npy or "
            "CSV matrix."
        )

    def recompute_temperatures(
        self, emissivity: float | None = None, reflected_celsius: float | None = None
    ) -> Self:
        """Return the image with its temperatures computed for other object parameters.

        Args:
            emissivity: Above 0 and at most 1. None keeps the current value.
            reflected_celsius: The reflected apparent temperature. None keeps the current value.

        Raises:
            InputError: A parameter is out of range, or the file has no calibration curve.
        """
        if emissivity is None and reflected_celsius is None:
            return self
        check_object_parameters(emissivity, reflected_celsius)
        self.check_decoded()
        camera = self.camera or CameraSettings()
        if (
            self.celsius is None
            or self.emissivity is None
            or camera.reflected_celsius is None
            or camera.planck_b is None
            or camera.planck_f is None
        ):
            raise InputError(
                f"{self.display_name} has no camera calibration, so its temperatures cannot be "
                "recomputed for another emissivity or reflected temperature. Use the FLIR "
                "radiometric file, or set these values in the software that exported it."
            )
        source = (self.emissivity, camera.reflected_celsius)
        emissivity = source[0] if emissivity is None else emissivity
        reflected_celsius = source[1] if reflected_celsius is None else reflected_celsius
        celsius = correct_emissivity(
            self.celsius, source, (emissivity, reflected_celsius), camera.planck_b, camera.planck_f
        )
        check_plausible_temperatures(
            celsius,
            f"{self.display_name}: emissivity={emissivity:g} with "
            f"reflected_celsius={reflected_celsius:g}",
        )
        camera = camera.model_copy(update={"reflected_celsius": reflected_celsius})
        return replace(self, pixels=celsius, emissivity=emissivity, camera=camera)


def check_object_parameters(emissivity: float | None, reflected_celsius: float | None) -> None:
    """Raise InputError if an emissivity or a reflected temperature is outside its range."""
    if emissivity is not None and not 0 < emissivity <= 1:
        raise InputError(f"Expected 0 < emissivity <= 1, got {emissivity:g}.")
    if reflected_celsius is not None and not ABSOLUTE_ZERO < reflected_celsius <= MAX_SCENE_CELSIUS:
        raise InputError(
            f"Expected {ABSOLUTE_ZERO} < reflected_celsius <= {MAX_SCENE_CELSIUS:g}, "
            f"got {reflected_celsius:g}."
        )


def check_plausible_temperatures(celsius: np.ndarray, source: str) -> None:
    """Raise InputError, naming `source`, if no real scene has these temperatures."""
    valid_count = celsius.size - np.count_nonzero(np.isnan(celsius))
    if not valid_count:
        raise InputError(f"{source} gives no valid temperature")
    if np.count_nonzero(celsius < _MIN_PIXEL_CELSIUS) > valid_count / 2:
        problem = "below absolute zero"
    elif np.count_nonzero(celsius < MIN_SCENE_CELSIUS) > 0.99 * valid_count:
        problem = f"below the plausible minimum of {MIN_SCENE_CELSIUS:g} C"
    elif np.count_nonzero(celsius > MAX_SCENE_CELSIUS) > valid_count / 2:
        problem = f"above the plausible maximum of {MAX_SCENE_CELSIUS:g} C"
    else:
        return
    raise InputError(
        f"{source} gives a median of {np.nanmedian(celsius):.0f} C, which is {problem}"
    )


def _replace_infinities(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` without infinities, and the mask of saturated pixels."""
    if (is_finite := np.isfinite(values)).all():
        return values, find_plateau(values)
    if not is_finite.any():
        raise InputError("no pixel of the image holds a number")
    is_over_range = np.isposinf(values)
    values = np.where(is_finite, values, np.float32("nan"))
    saturated = is_over_range | find_plateau(values)
    values[is_over_range] = np.nanmax(values)
    return values, saturated


def _merge_equal_channels(bgr: np.ndarray) -> np.ndarray:
    if bgr.dtype != np.uint8:
        if not all(np.array_equal(bgr[..., 0], bgr[..., i], equal_nan=True) for i in (1, 2)):
            raise InputError(f"a color image must be 8-bit, got {bgr.dtype}")
        return bgr[..., 0]
    blue, green, red = cv2.split(bgr)
    if max(cv2.norm(green, channel, cv2.NORM_INF) for channel in (blue, red)) > _GRAY_TOLERANCE:
        return bgr
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)
