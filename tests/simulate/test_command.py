import json
import sys

import pytest

from plate_det2.cli.app import main
from plate_det2.datasets import load_dataset


@pytest.fixture
def run_simulate(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["plate-det2", "simulate", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code

    return run


def test_simulate_command_passes_cell_options(run_simulate, tmp_path):
    options = ["--count", 3, "--plates", 20, 20, "--orientation", "standing", "--no-anodes"]
    assert run_simulate("cells", tmp_path, *options) == 0
    (image,) = load_dataset(tmp_path).splits["test"]
    assert (image.width, image.extra["plates"], image.extra["anodes"]) == (155, 20, False)


def test_simulate_command_passes_frame_options(run_simulate, tmp_path):
    assert (
        run_simulate("frames", tmp_path, "--count", 2, "--cells-per-frame", 2, "--mishaps", 0) == 0
    )
    cells = json.loads((tmp_path / "truth.json").read_text())["cells"]
    assert [cell["mishap"] for cell in cells] == [None] * 4


def test_simulate_command_rejects_option_of_other_subject(run_simulate, tmp_path, capsys):
    assert run_simulate("substation", tmp_path, "--crowded") == 2
    assert "--crowded does not apply to simulate substation" in capsys.readouterr().err
