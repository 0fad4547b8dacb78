import csv
import json
import subprocess
import sys
from datetime import datetime

import numpy as np
import pytest

from plate_det2 import InputError, read_image
from plate_det2.images import ImageKind, ThermalImage, write_image
from plate_det2.inspection import Status, cut, inspect
from plate_det2.inspection.site.schema import Site, load_site
from tests.helpers.synthetic_plant import StubDetector, create_cell, format_site_file, render_frame

FAULTS = [{3: "F3", 4: "F2"}, {}, {31: "F2"}]
WORK_LIST = [("A-1", 3, "F3"), ("A-1", 4, "F2"), ("A-3", 31, "F2")]


def create_cells(faults=FAULTS, **options):
    design = {"plates": 40, "margins": (30, 38), "clutter": False} | options
    return [create_cell(7, faults=cell_faults, **design).celsius for cell_faults in faults]


@pytest.fixture
def plant(tmp_path):
    (tmp_path / "site.toml").write_text(format_site_file())
    return tmp_path


@pytest.fixture(params=["with a reference", "without"])
def plant_with_optional_reference(plant, request):
    if request.param != "without":
        write_image(plant / "reference.png", render_frame(create_cells([{}, {}, {}])))
        (plant / "site.toml").write_text(format_site_file(layout='reference = "reference.png"'))
    return plant


def inspect_plant(plant, cells=None, shift=(0, 0)):
    if cells:
        write_image(plant / "frames/A.png", render_frame(cells, shift))
    return inspect("rules", plant / "frames", site=plant / "site.toml")


def get_work_list(result):
    return sorted((row.cell, row.plate or 0, row.label) for row in result.findings)


def run_command_without_torch(*arguments):
    program = "import sys; sys.modules['torch'] = None; from plate_det2.cli.app import main; main()"
    argv = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True)


@pytest.mark.parametrize("shift", [(0, 0), (12, 0), (-12, 3), (-40, 0), (0, 28)])
def test_drift_does_not_change_plate_numbers(plant_with_optional_reference, shift):
    result = inspect_plant(plant_with_optional_reference, create_cells(), shift)
    assert get_work_list(result) == WORK_LIST
    assert [cell.status for cell in result.cells] == ["faulty", "healthy", "faulty"]


@pytest.mark.parametrize("shift", [(0, 75), (0, 170), (110, 0)])
def test_moved_view_is_not_inspected(plant_with_optional_reference, shift):
    result = inspect_plant(plant_with_optional_reference, create_cells(), shift)
    assert result.status_counts[Status.NOT_INSPECTED] == 3
    assert not result.findings
    assert "A.png" in result.problems[0]


@pytest.mark.parametrize("shift", [(0, 0), (12, 0)])
@pytest.mark.parametrize("hidden", [(1, 0), (0, 3), (2, 2)])
def test_peer_cells_locate_row_with_hidden_end(plant_with_optional_reference, hidden, shift):
    cells = create_cells([{}, {}]) + create_cells([{31: "F2"}], hidden=hidden)
    plate = 0 if all(hidden) else 31
    assert get_work_list(inspect_plant(plant_with_optional_reference, cells, shift)) == [
        ("A-3", plate, "F2")
    ]


def test_plates_are_numbered_from_inlet_of_each_cell(plant):
    (plant / "site.toml").write_text(format_site_file(inlets=["left", "left", "right"]))
    *cells, last = create_cells()
    assert get_work_list(inspect_plant(plant, [*cells, last[:, ::-1]]))[-1] == ("A-3", 31, "F2")


def test_inspect_handles_vertical_cells(plant):
    write_image(plant / "frames/A.png", render_frame(create_cells()).T)
    site = load_site(plant / "site.toml").model_dump()
    site |= {"frame_size": site["frame_size"][::-1], "crop_size": (155, 548)}
    site["lens"]["center"] = site["lens"]["center"][::-1]
    for cell in site["layouts"][0]["cells"]:
        cell |= {"corners": [corner[::-1] for corner in cell["corners"]], "inlet": "top"}
    assert get_work_list(inspect("rules", plant / "frames", site=Site(**site))) == WORK_LIST


@pytest.mark.parametrize("anomaly", ["emptied", "dense steam", "half covered"])
def test_obscured_cell_is_not_healthy(plant_with_optional_reference, anomaly):
    obscured = {
        "emptied": create_cells([{}], bars=False)[0],
        "dense steam": 40 + 0.07 * (create_cells([{9: "F3"}])[0] - 40),
        "half covered": create_cells([{}], hidden=(20, 0))[0],
    }[anomaly]
    first, second, third = inspect_plant(
        plant_with_optional_reference, [*create_cells([{}, {}]), obscured]
    ).cells
    assert [first.status, second.status] == ["healthy", "healthy"]
    assert third.status == "could not be inspected"
    assert third.note


