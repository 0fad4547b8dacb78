"""A cell is healthy only on evidence, and a plate number is right or withheld."""

import tomllib
from datetime import datetime

import cv2
import numpy as np
import pytest
from pydantic import TypeAdapter

from plate_det2 import InputError
from plate_det2.images import ImageKind, ThermalImage, write_image
from plate_det2.inspection import FrameResult, Inspector, Limits, inspect
from plate_det2.inspection.plates.rules import WorkListDetector
from tests.helpers.synthetic_plant import StubDetector, create_cell, format_site_file, render_frame

# With these margins, the pitch is 12 pixels and plate N spans 22 + 12 N to 34 + 12 N.
DESIGN = {"plates": 40, "margins": (34, 34), "clutter": False}
FAULTS = {10: "F3", 30: "F2"}


def create_celsius(faults=None, **options):
    return create_cell(7, faults=faults or {}, **DESIGN | options).celsius


def get_columns(first_plate, last_plate):
    return slice(22 + 12 * first_plate, 34 + 12 * last_plate)


def inspect_crop(directory, pixels, model="rules", **options):
    image = pixels if pixels.dtype == np.uint8 else ThermalImage.from_celsius(pixels)
    write_image(directory / "cell.tiff", image)
    return inspect(model, directory / "cell.tiff", **{"plates": 40, "inlet": "left"} | options)


def get_labels(result):
    return {row.plate: row.label for row in result.findings}


def write_frame(path, cells, captured_at=None, transform=lambda pixels: pixels):
    pixels = np.ascontiguousarray(transform(render_frame(cells)))
    write_image(path, ThermalImage(pixels, ImageKind.COUNTS, captured_at))


def write_site(directory, reference_cells=None, **options):
    if reference_cells:
        write_frame(directory / "reference.tiff", reference_cells)
        options["layout"] = 'reference = "reference.tiff"'
    (directory / "site.toml").write_text(format_site_file(**options))


def inspect_site(directory):
    return inspect("rules", directory / "frames", site=directory / "site.toml")


def get_statuses(result):
    return [cell.status for cell in result.cells]


@pytest.mark.parametrize("plates", [range(12, 22), range(1, 10), range(26, 41), range(5, 30)])
def test_run_of_shorts_is_listed_without_model_detections(tmp_path, plates):
    cell = create_cell(7, faults=dict.fromkeys(plates, "F2"), **DESIGN)
    result = inspect_crop(tmp_path, cell.celsius, StubDetector([cell.detections[-2:]]))
    assert get_labels(result) == dict.fromkeys(plates, "F2")


def test_all_shorted_plates_are_listed_against_reference(tmp_path):
    write_site(tmp_path, [create_celsius()] * 3)
    shorted = create_celsius(dict.fromkeys(range(1, 41), "F2"))
    write_frame(tmp_path / "frames/A.tiff", [create_celsius(), shorted, create_celsius()])
    result = inspect_site(tmp_path)
    assert get_statuses(result) == ["healthy", "faulty", "healthy"]
    assert sorted(get_labels(result)) == list(range(1, 41))


def test_all_shorted_crop_is_a_hot_cell(tmp_path):
    result = inspect_crop(tmp_path, create_celsius(dict.fromkeys(range(1, 41), "F3")))
    assert get_labels(result) == {None: "hot cell"}


def test_hot_cell_is_measured_against_peers(tmp_path):
    write_site(tmp_path)
    write_frame(tmp_path / "frames/A.tiff", [create_celsius() + rise for rise in (0, 25, 0)])
    (row,) = inspect_site(tmp_path).findings
    assert (row.cell, row.label) == ("A-2", "hot cell")
    assert row.rise_kelvin == pytest.approx(25, abs=1)


@pytest.mark.parametrize("plates", [(17, 17), (17, 18)])
def test_cold_plates_are_findings(tmp_path, plates):
    celsius = create_celsius()
    celsius[10:-10, get_columns(*plates)] -= 12
    assert get_labels(inspect_crop(tmp_path, celsius)) == dict.fromkeys(plates, "cold plate")


