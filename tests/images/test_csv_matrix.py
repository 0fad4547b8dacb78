import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plate_det2.errors import InputError
from plate_det2.images import TemperatureScale, read_image

MATRIX = np.random.default_rng(0).normal(15, 20, (7, 9)).round(2)
ROWS = [",".join(map(str, row)) for row in MATRIX]


def read_lines(directory, lines, newline="\n", encoding="utf-8"):
    (directory / "frame.CSV").write_bytes((newline.join(lines) + newline).encode(encoding))
    return read_image(directory / "frame.CSV")


@given(
    style=st.sampled_from([",.", "\t.", "\t,", ";,", ";.", " .", " ,", "|."]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    first_index=st.sampled_from([None, 0, 1, 120, -3]),
    preamble=st.booleans(),
    trailing=st.booleans(),
    quote=st.sampled_from(["", '"']),
)
def test_matrix_is_independent_of_csv_dialect(
    tmp_path_factory, style, newline, encoding, first_index, preamble, trailing, quote
):
    delimiter, decimal_mark = style
    rows = [[str(value).replace(".", decimal_mark) for value in row] for row in MATRIX]
    if first_index is not None:
        rows = [[str(number), *row] for number, row in enumerate(rows, first_index)]
        rows.insert(0, ["", *map(str, range(first_index, first_index + 9))])
    lines = [
        delimiter.join(quote + field + quote for field in row) + delimiter * trailing
        for row in rows
    ]
    if preamble:
        lines = ["All temperatures in °C.", "", r"C:\scans\1 (F).IS2", "9 7", *lines, "", "End"]
    image = read_lines(tmp_path_factory.getbasetemp(), lines, newline, encoding)
    np.testing.assert_allclose(image.pixels, MATRIX, atol=1e-5)
    assert (image.celsius is not None) == preamble


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("Unit: C", MATRIX),
        ("TEMPERATURE [°f]", (MATRIX - 32) / 1.8),
        ("Scan 12, degrees Celsius", MATRIX),
        ("Scan 12,°C", MATRIX),
        ("Unit: ℃", MATRIX),
        ("温度单位\uff1a℉", (MATRIX - 32) / 1.8),
        ('"Temperature unit","Fahrenheit"', (MATRIX - 32) / 1.8),
        ("Camera,X1,Unit,F", (MATRIX - 32) / 1.8),
        ("Temperature unit: °F; Emissivity: 0.95", (MATRIX - 32) / 1.8),
        ("Temperatures in Fahrenheit", (MATRIX - 32) / 1.8),
        ("Location: Unit F", None),
        ("Location,Unit F", None),
        ("Operator: Kelvin", None),
        ("Operator,Kelvin", None),
        ("Image taken in F", None),
        ("Site: Fahrenheit Road", None),
        ("Unit: 3", None),
        ("Max temperature [°F]: 120", None),
        ("Spot 1,20.0,°F", None),
        ("Reflected temperature: 20.0 °C", None),
        ("Refl. temp.,20.0,°C", None),
        ("Copyright (c) 2020", None),
        ("Cell (F)", None),
        ("Units: Counts\nAmbient in °C", None),
    ],
)
def test_only_unit_field_gives_temperatures(tmp_path, title, expected):
    celsius = read_lines(tmp_path, [title, *ROWS]).celsius
    if expected is None:
        assert celsius is None
    else:
        np.testing.assert_allclose(celsius, expected, atol=1e-4)


def test_matrix_with_cp1252_title_and_frame_column(tmp_path):
    lines = ["Températures en °C", f"Frame 1,{ROWS[0]}", *(f",{row}" for row in ROWS[1:])]
    np.testing.assert_allclose(
        read_lines(tmp_path, lines, encoding="cp1252").celsius, MATRIX, atol=1e-5
    )


