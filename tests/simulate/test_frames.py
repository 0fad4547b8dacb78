import json

import cv2
import numpy as np
import pytest

from plate_det2.errors import InputError
from plate_det2.images import read_image
from plate_det2.inspection.site.schema import load_site
from plate_det2.simulate import simulate_frames
from plate_det2.simulate.tankhouse.camera_model import CraneCamera, FloorPlan
from plate_det2.simulate.tankhouse.conditions import Condition


@pytest.fixture(scope="module", params=["lying", "standing"])
def plant(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    simulate_frames(
        directory,
        10,
        4,
        cells_per_frame=3,
        mishaps=0.5,
        unphotographed=1,
        orientation=request.param,
    )
    truth = json.loads((directory / "truth.json").read_text())["cells"]
    return directory, load_site(directory / "site.toml"), truth


def rectify_cell(directory, site, cell):
    """Rectify a cell by its true corners, horizontally with its inlet on the left."""
    celsius = read_image(directory / "frames" / cell["image"], site.temperature).celsius
    undistorted = cv2.undistort(celsius, site.lens.matrix, site.lens.coefficients)
    corners = np.float32(site.lens.undistort(np.array(cell["corners"])))
    crop_corners = np.float32([[0, 0], [548, 0], [548, 155], [0, 155]]) - 0.5
    crop = cv2.warpPerspective(
        undistorted, cv2.getPerspectiveTransform(corners, crop_corners), (548, 155)
    )
    return crop if cell["inlet"] in ("left", "top") else crop[:, ::-1]


def test_site_file_matches_ground_truth(plant):
    _, site, truth = plant
    assert [name for view in site.views for name in view.cell_names] == [c["cell"] for c in truth]
    for region, cell in zip(site.layouts[0].cells, truth, strict=False):
        assert (region.plates, region.inlet) == (cell["plates"], cell["inlet"])
    assert site.layouts[0].reference.is_file()


def test_simulate_frames_covers_every_status_and_anomaly(plant):
    *_, truth = plant
    statuses = {"faulty", "healthy", "could not be inspected", "not photographed"}
    assert {cell["status"] for cell in truth} == statuses
    mishaps = {"hidden_end", "pitch_shift", "steam", "emptied", "shutter", None}
    assert {cell.get("mishap") for cell in truth} == mishaps
    assert {cell["anodes"] for cell in truth[:3]} == {True, False}
    assert all(bool(cell["faults"]) == (cell["status"] == "faulty") for cell in truth)


def test_frames_hold_temperatures_and_capture_times(plant):
    directory, site, truth = plant
    assert len(list((directory / "frames").iterdir())) == 10
    image = read_image(directory / "frames" / truth[0]["image"], site.temperature)
    assert image.size == site.frame_size
    assert 20 < np.median(image.celsius) < 65
    assert image.captured_at.isoformat() == truth[0]["captured_at"]


def test_rectified_f3_faults_are_at_their_plates(plant):
    directory, site, truth = plant
    checked = 0
    for cell in truth:
        for fault in (fault for fault in cell["faults"] if fault["label"] == "F3"):
            pitch = (548 - sum(cell["margins"])) / cell["plates"]
            center = cell["margins"][0] + (fault["plate"] - 0.5) * pitch
            crop = rectify_cell(directory, site, cell)[28:-28]
            assert (crop[:, int(center)] - np.median(crop, axis=1)).max() > 0.55 * fault["rise"]
            checked += 1
    assert checked >= 5


def test_obscured_cells_have_no_bar_pattern(plant):
    directory, site, truth = plant
    for cell in truth[:30]:
        profile = rectify_cell(directory, site, cell)[25:-25, 100:-100].mean(axis=0)
        ripple = np.std(profile - cv2.blur(profile[None], (15, 1))[0])
        assert (ripple < 0.2) == (cell["status"] == "could not be inspected")


def test_drift_is_small_except_for_pitch_shift(plant):
    _, site, truth = plant
    for number, cell in enumerate(truth[:30]):
        region = site.layouts[0].cells[number % 3]
        moved = np.linalg.norm(np.mean(cell["corners"], 0) - np.mean(region.corners, 0))
        assert 6 < moved < 16 if cell["mishap"] == "pitch_shift" else 0 < moved < 5


@pytest.mark.parametrize("is_vertical", [False, True])
def test_render_frame_matches_project_points(is_vertical):
    plan = FloorPlan(cells=4, gap=10)
    camera = CraneCamera(np.random.default_rng(0), plan, is_vertical, max_offset=12)
    floor = np.zeros(plan.shape, np.float32)
    floor[168:173, 178:183] = 1
    moments = cv2.moments(camera.render_frame(floor, (9, -2), 0.1))
    image = moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]
    assert image == pytest.approx(
        camera.project_points(np.array([[180.0, 170]]), (9, -2), 0.1)[0], abs=0.1
    )


@pytest.mark.parametrize("cells", [1, 12])
def test_site_file_loads_at_cell_count_limits(tmp_path, cells):
    simulate_frames(tmp_path, 1, cells_per_frame=cells, plates=(10, 10), mishaps=1)
    assert len(load_site(tmp_path / "site.toml").views[0].cell_names) == cells


def test_frames_do_not_depend_on_count(tmp_path):
    for count in (1, 2):
        simulate_frames(tmp_path / str(count), count, cells_per_frame=1)
    first, again, second = (
        (tmp_path / name).read_bytes()
        for name in ("1/frames/V001.tiff", "2/frames/V001.tiff", "2/frames/V002.tiff")
    )
    assert first == again != second


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "count"),
        ({"cells_per_frame": 13}, "cells per frame"),
        ({"mishaps": float("nan")}, "mishaps"),
        ({"unphotographed": -1}, "unphotographed"),
        ({"condition": "flood"}, "adjacent_shorts"),
        ({"orientation": "mixed"}, "lying or standing"),
    ],
)
def test_simulate_frames_rejects_invalid_options(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        simulate_frames(tmp_path, **options)


@pytest.mark.parametrize("condition", Condition)
def test_condition_changes_the_round(tmp_path, condition):
    def read_files(name, **options):
        simulate_frames(tmp_path / name, 2, cells_per_frame=1, mishaps=0, **options)
        paths = [tmp_path / name / "site.toml", *sorted((tmp_path / name / "frames").iterdir())]
        return [path.read_bytes() for path in paths]

    assert read_files("abnormal", condition=condition) != read_files("ordinary")
    cells = json.loads((tmp_path / "abnormal/truth.json").read_text())["cells"]
    assert {cell["condition"] for cell in cells} == {condition}
