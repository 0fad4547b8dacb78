import json
from datetime import UTC, datetime, timedelta

import cv2
import numpy as np
import pytest

from plate_det2.images import read_image
from tests.helpers.flir_files import write_dji_rjpeg, write_seq

CAPTURE_TIMES = [datetime(2024, 5, 6, tzinfo=UTC) + timedelta(minutes=index) for index in range(2)]
SITE_TOML = """
frame_size = [400, 140]
manifest = "manifest.csv"

[[layouts]]
views = ["A"]

[[layouts.cells]]
name = "A-1"
plates = 30
inlet = "left"
corners = [[20, 20], [380, 20], [380, 120], [20, 120]]
"""


def make_frame(seed):
    celsius = np.random.default_rng(seed).normal(25, 0.1, (140, 400))
    celsius[20:120, 20:380] += 15
    celsius[25:115, 50:350] += np.tile([0, 0, 0, 3, 3, 3, 3, 0, 0, 0], 30)
    return celsius


@pytest.fixture
def input_directory(tmp_path):
    (directory := tmp_path / "input").mkdir()
    write_seq(directory / "round.seq", [make_frame(0), make_frame(1)], CAPTURE_TIMES)
    (tmp_path / "site.toml").write_text(SITE_TOML)
    (tmp_path / "manifest.csv").write_text("image,view\nround.seq,A\n")
    return directory


@pytest.fixture
def run_command(run_cli, input_directory, tmp_path):
    def run(command, *options):
        model = [] if command == "cut" else ["rules"]
        site = [] if command == "predict" else ["--site", tmp_path / "site.toml"]
        output = ["--output", tmp_path / "output"]
        return run_cli(command, *model, input_directory, *site, *output, *options)

    return run


@pytest.mark.parametrize("command", ["predict", "inspect", "cut"])
def test_command_names_unknown_file_and_exits_with_3(run_command, input_directory, command):
    (input_directory / "notes.md").write_text("Round 3")
    (input_directory / "IR0001.IS2").write_bytes(b"\1\2\3\4")
    status, stdout, stderr = run_command(command)
    assert status == 3
    assert "IR0001.IS2" in stdout + stderr and "notes.md" in stderr


def test_predict_writes_preview_per_seq_frame(run_command, tmp_path):
    assert run_command("predict")[0] == 0
    actual = sorted(path.name for path in tmp_path.glob("output/*.jpg"))
    assert actual == ["round_000001.jpg", "round_000002.jpg"]


def test_cut_writes_crop_with_time_per_seq_frame(run_command, tmp_path):
    assert run_command("cut")[0] == 0
    crops = [read_image(path) for path in sorted(tmp_path.glob("output/images/*"))]
    assert [crop.captured_at for crop in crops] == CAPTURE_TIMES
    assert np.median(crops[0].celsius) == pytest.approx(40, abs=0.5)


def test_inspect_reports_latest_seq_frame(run_command, tmp_path):
    assert run_command("inspect")[0] == 0
    (cell,) = json.loads((tmp_path / "output/cells.json").read_text())
    assert datetime.fromisoformat(cell["captured_at"]) == CAPTURE_TIMES[-1]


def test_predict_summary_names_undecoded_format(run_cli, tmp_path):
    pixels = cv2.normalize(make_frame(0), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    path = write_dji_rjpeg(tmp_path / "drone.jpg", pixels)
    status, stdout, _ = run_cli(
        "predict", "simulated-cells.onnx", path, "--output", tmp_path / "out"
    )
    assert status == 0 and "DJI R-JPEG files used as 8-bit images" in stdout


@pytest.mark.parametrize("subject", ["equipment", "crop", "frame"])
def test_inspect_rejects_undecoded_format_with_export_advice(run_cli, input_directory, subject):
    path = write_dji_rjpeg(input_directory / "drone.jpg", make_frame(0).astype(np.uint8))
    directory = input_directory.parent
    (directory / "manifest.csv").write_text("image,view\ndrone.jpg,A\n")
    arguments = {
        "equipment": ["simulated-substation.onnx"],
        "crop": ["rules", "--plates", 30, "--inlet", "left"],
        "frame": ["rules", "--site", directory / "site.toml"],
    }[subject]
    status, _, stderr = run_cli("inspect", *arguments, path, "--output", directory / "output")
    assert status != 0 and "DJI R-JPEG" in stderr and "DJI Thermal SDK" in stderr
