"""Decoding and parsing of text that users write: numbers, CSV tables and TOML files."""

import csv
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import webencodings
from pydantic import BaseModel, ConfigDict, ValidationError

from plate_det2.errors import InputError

MAX_TOML_BYTES = 5_000_000
MAX_TABLE_BYTES = 20_000_000
CSV_DELIMITERS = ("\t", ";", "|", ",")
_MAX_REPORTED_ERRORS = 3

CsvRow = tuple[int, list[str]]  # The 1-based line number and the fields.


class StrictModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def parse_float(text: str) -> float:
    """Parse a number with a decimal point or comma, and an ASCII or Unicode minus sign.

    Raises:
        ValueError: `text` is not a number. As with `float`, "nan" and "inf" are numbers.
    """
    return float(text.replace(",", ".").replace("\u2212", "-"))


def format_validation_error(error: ValidationError) -> str:
    """Format the first errors as "cells #2 corners: message; ...", with no final period."""
    descriptions = []
    for details in error.errors()[:_MAX_REPORTED_ERRORS]:
        keys = (f"#{key + 1}" if isinstance(key, int) else key for key in details["loc"])
        location = " ".join(keys)
        message = details["msg"].removeprefix("Value error, ").removesuffix(".")
        if details["type"] == "extra_forbidden":
            message = "unknown key"
        descriptions.append(f"{location}: {message}" if location else message)
    return "; ".join(descriptions)


def decode_text(data: bytes, errors: Literal["strict", "replace"] = "strict") -> str:
    """Decode UTF-8, or UTF-16 if `data` starts with that byte-order mark. No mark is returned."""
    return webencodings.decode(data, "utf-8", errors)[0]


def read_text(path: Path, max_bytes: int) -> str:
    """Read a file with `decode_text`. A file of over `max_bytes` is rejected before it is read.

    Raises:
        InputError: The file is unreadable, too large or in another encoding. Names the file.
    """
    try:
        if (byte_count := path.stat().st_size) > max_bytes:
            raise InputError(
                f"{path} has {byte_count} bytes, which is over the limit of "
                f"{max_bytes // 10**6} MB."
            )
        return decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line_number}: the encoding is not UTF-8 (byte "
            f'0x{error.object[error.start]:02X}). Save the file as UTF-8 ("CSV UTF-8" in Excel).'
        ) from error


def parse_csv_rows(lines: Iterable[str], delimiter: str) -> list[CsvRow]:
    """Split `lines` into stripped fields, and omit the rows whose fields are all empty."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [field.strip("\0").strip() for field in fields]) for fields in reader)
    return [row for row in rows if any(row[1])]


def read_csv_table(path: Path, required_columns: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """Read a table as a spreadsheet saves it, with any delimiter of `CSV_DELIMITERS`.

    Text above the header, empty rows and repeated headers are skipped.

    Args:
        path: The CSV file.
        required_columns: Lowercase names. The header is the first row that has all of them.

    Returns:
        For each row, its line number and its values by lowercase column name. A missing value
        is an empty string.
    """
    lines = read_text(path, MAX_TABLE_BYTES).splitlines(keepends=True)
    for delimiter in CSV_DELIMITERS:
        try:
            rows = parse_csv_rows(lines, delimiter)
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV table: {error}.") from error
        for index, (_, fields) in enumerate(rows):
            header = [field.casefold() for field in fields]
            if set(required_columns) <= set(header):
                if duplicates := [name for name in required_columns if header.count(name) > 1]:
                    raise InputError(f'{path} has several columns named "{duplicates[0]}".')
                return _map_rows_to_columns(path, rows[index + 1 :], header)
    column_names = " and ".join(f'"{name}"' for name in required_columns)
    raise InputError(f"{path} needs a header with the columns {column_names}.")


def _map_rows_to_columns(
    path: Path, rows: list[CsvRow], header: list[str]
) -> list[tuple[int, dict[str, str]]]:
    records = []
    for line_number, fields in rows:
        if any(fields[len(header) :]):
            raise InputError(
                f"{path}, line {line_number}: there are more values than columns "
                f"({len(fields)} and {len(header)})."
            )
        fields = (fields + [""] * len(header))[: len(header)]
        if [field.casefold() for field in fields] != header:
            records.append((line_number, dict(zip(header, fields, strict=True))))
    return records


def read_toml[Model: BaseModel](path: Path, model: type[Model]) -> Model:
    """Read a TOML file and validate it against `model`. Raises InputError, naming the file."""
    try:
        return model.model_validate(tomllib.loads(read_text(path, MAX_TOML_BYTES)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except ValidationError as error:
        raise InputError(f"{path}: {format_validation_error(error)}.") from error