def test_covered_plates_make_cell_partly_inspected(tmp_path):
    celsius = create_celsius({20: "F3"})
    celsius[:, get_columns(16, 24)] = 36
    (cell,) = inspect_crop(tmp_path, celsius).cells
    assert (cell.status, cell.reason_codes) == ("partly inspected", "plates_hidden")
    first, last = map(int, cell.note.split()[-1].split("-"))
    assert (first, last) == pytest.approx((16, 24), abs=1)


def test_cell_with_only_anodes_is_not_inspected(tmp_path):
    write_site(tmp_path, [create_celsius()] * 3)
    anodes = create_celsius(margins=(28, 28), plates=41) - 5
    write_frame(tmp_path / "frames/A.tiff", [create_celsius(), anodes, create_celsius()])
    assert get_statuses(inspect_site(tmp_path)) == ["healthy", "could not be inspected", "healthy"]


@pytest.mark.parametrize(("plates", "text"), [(39, "40 plates"), (41, "40 plates"), (20, "plates")])
def test_wrong_plate_count_withholds_numbers(tmp_path, plates, text):
    result = inspect_crop(tmp_path, create_celsius(FAULTS), plates=plates)
    assert {row.plate for row in result.findings} == {None}
    assert text in result.findings[0].note


def test_rules_check_inlet_by_port_temperatures(tmp_path):
    celsius = create_celsius(FAULTS)
    result = inspect_crop(tmp_path, celsius, inlet="right")
    assert {(row.plate, row.reason_codes) for row in result.findings} == {(None, "inlet_conflict")}
    limits = Limits(plates={"warmer_port": "Outlet"})
    result = inspect_crop(tmp_path, celsius, inlet="right", limits=limits)
    assert get_labels(result) == {31: "F3", 11: "F2"}


def test_limits_decide_severities_and_do_not_change_rises(tmp_path):
    cell = create_cell(7, faults=FAULTS, **DESIGN)
    default, custom = (
        inspect_crop(tmp_path, cell.celsius, StubDetector([cell.detections]), limits=limits)
        for limits in (None, Limits(plates={"F1": 10, "F2": 20, "F3": 40}))
    )
    assert get_labels(default) == FAULTS
    assert get_labels(custom) == {10: "F2", 30: "F1"}
    assert [row.rise_kelvin for row in custom.findings] == [
        row.rise_kelvin for row in default.findings
    ]


def test_saturated_fault_is_not_demoted(tmp_path):
    celsius = create_celsius({10: "F3"})
    (row,) = inspect_crop(tmp_path, celsius.clip(max=np.median(celsius) + 9)).findings
    assert (row.plate, row.label, row.saturated, row.reason_codes) == (10, "F3", True, "saturated")


def test_black_hot_image_is_rejected(tmp_path):
    result = inspect_crop(tmp_path, 255 - create_cell(7, faults=FAULTS, **DESIGN).gray)
    assert result.cells[0].reason_codes == "inverted_polarity"


