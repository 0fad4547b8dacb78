import csv
import re

import numpy as np
import pytest

from plate_det2 import InputError
from plate_det2.images import ThermalImage, write_image
from plate_det2.inspection import inspect
from tests.helpers.flir_files import write_dji_rjpeg, write_flir
from tests.helpers.synthetic_plant import StubDetector
from tests.helpers.synthetic_substation import add_joint, add_sun, make_scene

MARKUP = '=1+1 <b id="bold">北</b>'
FIND_CLIPPED_ELEMENTS = """[...document.querySelectorAll("body *")].filter(element =>
    element.getBoundingClientRect().right > document.documentElement.clientWidth + 1
    || (getComputedStyle(element).overflow != "visible" && element.tagName != "IMG")
).map(element => element.outerHTML.slice(0, 80))"""


def write_frame(path, celsius):
    write_image(path, ThermalImage.from_celsius(celsius))
    return path


def count_pdf_pages(page):
    pdf = page.pdf(prefer_css_page_size=True)
    sizes = re.findall(rb"/MediaBox \[0 0 (\d+)\S* (\d+)", pdf)
    assert all(
        abs(int(width) - 595) <= 1 and abs(int(height) - 842) <= 1 for width, height in sizes
    )
    return len(sizes)


def check_nothing_is_clipped(page):
    for media, width in (("screen", 1280), ("screen", 390), ("print", 688)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(FIND_CLIPPED_ELEMENTS) == []


def test_rules_gives_each_image_a_status(run_cli, tmp_path):
    missing = make_scene()[0]
    missing[:60] = np.nan
    frames = {
        "blank": np.random.default_rng(0).normal(25, 0.3, (120, 160)),
        "healthy": make_scene()[0],
        "joint": add_joint(make_scene()[0], 65, 40, 30),
        "missing": missing,
        "sun": add_sun(make_scene()[0], 135, 50),
    }
    for name, celsius in frames.items():
        write_frame(tmp_path / f"images/{name}.tiff", celsius)
    assert run_cli("inspect", "rules", tmp_path / "images", "--output", tmp_path / "out")[0] == 0
    cells, findings = (
        list(csv.DictReader((tmp_path / "out" / name).read_text("utf-8").splitlines()))
        for name in ("cells.csv", "findings.csv")
    )
    assert [(row["status"], row["reason_codes"]) for row in cells] == [
        ("could not be inspected", "blank_frame"),
        ("healthy", ""),
        ("faulty", ""),
        ("could not be inspected", "pixels_missing"),
        ("healthy", "sun_in_view"),
    ]
    assert float(cells[-1]["max_celsius"]) < 21
    actual = [(row["cell"], row["severity"], row["peak_x"], row["peak_y"]) for row in findings]
    assert actual == [("joint", "repair at once", "65", "40")]


@pytest.mark.parametrize("detection_count", [0, 2])
def test_hot_pole_that_the_model_misses_makes_the_image_faulty(tmp_path, detection_count):
    celsius, detections = make_scene((0, 0, 117))
    model = StubDetector([detections[:detection_count]], ["breaker"])
    result = inspect(model, write_frame(tmp_path / "yard.tiff", celsius))
    assert (result.cells[0].status, result.cells[0].worst) == ("faulty", "repair at once")
    assert result.findings[0].peak_celsius == pytest.approx(137, abs=0.2)


def test_ambient_table_and_custom_bands_take_effect(tmp_path):
    for name in "abc":
        write_frame(tmp_path / f"images/{name}.tiff", add_joint(make_scene()[0], 65, 40, 10))
    (tmp_path / "air.csv").write_text("Image;Ambient\na.tiff;20,5\nb.tiff;12\n")
    (tmp_path / "limits.toml").write_text(
        '[equipment]\nseverities = ["C", "B", "A"]\n'
        'over_like = {normal_below = 2, bands = [{severity = "C"}]}\n'
        "over_ambient = {normal_below = 1, "
        'bands = [{severity = "B", up_to = 15}, {severity = "A"}]}'
    )
    options = {"ambient": tmp_path / "air.csv", "limits": tmp_path / "limits.toml"}
    result = inspect("rules", tmp_path / "images", **options)
    actual = [(row.cell, row.severity, row.ambient_celsius) for row in result.findings]
    assert actual == [("b", "A", 12), ("a", "B", 20.5), ("c", "C", None)]
    assert "not in the ambient table" in result.cells[2].note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ambient": 68}, "ambient=68 C contradicts the scene.*Fahrenheit is 20 C"),
        ({"ambient": "warm"}, "not an ambient"),
        ({"emissivity": 95}, "emissivity <= 1"),
        ({"emissivity": 0.8}, "no camera calibration"),
        ({"min_score": 0.5}, "min_spot_rise"),
        ({"inlet": "left"}, "--plates"),
        ({"plates": 40, "emissivity": 0.9}, "--emissivity is for power equipment"),
        ({"plates": 40, "job": "job.toml"}, "--job is for power equipment"),
    ],
)
def test_inspect_rejects_invalid_options(tmp_path, options, message):
    path = write_frame(tmp_path / "yard.tiff", add_sun(make_scene()[0], 135, 50))
    with pytest.raises(InputError, match=message):
        inspect("rules", path, **options)