def test_oversized_matrix_is_rejected(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(50_000_001)
    with pytest.raises(InputError, match="limit of 50 MB"):
        read_image(tmp_path / "a.csv")


def test_empty_field_is_missing_pixel(tmp_path):
    image = read_lines(tmp_path, [",," + ROWS[0].split(",", 2)[2], *ROWS[1:]])
    assert np.argwhere(np.isnan(image.pixels)).tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([*ROWS, "1.5,2"], "line 8 has 2 values where others have 9"),
        ([*ROWS[:3], ROWS[3] + ",7", *ROWS[4:]], "line 4 has 10 values"),
        (["n/a,n/a,n/a," + ROWS[0].split(",", 3)[3], *ROWS], "line 1 holds 'n/a'"),
        (["In °C", "In °F", *ROWS], "several units"),
        ([f"Frame {n},{row}" for n, row in enumerate(ROWS)], "several frames"),
        (["image,view", *["a.png,1"] * 9], "no matrix"),
    ],
)
def test_ambiguous_matrix_error_names_cause(tmp_path, lines, cause):
    with pytest.raises(InputError, match=f"frame.CSV: .*{cause}"):
        read_lines(tmp_path, lines)


@pytest.mark.parametrize(
    ("title", "encoding"),
    [
        ("Unit: °F", "cp1252"),
        ("Température [°F]", "cp1252"),
        ("All temperatures in °F.", "cp1252"),
        ("Unit: °F", "gbk"),
        ("Unit: ℉", "utf-16"),
    ],
)
def test_stated_unit_overrides_stored_scale_in_any_encoding(tmp_path, title, encoding):
    path = read_lines(tmp_path, [title, *ROWS], encoding=encoding).path
    image = read_image(path, TemperatureScale(unit="celsius"))
    np.testing.assert_allclose(image.celsius, (MATRIX - 32) / 1.8, atol=1e-4)


@pytest.mark.parametrize("encoding", ["gbk", "cp950", "utf-16-le"])
def test_undecodable_unit_is_rejected(tmp_path, encoding):
    with pytest.raises(InputError, match=r"frame\.CSV: .*encoding.*not UTF-8"):
        read_lines(tmp_path, ["Unit: ℉", *ROWS], encoding=encoding)


@pytest.mark.parametrize(("start", "step"), [(0, 1), (101, 1), (40, 2), (20, -1), (0, 0.5)])
@pytest.mark.parametrize(("has_row", "has_column"), [(True, True), (True, False), (False, True)])
def test_index_row_and_column_are_removed(tmp_path, start, step, has_row, has_column):
    matrix = np.vstack([MATRIX, MATRIX[::-1]])
    indices = start + step * np.arange(len(matrix))
    rows = np.column_stack([indices, matrix]) if has_column else matrix
    header = [",".join([""] * has_column + list(map(str, indices[:9])))] * has_row
    image = read_lines(tmp_path, [*header, *(",".join(map(str, row)) for row in rows)])
    np.testing.assert_allclose(image.pixels, matrix, atol=1e-5)


def test_gradient_is_not_mistaken_for_indices(tmp_path):
    gradient = np.add.outer(np.arange(20, 30), np.arange(10))
    image = read_lines(tmp_path, [",".join(map(str, row)) for row in gradient])
    np.testing.assert_array_equal(image.pixels, gradient)


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("Time = 2024-05-06 07:08:09", "2024-05-06T07:08:09"),
        ('"Captured at","2024/05/06 07:08:09+02:00",,', "2024-05-06T07:08:09+02:00"),
        ("Date: 05/06/2024 07:08:09", None),
        ("Last calibration: 2024-05-06 07:08:09", None),
    ],
)
def test_capture_time_comes_from_unambiguous_field(tmp_path, title, expected):
    captured_at = read_lines(tmp_path, [title, *ROWS]).captured_at
    assert (captured_at and captured_at.isoformat()) == expected


def test_unit_option_that_contradicts_header_is_rejected(tmp_path):
    path = read_lines(tmp_path, ["Unit: °F", *ROWS], encoding="cp1252").path
    with pytest.raises(InputError, match=r"frame\.CSV.*fahrenheit.*contradicts --unit celsius"):
        read_image(path, TemperatureScale.from_options("celsius", None, None))
    scale = TemperatureScale.from_options("f", None, None)
    assert scale == TemperatureScale(unit="fahrenheit")
    np.testing.assert_allclose(read_image(path, scale).celsius, (MATRIX - 32) / 1.8, atol=1e-4)
