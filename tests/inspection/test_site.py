from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from plate_det2 import InputError
from plate_det2.inspection.site.schema import CellRegion, Lens, load_site
from plate_det2.inspection.site.views import CellExtractor
from plate_det2.utils.image_table import ImageTable
from tests.helpers.synthetic_plant import format_site_file


def write_and_load_site(tmp_path, text):
    (tmp_path / "site.toml").write_text(text, encoding="utf-8-sig")
    return load_site(tmp_path / "site.toml")


def test_cell_region_sorts_corners():
    corners = [(10, 20), (400, 30), (405, 130), (8, 125)]
    cells = {CellRegion(corners=order, plates=40, inlet="Right") for order in permutations(corners)}
    (cell,) = cells
    assert cell.corners[:2] == ((8, 125), (10, 20))
    assert cell.inlet_first is False


def test_undistort_inverts_distort():
    lens = Lens(focal_length=500, center=(320, 256), k1=-0.2, k2=0.03, p1=0.002)
    points = np.array([[0.0, 0], [320, 256], [600, 100]])
    assert np.abs(lens.distort(points) - points).max() > 20
    assert lens.undistort(lens.distort(points)) == pytest.approx(points, abs=0.01)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("plates = 40", "plates = 0", "cells #1 plates"),
        ("plates = 40", "plates = 40\nplaets = 40", "plaets: unknown key"),
        ('inlet = "left"', 'inlet = "top"', "long side"),
        ("{view}-2", "{view}-1", 'more than one cell is named "A-1"'),
        ("['A']", "['A', 'a']", "more than one view"),
        ("['A']", "{A = ['one']}", "names 1 cells, not 3"),
        ("[720, 640]", "[320, 240]", "outside frame_size"),
        ("gain = 0.02", "", "gain and offset"),
        ("k1 = -0.1", "k1 = nan", "finite"),
        ("[lens]", "[lens", "not valid TOML"),
    ],
)
def test_load_site_names_invalid_value(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"site.toml.*{message}"):
        write_and_load_site(tmp_path, format_site_file().replace(old, new))


def test_views_table_names_cells(tmp_path):
    site = write_and_load_site(
        tmp_path, format_site_file().replace("['A']", "{A = ['1', '2', '北']}")
    )
    assert site.views[0].cell_names == ["1", "2", "北"]


def test_get_view_matches_file_name_prefix(tmp_path):
    extractor = CellExtractor(
        write_and_load_site(tmp_path, format_site_file(["V1", "V1-b", "V10", "01"]))
    )
    names = ["v1.tiff", "V1_0930.tiff", "V1-b (2).png", "V10.tiff"]
    assert [extractor.get_view(Path(name)).name for name in names] == ["V1", "V1", "V1-b", "V10"]
    for name in ("V11.tiff", "2025-01-04.tiff"):
        with pytest.raises(InputError, match="does not start with a view"):
            extractor.get_view(Path(name))


def test_get_view_uses_pattern_or_manifest(tmp_path):
    site = write_and_load_site(
        tmp_path, format_site_file(["A", "B"], top=r"view_pattern = 'pos-(\w+)/'")
    )
    assert CellExtractor(site).get_view(Path("pos-b/A.tiff")).name == "B"
    (tmp_path / "frames.csv").write_text("image,view\nmonday\\A.tiff,B\n")
    extractor = CellExtractor(
        write_and_load_site(tmp_path, format_site_file(["A", "B"], top='manifest = "frames.csv"'))
    )
    assert extractor.get_view(Path("rounds/monday/A.tiff")).name == "B"
    with pytest.raises(InputError, match="gives it no view"):
        extractor.get_view(Path("rounds/tuesday/A.tiff"))


def test_image_table_reads_spreadsheet_export(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("Round 4;;\r\n\r\nView ;Note;IMAGE\r\n B ;x;Ca\u00f1a.JPG\r\n;;\r\n", "utf-16")
    assert ImageTable(path, "view").get(Path("day/can\u0303a.jpg")) == "B"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,view\na,b", "needs a header"),
        ("image,view\na,b\na,c", "line 3: a has a second"),
        ("image,view\na,21,5", "line 2: there are more values"),
    ],
)
def test_image_table_rejects_ambiguous_rows(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        ImageTable(tmp_path / "table.csv", "view")
