"""The severity bands of power equipment: the `[equipment]` table of a limits file."""

from itertools import pairwise
from typing import Self

from pydantic import Field, PositiveFloat, model_validator

from plate_det2.utils.parsing import StrictModel

NORMAL, NOT_ASSESSED = "normal", "not assessed"
DEFAULT_ACTIONS = {
    "investigate": "Possible deficiency. Check the load, and measure again at the next inspection.",
    "repair when possible": "Probable deficiency. Schedule a repair for the next outage.",
    "monitor": "Deficiency. Measure it regularly until it can be repaired.",
    "repair at once": "Major deficiency. Reduce the load or isolate the equipment, and repair it.",
}


class Band(StrictModel):
    """The severity of rises up to and including `up_to` kelvin. The last band has no bound."""

    severity: str
    up_to: float | None = None


class Bands(StrictModel):
    """Contiguous bands in increasing order. A rise under `normal_below` kelvin is normal."""

    normal_below: float
    bands: list[Band] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        bounds = [band.up_to for band in self.bands if band.up_to is not None]
        if len(bounds) != len(self.bands) - 1 or self.bands[-1].up_to is not None:
            raise ValueError(
                "expected up_to in every band except the last, "
                f"got up_to={[band.up_to for band in self.bands]}"
            )
        if any(low >= high for low, high in pairwise([self.normal_below, *bounds])):
            raise ValueError(
                "expected increasing bounds, "
                f"got normal_below={self.normal_below} and up_to={bounds}"
            )
        return self

    def classify_rise(self, rise_kelvin: float) -> str:
        """Return the severity of the band that contains `rise_kelvin`."""
        if rise_kelvin < self.normal_below:
            return NORMAL
        return next(
            band.severity for band in self.bands if band.up_to is None or rise_kelvin <= band.up_to
        )


def _build_bands(*bands: tuple[str, float | None]) -> Bands:
    return Bands(normal_below=1, bands=[Band(severity=name, up_to=bound) for name, bound in bands])


class EquipmentLimits(StrictModel):
    """Severity bands, by default the commonly quoted NETA ones.

    Attributes:
        severities: The severity names, from lowest to highest.
        min_spot_rise: The kelvin over its surroundings from which a joint is an exception.
        min_like_rise: The kelvin over similar devices from which a section is an exception.
        over_like: The bands of an exception's rise over its surroundings or similar devices.
        actions: The recommended action of a severity. It overrides `DEFAULT_ACTIONS`.
        over_ambient: The bands of an exception's rise over the air temperature.
    """

    severities: list[str] = ["investigate", "repair when possible", "monitor", "repair at once"]  # noqa: RUF012
    min_spot_rise: PositiveFloat = 6.5
    min_like_rise: PositiveFloat = 5.0
    actions: dict[str, str] = {}  # noqa: RUF012
    over_like: Bands = _build_bands(
        ("investigate", 3), ("repair when possible", 15), ("repair at once", None)
    )
    over_ambient: Bands = _build_bands(
        ("investigate", 10), ("repair when possible", 20), ("monitor", 40), ("repair at once", None)
    )

    @model_validator(mode="after")
    def _check_severity_names(self) -> Self:
        bands = self.over_like.bands + self.over_ambient.bands
        for severity in [*(band.severity for band in bands), *self.actions]:
            if severity not in (NORMAL, *self.severities):
                raise ValueError(
                    f'severity "{severity}" is not one of the severities {self.severities}'
                )
        return self

    def get_rank(self, severity: str) -> int:
        """Return a sort key that increases with urgency. `NOT_ASSESSED` is above `NORMAL`."""
        return [NORMAL, NOT_ASSESSED, *self.severities].index(severity)

    def get_action(self, severity: str) -> str:
        """Return the recommended action of `severity`, or an empty string if it has none."""
        return (DEFAULT_ACTIONS | self.actions).get(severity, "")
