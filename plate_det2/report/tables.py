"""Serialization of records as CSV and JSON."""

import csv
import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_tables(path: Path, columns: Sequence[str], records: Sequence[object]) -> None:
    """Write the attributes `columns` of `records` to `path` + .csv and .json, as UTF-8."""
    rows = [{name: _serialize(getattr(record, name)) for name in columns} for record in records]
    with path.with_suffix(".json").open("w", encoding="utf-8") as file:
        json.dump(rows, file, indent=1, allow_nan=False)
    with path.with_suffix(".csv").open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_escape_formula(value) for value in row.values()] for row in rows)


def _serialize(value: object) -> object:
    return value.isoformat(timespec="seconds") if isinstance(value, datetime) else value


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value
