"""The measurement settings of a radiometric camera, and the emissivity correction."""

import numpy as np

from plate_det2.utils.parsing import StrictModel

ABSOLUTE_ZERO = -273.15  # In degrees Celsius.


class CameraSettings(StrictModel):
    """The settings that an image's temperatures were computed with. None means not recorded.

    Attributes:
        model: The camera's model name.
        reflected_celsius: The apparent temperature of the surroundings that the object reflects.
        atmospheric_celsius: The air temperature that was entered; it is not a measurement.
        distance_meters: The distance to the object.
        relative_humidity: A fraction from 0 to 1.
        planck_b: B of the calibration curve, signal = 1 / (exp(B / kelvin) - F).
        planck_f: F of that curve.
    """

    model: str | None = None
    reflected_celsius: float | None = None
    atmospheric_celsius: float | None = None
    distance_meters: float | None = None
    relative_humidity: float | None = None
    planck_b: float | None = None
    planck_f: float | None = None


def correct_emissivity(
    celsius: np.ndarray,
    source: tuple[float, float],
    target: tuple[float, float],
    planck_b: float,
    planck_f: float,
) -> np.ndarray:
    """Convert temperatures from one emissivity and reflected temperature to another.

    The signal that leaves the object, emissivity * S(object) + (1 - emissivity) * S(reflected),
    is the same under both, so the corrections for the atmosphere and the window cancel.

    Args:
        celsius: Temperatures of any shape.
        source: The emissivity and the reflected temperature in Celsius that gave `celsius`.
        target: The emissivity and the reflected temperature in Celsius to convert to.
        planck_b: See `CameraSettings`.
        planck_f: See `CameraSettings`.

    Returns:
        float32 temperatures in Celsius. NaN where the reflection alone exceeds the signal.
    """

    def compute_signal(temperature: np.ndarray | float) -> np.ndarray:
        kelvin = np.asarray(temperature, np.float64) - ABSOLUTE_ZERO
        return 1 / (np.exp(planck_b / kelvin) - planck_f)

    (source_emissivity, source_reflected), (emissivity, reflected) = source, target
    with np.errstate(all="ignore"):
        total_signal = source_emissivity * compute_signal(celsius)
        total_signal += (1 - source_emissivity) * compute_signal(source_reflected)
        signal = (total_signal - (1 - emissivity) * compute_signal(reflected)) / emissivity
        kelvin = planck_b / np.log(1 / signal + planck_f)
    return np.where((signal > 0) & (kelvin > 0), kelvin + ABSOLUTE_ZERO, np.nan).astype(np.float32)