def test_rules_rejects_images_without_temperatures(tmp_path):
    write_image(tmp_path / "gray.png", (make_scene()[0] + 50).astype(np.uint8))
    with pytest.raises(InputError, match=r"need temperatures.*--site or --plates"):
        inspect("rules", tmp_path / "gray.png")
    write_dji_rjpeg(tmp_path / "drone.jpg", np.zeros((48, 64, 3), np.uint8))
    with pytest.raises(InputError, match="cannot be decoded"):
        inspect("rules", tmp_path / "drone.jpg")


def test_emissivity_options_recompute_the_temperatures(run_cli, tmp_path):
    celsius = add_joint(make_scene()[0], 65, 40, 40)
    path = write_flir(tmp_path / "yard.jpg", celsius, emissivity=0.95, reflected_celsius=20)

    def get_peak(*options):
        output = tmp_path / f"out{len(options)}"
        assert run_cli("inspect", "rules", path, "--output", output, *options)[0] == 0
        (row,) = csv.DictReader((output / "findings.csv").read_text().splitlines())
        return float(row["peak_celsius"]), float(row["emissivity"])

    assert get_peak() == pytest.approx((60, 0.95), abs=0.1)
    peak, emissivity = get_peak("--emissivity", 0.8)
    assert (peak, emissivity) == (pytest.approx(66, abs=1), 0.8)
    assert get_peak("--emissivity", 0.8, "--reflected-celsius", 0)[0] > peak + 2


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    (images := directory / "images").mkdir()
    celsius, detections = make_scene()
    photo = np.full((48, 64, 3), 128, np.uint8)
    write_flir(images / "a.jpg", add_joint(celsius, 65, 40, 30), emissivity=0.9, visible=photo)
    write_frame(images / "b.tiff", add_joint(make_scene()[0], 105, 80, 10))
    write_frame(images / "c.tiff", make_scene()[0])
    (images / "d.tiff").write_bytes(b"truncated")
    (directory / "assets.csv").write_text(f'Image;Asset\na;{MARKUP}\nc.tiff;"Bay\n3"', "utf-8")
    (directory / "job.toml").write_text(
        f"client = '{MARKUP}'\nsite = 'North'\nload = 80\nmanifest = 'assets.csv'", "utf-8"
    )
    model = StubDetector([detections] * 3, ["breaker"])
    inspect(model, images, directory / "out", job=directory / "job.toml")
    return directory / "out/report.html"


def test_report_cover_has_the_job_and_the_exceptions(report_path, open_page):
    page = open_page(report_path)
    assert page.locator("#job td").all_inner_texts()[:3] == [MARKUP, "North", "80"]
    assert not page.locator("#bold").count()
    assert page.locator("#findings tbody tr").count() == 2
    first_row = page.locator("#findings tbody tr").first.locator("td").all_inner_texts()
    assert first_row[:5] == ["1", "repair at once", MARKUP, "breaker", "50.0"]
    assert "guidance only" in page.inner_text("body")
    assert "simulated" not in page.inner_text("body")


def test_report_exception_page_has_markers_photo_and_settings(report_path, open_page):
    page = open_page(report_path)
    image, marker = (
        page.locator(f"#exception-1 .thermal {selector}").bounding_box()
        for selector in ("img", ".peak")
    )
    for start, length, expected in (("x", "width", 65.5 / 160), ("y", "height", 40.5 / 120)):
        actual = (marker[start] + marker[length] / 2 - image[start]) / image[length]
        assert actual == pytest.approx(expected, abs=0.005)
    assert [page.locator(f"#exception-{index} .photo").count() for index in (1, 2)] == [1, 0]
    text = " ".join(page.inner_text("#exception-1").split())
    assert "Major deficiency" in text
    assert "Emissivity 0.9 Reflected temperature 20.0 °C" in text
    assert re.search(r"Peak 50.0 °C Reference \(\w+\) 20.\d °C Difference (30.0|29.\d) K", text)


def test_report_lists_every_image_and_prints_on_a4(report_path, open_page):
    page = open_page(report_path)
    figures = page.locator("#images figure").all_inner_texts()
    assert len(figures) == 4
    assert "not in the manifest" in figures[1]
    assert "Bay 3" in figures[2] and "maximum 20.1 °C" in figures[2]
    assert "could not be inspected" in figures[3]
    check_nothing_is_clipped(page)
    assert count_pdf_pages(page) == 4


def test_report_of_real_substation_files(external_data_directory, tmp_path, open_page):
    images = external_data_directory / "data/cameras/flir-substation"
    result = inspect("rules", images, tmp_path / "out")
    assert result.status_counts["healthy"] >= 36
    assert [cell.cell for cell in result.cells if "sun" in cell.note] == ["FLIR3944", "FLIR3988"]
    page = open_page(tmp_path / "out/report.html")
    assert page.locator("#images img").count() == 40
    assert page.locator(".exception .photo").count() == len(result.findings) > 0
    check_nothing_is_clipped(page)
    assert count_pdf_pages(page) <= 1 + len(result.findings) + 5


def test_real_hot_cable_is_the_first_finding(external_data_directory):
    first = inspect(
        "rules", external_data_directory / "data/cameras/flir/Linear_load.jpg"
    ).findings[0]
    assert (first.peak_celsius, first.severity) == (pytest.approx(89.1, abs=0.3), "repair at once")
