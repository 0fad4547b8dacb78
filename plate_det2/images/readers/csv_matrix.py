"""A matrix of temperatures or counts as text, as camera software and spreadsheets save it."""

import heapq
import re
import statistics
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from plate_det2.errors import InputError
from plate_det2.images.image import ThermalImage
from plate_det2.images.readers.base import ImageReader
from plate_det2.images.readers.csv_header import parse_stated_scale, parse_stated_time
from plate_det2.utils.parsing import (
    CSV_DELIMITERS,
    CsvRow,
    decode_text,
    parse_csv_rows,
    parse_float,
)
from plate_det2.utils.size_limits import MAX_CSV_BYTES

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
MIN_MATRIX_SIDE = 4
_SAMPLED_BYTES = 64_000
_SAMPLED_FIELDS = 32
# A shorter arithmetic progression can occur in real data, unless it is of consecutive integers.
_MIN_COORDINATE_COUNT = 8
_NUMBER = re.compile(
    r"[-+\u2212]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)", re.IGNORECASE
)
_NUMBER_RUN = re.compile(r'(?:[\t;|," ]+[-+\u2212]?\d[\d.e+-]*){8}', re.IGNORECASE)
_NUMERIC_LINE = re.compile(r'[\t;|," ]*(?:[-+\u2212]?\d[\d.e+-]*(?:[\t;|," ]+|$)){4,}', re.I)
_YOLO_LINE = re.compile(r"\s*\d+(?:\s+-?[01](?:[.,]\d*)?(?:e-?\d+)?){4,}(?:\s+\S+){0,2}\s*")


class CsvMatrixReader(ImageReader):
    """Reads a matrix as Celsius if a unit field states its unit, and otherwise as counts."""

    def probe(self, path: Path, signature: bytes) -> bool:
        """Match by suffix, because text has no signature."""
        return path.suffix.lower() in TEXT_SUFFIXES

    def read(self, path: Path) -> ThermalImage:
        """Parse the matrix, without any index row, index column or surrounding text."""
        if (byte_count := path.stat().st_size) > MAX_CSV_BYTES:
            raise InputError(
                f"its {byte_count} bytes are over the limit of {MAX_CSV_BYTES // 10**6} MB for text"
            )
        # Numbers are ASCII, so an undecodable byte in the surrounding text does not affect them.
        text = decode_text(path.read_bytes(), errors="replace")
        if "\0" in text.rstrip("\0"):
            raise InputError("its encoding is not UTF-8 (it has NUL bytes). Save it as UTF-8")
        lines = text.rstrip("\0\x1a").splitlines()
        rows = _find_matrix_rows(lines)
        first_line_number, last_line_number = rows[0][0], rows[-1][0]
        # The corner cell above the row indices may be a title.
        corner = next(filter(None, rows[0][1]))
        header_lines = [*lines[: first_line_number - 1], corner, *lines[last_line_number:]]
        image = ThermalImage.from_array(_parse_numbers(_remove_indices(rows)))
        scale = parse_stated_scale(header_lines)
        return replace(
            image.apply_scale(scale),
            captured_at=parse_stated_time(header_lines),
            stated_unit=scale.unit if scale else None,
        )


def is_matrix_file(path: Path) -> bool:
    """Distinguish a matrix from a table, a note or a YOLO label file by the start of the file."""
    with path.open("rb") as file:
        lines = decode_text(file.read(_SAMPLED_BYTES), "replace").replace("\0", "").splitlines()
    numeric_lines = [line for line in lines if _NUMERIC_LINE.fullmatch(line)]
    has_number_run = any(map(_NUMBER_RUN.search, lines))
    if path.suffix.lower() == ".txt":
        return (
            has_number_run and len(numeric_lines) > 1 and not _YOLO_LINE.fullmatch(numeric_lines[0])
        )
    return not lines or has_number_run or len(numeric_lines) >= MIN_MATRIX_SIDE


def _split_lines(lines: list[str], delimiter: str) -> list[CsvRow]:
    # Each line is parsed separately, so a stray quote in the header cannot consume the matrix.
    return [
        (line_number, fields)
        for line_number, line in enumerate(lines, 1)
        for _, fields in parse_csv_rows([line.strip() if delimiter == " " else line], delimiter)
    ]


def _is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def _is_matrix_row(fields: list[str]) -> bool:
    """Return whether a row is mostly numbers; it may have a title or a damaged value."""
    sample = list(islice(filter(None, fields), _SAMPLED_FIELDS))
    return sum(map(_is_number, sample)) >= max(MIN_MATRIX_SIDE - 1, len(sample) / 2)


