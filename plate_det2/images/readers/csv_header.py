"""The unit and the capture time in the text around a CSV matrix.

Only a field whose purpose is to state the unit of the matrix counts. "Location: Unit F",
"Operator: Kelvin" and "Reflected temperature: 20 °C" state none.
"""

import re
import unicodedata
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise

from plate_det2.errors import InputError
from plate_det2.images.image import TemperatureScale
from plate_det2.images.readers.exif import parse_timestamp

# U+FFFD replaces the degree sign of a legacy code page, whose ASCII letters decode as they are.
# It is not accepted before K, which is also the second byte of Big5's degree Fahrenheit sign.
_DEGREES = r"(?:°|\ufffd+(?=[CF])|deg(?:rees?)?\.?|grad)\s*"
_LETTER = r"(?P<unit>celsius|fahrenheit|kelvin|[CFK])"
_UNIT = rf"[(\[]?(?:{_DEGREES})?{_LETTER}[)\]]?\.?"
_SUBJECT = r"(?:temp|therm|value|data|image|matrix|pixel|温度)"
_UNIT_KEY = re.compile(
    r"(?:(?:temp\S*|data|image|measurement)[ _]?)?(?:units?|einheit|unit[éà\ufffd]|unidade?s?)"
    r"|temp\S* scale|units? of (?:temperature|measure\w*)|(?:温度)?[单単單]位",
    re.IGNORECASE,
)
_UNIT_VALUE = re.compile(rf"(?:temp\S*\s*)?{_UNIT}(?:\s*\(.*\))?", re.IGNORECASE)
# A title such as "All temperatures in °C." or "Temperature [F]", or a bare "°C".
_UNIT_TITLES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:all\w* )?temp[^\d(\[]*\b(?:in|en|em) {_UNIT}",
        rf"(?:all\w* )?(?:values|data)(?: are)? in (?=[a-z]{{6}}){_UNIT}",
        rf"(?:temp|温度)[^\d(\[]*(?=[(\[]){_UNIT}",
        rf"(?:[^(\[]*{_SUBJECT}[^(\[]*|in )?[(\[]?{_DEGREES}{_LETTER}[)\]]?\.?",
    )
]
_SETTING = re.compile(
    r"refl|atmos|ambient|background|optics|alarm|limit|range|\bm(?:in|ax)|\d\s*(?:°|\ufffd|deg)",
    re.IGNORECASE,
)
_RAW_SIGNAL = re.compile(r"\b(?:counts|raw|signal|radiance)\b", re.IGNORECASE)
_TIME_KEY = re.compile(
    r"\W*(?:capture\w*[ _]?)?(?:at|date\W*time|date|time(?:stamp)?)?[\s\"]*[:=,;|\t][\s\"]*(.*)",
    re.IGNORECASE,
)


def parse_stated_scale(lines: list[str]) -> TemperatureScale | None:
    """Return the unit that `lines` state for the matrix, or None if they state none.

    Raises:
        InputError: The lines state different units, or a unit field is not decodable.
    """
    units = {unit for line in lines for unit in _iter_stated_units(_split_fields(line))}
    if len(units) > 1:
        raise InputError(f"it states several units ({', '.join(sorted(units))})")
    if units <= {"counts"}:
        return None
    return TemperatureScale.model_validate({"unit": units.pop()})


def parse_stated_time(lines: list[str]) -> datetime | None:
    """Return the first year-first timestamp in a field such as "Time:" or "Captured at:"."""
    matches = filter(None, map(_TIME_KEY.fullmatch, lines))
    return next(
        filter(None, (parse_timestamp(match[1].strip('",;|\t')) for match in matches)), None
    )


def _split_fields(line: str) -> list[str]:
    line = unicodedata.normalize("NFKC", re.sub("[º˚]", "°", line))
    fields = (" ".join(field.split()).strip("\"'#% ") for field in re.split(r"[:=,;|\t]", line))
    return [field for field in fields if field]


def _iter_stated_units(fields: list[str]) -> Iterator[str]:
    """Yield "C", "F", "K" or "counts" for each unit field of one line."""
    for key, value in pairwise(fields):
        if not _UNIT_KEY.fullmatch(key):
            continue
        if match := _UNIT_VALUE.fullmatch(value):
            yield match["unit"][0].upper()
        elif _RAW_SIGNAL.search(value):
            yield "counts"
        elif "\ufffd" in value:
            raise InputError(
                f"the encoding of its unit field ({value!r}) is not UTF-8. Save the file as UTF-8"
            )
    # A line with a number, such as "Spot 1,20.0,°C", gives the unit of that number.
    if any(_SETTING.search(field) or re.match(r"[-+]?\d", field) for field in fields):
        return
    for field in fields:
        if match := next(filter(None, (title.fullmatch(field) for title in _UNIT_TITLES)), None):
            yield match["unit"][0].upper()
