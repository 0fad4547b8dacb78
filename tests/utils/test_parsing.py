from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plate_det2.errors import InputError
from plate_det2.utils.image_table import ImageTable
from plate_det2.utils.parsing import StrictModel, parse_float, read_text, read_toml


@pytest.mark.parametrize("text", ["-1.5", " -1,5 ", "\u22121,5", "-15e-1"])
def test_parse_float_accepts_locale_variants(text):
    assert parse_float(text) == -1.5


def test_parse_float_rejects_thousands_separator():
    with pytest.raises(ValueError, match="could not convert"):
        parse_float("1,234.5")


@given(
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_image_table_is_independent_of_csv_dialect(tmp_path_factory, delimiter, newline, encoding):
    rows = [
        ["Round 3"],
        [],
        ["Note", " IMAGE", "Ambient "],
        ["", "Süd_001.TIFF", '"10,5"'],
        ["", ""],
    ]
    path = tmp_path_factory.getbasetemp() / "ambient.csv"
    path.write_bytes(newline.join(map(delimiter.join, rows)).encode(encoding))
    assert ImageTable(path, "ambient").get(Path("in/Su\u0308d_001.tiff")) == "10,5"


@pytest.mark.parametrize(("name", "encoding"), [("Süd", "cp1252"), ("南", "gbk")])
def test_image_table_rejects_legacy_encoding_by_name(tmp_path, name, encoding):
    (tmp_path / "ambient.csv").write_bytes(f"image;ambient\n{name}.tiff;10".encode(encoding))
    with pytest.raises(InputError, match=r"ambient\.csv, line 2: the encoding is not UTF-8"):
        ImageTable(tmp_path / "ambient.csv", "ambient")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,ambient\na.png,10,5", "line 2: there are more values than columns"),
        ("image,ambient\na.png,1\nA.PNG,2", "line 3: A.PNG has a second, different ambient"),
        ("image,ambient,ambient\na.png,1,2", 'several columns named "ambient"'),
        ("image,ambient\na.png,1\n,2", "line 3: ambient '2' has no image"),
        ("image,ambient\na.png,", "no row with a value"),
        ("file,ambient\na.png,1", 'needs a header with the columns "image" and "ambient"'),
    ],
)
def test_image_table_rejects_ambiguous_table(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        ImageTable(tmp_path / "a.csv", "ambient")


def test_read_text_rejects_oversized_file(tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes(1_000_001))
    with pytest.raises(InputError, match=r"a\.txt.*limit of 1 MB"):
        read_text(tmp_path / "a.txt", 1_000_000)


def test_read_toml_names_each_invalid_key(tmp_path):
    class Settings(StrictModel):
        sizes: list[int]

    (tmp_path / "a.toml").write_text('sizes = [1, "x"]\nsize = 2')
    with pytest.raises(InputError, match=r"a\.toml: sizes #2: .*integer; size: unknown key\.$"):
        read_toml(tmp_path / "a.toml", Settings)