def test_faults_of_latest_usable_frame_stay_listed_after_blank_frame(plant):
    shutter = np.random.default_rng(0).integers(4000, 4010, (640, 720), np.uint16)
    frames = {
        "A_x": render_frame(create_cells()),
        "A_b": render_frame(create_cells(FAULTS[::-1])),
        "A_a": shutter,
    }
    for hour, (name, pixels) in enumerate(frames.items()):
        image = ThermalImage(pixels, ImageKind.COUNTS, datetime(2025, 1, 1, hour))
        write_image(plant / f"frames/{name}.tiff", image)
    result = inspect_plant(plant)
    assert get_work_list(result) == [("A-1", 31, "F2"), ("A-3", 3, "F3"), ("A-3", 4, "F2")]
    assert {row.captured_at.hour for row in result.findings} == {1}
    assert "latest_frame_unusable" in result.cells[0].reason_codes
    assert result.cells[1].status == "could not be inspected"


def test_inspect_command_gives_every_cell_a_status(plant):
    (plant / "site.toml").write_text(format_site_file(["A", "shut", "torn", "absent"]))
    write_image(plant / "frames/A.png", render_frame(create_cells()))
    write_image(plant / "frames/stranger.png", render_frame(create_cells()))
    write_image(plant / "frames/shut.png", np.full((640, 720), 4000, np.uint16))
    (plant / "frames/torn.png").write_bytes(b"not an image")
    argv = ["inspect", "rules", plant / "frames", "--site", plant / "site.toml"]
    process = run_command_without_torch(*argv, "--output", plant / "out")
    assert process.returncode == 3
    assert "stranger.png" in process.stderr
    assert "torn.png" in process.stderr

    def read_table(name):
        return list(csv.DictReader((plant / "out" / name).read_text().splitlines()))

    statuses = [row["status"] for row in read_table("cells.csv")]
    assert statuses[3:] == ["could not be inspected"] * 6 + ["not photographed"] * 3
    worst = read_table("findings.csv")[0]
    assert list(worst)[:5] == ["image", "cell", "plate", "label", "score"]
    assert (worst["cell"], worst["plate"], worst["label"]) == ("A-1", "3", "F3")
    assert json.loads((plant / "out/findings.json").read_text())[0]["plate"] == 3
    second_process = run_command_without_torch(*argv, "--output", plant / "out")
    assert (second_process.returncode, "already holds" in second_process.stderr) == (2, True)


def test_inspect_without_valid_image_raises_and_writes_nothing(plant):
    write_image(plant / "frames/A.png", np.zeros((64, 64), np.uint16))
    with pytest.raises(InputError, match="frame_size"):
        inspect("rules", plant / "frames", plant / "out", site=plant / "site.toml")
    assert sorted(path.name for path in plant.iterdir()) == ["frames", "site.toml"]


def test_invalid_image_does_not_affect_its_batch(tmp_path):
    cell = create_cell(7, faults={5: "F3"})
    write_image(tmp_path / "a.png", cell.gray)
    write_image(tmp_path / "b.png", np.dstack([cell.gray, cell.gray, 255 - cell.gray]))
    result = inspect("rules", tmp_path, plates=cell.plates, inlet="left")
    assert get_work_list(result) == [("a", 5, "F3")]
    assert result.cells[1].status == "could not be inspected"
    assert "8-bit colour" in result.problems[0]
    assert "black to white" in result.notices[0]


def test_model_detects_inlet_in_crops(tmp_path):
    cell = create_cell(7, faults={5: "F3"}).mirror().transpose()
    for day in ("mon", "tue"):
        write_image(tmp_path / day / "cell.png", cell.gray)
    result = inspect(StubDetector([cell.detections] * 2), tmp_path, plates=cell.plates)
    assert [row.plate for row in result.findings] == [5, 5]
    assert len({row.cell for row in result.findings}) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inlet": "left"}, "need --plates"),
        ({"plates": 0}, "--plates takes"),
        ({"plates": 40, "ambient": 20}, "for power equipment"),
        ({"plates": 40, "inlet": "top"}, "left or right"),
    ],
)
def test_inspect_rejects_invalid_options(tmp_path, options, message):
    write_image(tmp_path / "a.png", create_cell(0).gray)
    with pytest.raises(InputError, match=message):
        inspect("rules", tmp_path, **options)


def test_cut_preserves_temperatures(plant):
    cells = create_cells()
    frame = render_frame(cells)
    frame[300, 300] = 60000  # A dead pixel.
    write_image(plant / "frames/A.png", frame)
    process = run_command_without_torch(
        "cut", plant / "frames", "--site", plant / "site.toml", "--output", plant / "out"
    )
    assert process.returncode == 0
    for number, expected in enumerate(cells, 1):
        error = np.abs(read_image(plant / f"out/images/A_A-{number}.tiff").celsius - expected)[
            2:-2, 2:-2
        ]
        assert error.mean() < 0.3
        assert error.max() < 4
    assert len(list((plant / "out/previews").iterdir())) == 3
    assert (plant / "out/outlines/A.png").is_file()


def test_cut_writes_crops_only_inside_output_directory(plant):
    (plant / "site.toml").write_text(
        format_site_file().replace("['A']", "{A = ['../x', '..:x', 'y']}")
    )
    for day in ("mon", "tue"):
        write_image(plant / "frames" / day / "A.png", render_frame(create_cells()))
    assert cut(plant / "frames", plant / "site.toml", plant / "out").crops == 6
    assert len(list((plant / "out/images").glob("*.tiff"))) == 6