def _select_delimiter(lines: list[str]) -> str:
    longest_lines = heapq.nlargest(MIN_MATRIX_SIDE, lines, key=len)
    for delimiter in (*CSV_DELIMITERS, " "):
        rows = _split_lines(longest_lines, delimiter)
        if sum(_is_matrix_row(fields) for _, fields in rows) >= MIN_MATRIX_SIDE / 2:
            return delimiter
    raise InputError("it holds no matrix of numbers")


def _find_matrix_rows(lines: list[str]) -> list[CsvRow]:
    """Return the rows of the matrix, of equal length and still with any indices."""
    rows = _split_lines(lines, _select_delimiter(lines))
    widths = {
        index: _get_filled_width(fields)
        for index, (_, fields) in enumerate(rows)
        if _is_matrix_row(fields)
    }
    width = max(widths.values())
    # A short row of numbers is a preamble above the matrix, but a truncated row below it.
    first_index = next(index for index, row_width in widths.items() if row_width > width / 2)
    last_index = max(
        index
        for index, (_, fields) in enumerate(rows)
        if index in widths or all(map(_is_number, fields[:2]))
    )
    rows = rows[first_index : last_index + 1]
    if len(header := rows[0][1]) == width - 1 and _is_index_sequence(header):
        header.insert(0, "")  # The index row omits the corner cell.
    expected_count = statistics.mode(min(len(fields), width) for _, fields in rows)
    for line_number, fields in rows:
        if (count := min(len(fields), width)) != expected_count:
            raise InputError(
                f"line {line_number} has {count} values where others have {expected_count}"
            )
    return [(line_number, fields[:width]) for line_number, fields in rows]


def _get_filled_width(fields: list[str]) -> int:
    return next(width for width in range(len(fields), 0, -1) if fields[width - 1])


def _is_index_sequence(fields: list[str]) -> bool:
    """Return whether `fields` are row or column numbers from any start, or evenly spaced."""
    if len(fields) < MIN_MATRIX_SIDE:
        return False
    values = np.array([parse_float(field) if _is_number(field) else np.nan for field in fields])
    values[np.isinf(values)] = np.nan
    steps = np.diff(values)
    is_long = len(fields) >= _MIN_COORDINATE_COUNT
    if is_long and steps[0] and np.allclose(steps, steps[0]):
        return True
    # One number may be damaged, so the start is derived from each of the first two.
    first_indices = {values[0], values[1] - 1}
    for start in filter(float.is_integer, map(float, first_indices)):
        mismatch_count = np.count_nonzero(values != start + np.arange(len(values)))
        max_mismatch_count = len(fields) > MIN_MATRIX_SIDE and (is_long or start in (0, 1))
        if mismatch_count <= max_mismatch_count:
            return True
    return False


def _has_index(first: list[str], second: list[str]) -> bool:
    """Return whether the `first` row or column is an index, given the `second` one.

    If both are evenly spaced, they are a gradient in the data.
    """
    is_index = _is_index_sequence(first) or _is_index_sequence(first[1:])
    return is_index and not _is_index_sequence(second[1:])


def _remove_indices(rows: list[CsvRow]) -> list[CsvRow]:
    while rows[0][1] and not any(fields[0] for _, fields in rows):
        rows = [(line_number, fields[1:]) for line_number, fields in rows]
    _check_matrix_size(rows)
    if _has_index(rows[0][1], rows[1][1]):
        rows = rows[1:]
    first_column, second_column = ([fields[index] for _, fields in rows] for index in (0, 1))
    if sum(field.lower().startswith("frame") for field in first_column) > 1:
        raise InputError("it holds several frames. Save each as a separate file")
    # FLIR Tools writes "Frame 1" before the first row, and an empty field before the others.
    if _has_index(first_column, second_column) or not any(map(_is_number, first_column)):
        rows = [(line_number, fields[1:]) for line_number, fields in rows]
    _check_matrix_size(rows)
    return rows


def _check_matrix_size(rows: list[CsvRow]) -> None:
    if len(rows) < MIN_MATRIX_SIDE or len(rows[0][1]) < MIN_MATRIX_SIDE:
        raise InputError(
            f"it holds no matrix of at least {MIN_MATRIX_SIDE}x{MIN_MATRIX_SIDE} numbers"
        )


def _parse_numbers(rows: list[CsvRow]) -> np.ndarray:
    matrix = np.empty((len(rows), len(rows[0][1])), np.float32)
    for values, (line_number, fields) in zip(matrix, rows, strict=True):
        try:
            values[:] = [parse_float(field or "nan") for field in fields]
        except ValueError:
            invalid_field = next(field for field in fields if field and not _is_number(field))
            raise InputError(
                f"line {line_number} holds {invalid_field!r}, which is not a number"
            ) from None
    return matrix
