import csv
import json

import pytest

from plate_det2.images import write_image
from plate_det2.inspection import inspect
from tests.helpers.synthetic_plant import (
    StubDetector,
    create_cell,
    format_site_file,
    render_frame,
)

MARKUP = '=1+1 <b id="bold">北</b>'


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plant")
    design = {"plates": 40, "margins": (34, 34), "clutter": False}
    cells = [create_cell(7, faults=item, **design) for item in ({5: "F2"}, {}, {31: "F3"})]
    cells[2] = cells[2].mirror()
    write_image(directory / "A.png", render_frame([cell.celsius for cell in cells]))
    views = f"{{A = ['A-1', 'A-2', '{MARKUP}'], B = ['B-1', 'B-2', 'B-3']}}"
    site = format_site_file(inlets=["left", "left", "right"]).replace("['A']", views)
    (directory / "site.toml").write_text(site, encoding="utf-8")
    model = StubDetector([cell.detections for cell in cells], simulated_only=True)
    inspect(model, directory, directory / "out", site=directory / "site.toml")
    return directory / "out"


def test_report_sorts_by_severity_and_escapes_names(output_directory, open_page):
    page = open_page(output_directory / "report.html")
    first = page.locator("#findings tbody tr").first.locator("td").all_inner_texts()
    assert first[:3] == ["F3", MARKUP, "31"]
    assert not page.locator("#bold").count()
    text = page.inner_text("body")
    assert "Model: stub" in text
    assert "only simulated data" in text
    assert page.locator("#map > *").count() == 6
    assert page.inner_text("#map").count("not photographed") == 3


def test_map_and_thumbnail_mark_plate_position(output_directory, open_page):
    page = open_page(output_directory / "report.html")

    def get_relative_position(mark, container):
        mark, container = (page.locator(item).bounding_box() for item in (mark, container))
        return (mark["x"] + mark["width"] / 2 - container["x"]) / container["width"]

    assert get_relative_position("#map i.F3", "#map .row:has(.F3)") == pytest.approx(
        30.5 / 40, abs=0.005
    )
    page.locator("#findings a").first.click()
    thumbnail_position = get_relative_position("figure:target .box", "figure:target img")
    assert thumbnail_position == pytest.approx((34 + 12 * 30.5) / 548, abs=0.005)
    assert "°C" in page.inner_text("figure:target .scale")


def test_report_fits_phone_and_print_widths(output_directory, open_page):
    page = open_page(output_directory / "report.html")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.set_viewport_size({"width": 690, "height": 1000})
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") <= 690
    assert page.evaluate("getComputedStyle(document.querySelector('#map')).maxHeight") == "none"


def test_cell_name_is_escaped_in_csv_and_unchanged_in_json(output_directory):
    with (output_directory / "findings.csv").open(encoding="utf-8-sig", newline="") as file:
        assert next(csv.DictReader(file))["cell"] == f"'{MARKUP}"
    assert json.loads((output_directory / "findings.json").read_text())[0]["cell"] == MARKUP