def test_auto_ranged_image_has_notice(tmp_path):
    gray = cv2.normalize(create_celsius(), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    result = inspect_crop(tmp_path, gray)
    assert get_statuses(result) == ["healthy"]
    assert "auto-ranged" in result.notices[0]


def test_implausible_temperatures_are_rejected(tmp_path):
    result = inspect_crop(tmp_path, create_celsius() + 273)
    assert result.cells[0].reason_codes == "implausible_temperatures"


@pytest.mark.parametrize("axis", [0, 1])
def test_mirrored_frame_is_rejected(tmp_path, axis):
    cells = [create_cell(seed, faults={}, **DESIGN).celsius for seed in range(3)]
    write_site(tmp_path, cells)
    write_frame(tmp_path / "frames/A.tiff", cells, transform=lambda pixels: np.flip(pixels, axis))
    assert {cell.reason_codes for cell in inspect_site(tmp_path).cells} == {"mirrored_frame"}


@pytest.mark.parametrize(("degrees", "zoom"), [(2.5, 1), (-1.5, 1.04), (0, 0.96)])
def test_rotation_and_zoom_are_corrected(tmp_path, degrees, zoom):
    def transform(pixels):
        matrix = cv2.getRotationMatrix2D((360, 320), degrees, zoom)
        return cv2.warpAffine(pixels, matrix, pixels.shape[::-1], borderMode=cv2.BORDER_REPLICATE)

    write_site(tmp_path, [create_celsius()] * 3)
    cells = [create_celsius(FAULTS), create_celsius(), create_celsius()]
    write_frame(tmp_path / "frames/A.tiff", cells, transform=transform)
    result = inspect_site(tmp_path)
    assert get_labels(result) == FAULTS
    assert get_statuses(result) == ["faulty", "healthy", "healthy"]


def test_later_repeat_of_a_frame_is_rejected(tmp_path):
    write_site(tmp_path, views=["A", "B"])
    for view, hour in (("A", 9), ("B", 8)):
        write_frame(
            tmp_path / f"frames/{view}.tiff", [create_celsius()] * 3, datetime(2025, 1, 1, hour)
        )
    result = inspect_site(tmp_path)
    assert [cell.reason_codes for cell in result.cells] == ["frozen_frame"] * 3 + [""] * 3


@pytest.mark.parametrize(
    ("time_format", "expected"), [("", FAULTS), ('time_format = "%d.%m.%Y"', {})]
)
def test_worst_frame_counts_unless_names_give_times(tmp_path, time_format, expected):
    write_site(tmp_path, top=time_format)
    write_frame(tmp_path / "frames/A_31.01.2025.tiff", [create_celsius(FAULTS)] * 3)
    write_frame(tmp_path / "frames/A_01.02.2025.tiff", [create_celsius()] * 3)
    assert get_labels(inspect_site(tmp_path)) == expected


@pytest.mark.parametrize("time_format", ["%H%M", "%Y%m%d%d", "%Y %b %d"])
def test_invalid_time_format_is_rejected(tmp_path, time_format):
    write_site(tmp_path, top=f'time_format = "{time_format}"')
    with pytest.raises(InputError, match="time_format"):
        Inspector("rules", site=tmp_path / "site.toml")


def test_frame_result_is_serializable_and_has_stable_id(tmp_path):
    write_site(tmp_path)
    covered = create_celsius({5: "F3"})
    covered[:, get_columns(16, 24)] = 36
    for name in ("A.tiff", "copy/A.tiff"):
        write_frame(tmp_path / name, [covered, *[create_celsius()] * 2], datetime(2025, 1, 1))
    inspector = Inspector("rules", site=tmp_path / "site.toml", thumbnails=True)
    frame, copy = (inspector.inspect_frame(tmp_path / name) for name in ("A.tiff", "copy/A.tiff"))
    assert (frame.id, frame.model_digest, copy.failure) == (copy.id, "rules", None)
    assert frame.cells[0].findings[0].frame_id == frame.id
    assert {5, 13, 27} <= set(frame.cells[0].visible_plates)
    assert not set(range(17, 24)) & set(frame.cells[0].visible_plates)
    assert frame.cells[1].visible_plates == list(range(1, 41))
    adapter = TypeAdapter(FrameResult)
    assert adapter.validate_json(adapter.dump_json(frame)) == frame


def test_prelabels_match_work_list(tmp_path):
    cell = create_cell(7, faults=FAULTS, **DESIGN)
    without_f3 = cell.detections[1:]
    prelabels = WorkListDetector(StubDetector([without_f3]))(
        ThermalImage.from_celsius(cell.celsius)
    )
    rows = inspect_crop(tmp_path, cell.celsius, StubDetector([without_f3])).findings
    assert sorted(prelabels.labels) == ["F2", "F3", "In", "Out"]
    for row in rows:
        (box,) = prelabels.boxes[prelabels.labels == row.label]
        assert box == pytest.approx([row.x1, row.y1, row.x2, row.y2], abs=1)


def test_documented_limits_are_the_defaults(request):
    manual = (request.config.rootpath / "docs/inspection.md").read_text(encoding="utf-8")
    example = tomllib.loads(manual.split("```toml")[1].split("```")[0])
    assert Limits.model_validate(example).model_dump() == Limits().model_dump()
