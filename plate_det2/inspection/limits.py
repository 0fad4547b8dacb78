"""The temperature limits of plates and of equipment, and their TOML file."""

from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveFloat, field_validator, model_validator

from plate_det2.datasets.builtin_meta import SEVERITIES
from plate_det2.inspection.equipment.limits import EquipmentLimits
from plate_det2.utils.parsing import StrictModel, read_toml


class PlateLimits(StrictModel):
    """The rise over healthy plates, in kelvin, at which each severity starts.

    Attributes:
        cold_plate: The kelvin below its neighbors at which a plate is reported.
        hot_cell: The kelvin over its peers at which a whole cell is reported.
        bar_contrast: The kelvin between bars and gaps that no healthy cell reaches. It applies
            without a reference frame.
        warmer_port: The port that is the warmer one. "either" disables that check of the inlet.
        grey_range: The kelvin from black to white in 8-bit grayscale images.
    """

    F1: PositiveFloat = 4.0
    F2: PositiveFloat = 9.0
    F3: PositiveFloat = 18.0
    cold_plate: PositiveFloat = 7.0
    hot_cell: PositiveFloat = 15.0
    bar_contrast: PositiveFloat = 11.0
    warmer_port: Literal["inlet", "outlet", "either"] = "inlet"
    grey_range: PositiveFloat | None = None

    @field_validator("warmer_port", mode="before")
    @classmethod
    def _normalize_port(cls, port: object) -> object:
        return port.strip().lower() if isinstance(port, str) else port

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if not self.F1 < self.F2 < self.F3:
            raise ValueError(f"expected F1 < F2 < F3, got F1={self.F1}, F2={self.F2}, F3={self.F3}")
        return self

    def classify_rise(self, rise: float) -> str:
        """Return the severity of a faulty plate whose rise is `rise` kelvin."""
        return SEVERITIES[int(rise >= self.F2) + int(rise >= self.F3)]


class Limits(StrictModel):
    """The content of a limits file."""

    plates: PlateLimits = PlateLimits()
    equipment: EquipmentLimits = EquipmentLimits()


def load_limits(limits: Limits | str | Path | None) -> Limits:
    """Read a limits file. None gives the defaults."""
    if limits is None or isinstance(limits, Limits):
        return limits or Limits()
    return read_toml(Path(limits), Limits)
