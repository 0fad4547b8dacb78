"""The project as users install it, outside the checkout."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from plate_det2.simulate import simulate_frames

ROOT = Path(__file__).parents[1]


class Environment:
    def __init__(self, directory, *requirement, python=sys.executable, options=()):
        self.directory = directory
        subprocess.run([python, "-m", "venv", "--without-pip", *options, directory], check=True)
        pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python", "install"]
        subprocess.run([*pip, "--quiet", "--no-compile", *requirement], check=True)

    def run(self, program, *arguments, status=0):
        command = [self.directory / "bin" / program, *map(str, arguments)]
        result = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    options = ["--target", "wheel", "--directory", directory]
    command = [sys.executable, "-m", "hatchling", "build", *options]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def runtime_environment(wheel, tmp_path_factory):
    """A plant PC: the newest Python and libraries, without torch or a compiler."""
    python = shutil.which(f"python{(ROOT / '.python-version').read_text().strip()}")
    directory = tmp_path_factory.mktemp("bare")
    wheels_only = ("--only-binary=:all:", "--no-binary=flyr")  # flyr is pure Python, with no wheel
    return Environment(
        directory, *wheels_only, f"{wheel}[runtime]", python=python or sys.executable
    )


@pytest.fixture(scope="module")
def training_environment(wheel, tmp_path_factory):
    directory = tmp_path_factory.mktemp("full")
    requirement = ("--no-deps", "--ignore-installed", wheel)
    return Environment(directory, *requirement, options=["--system-site-packages"])


def test_installed_wheel_trains_and_runs_export_without_torch(
    training_environment, runtime_environment, cell_dataset_directory
):
    script = "from plate_det2.model_zoo import CONFIGS; print(CONFIGS)"
    assert training_environment.run("python", "-c", script).stdout.startswith(
        str(training_environment.directory)
    )
    training_environment.run(
        "plate-det2", "train", cell_dataset_directory, "--config", "fast", "--iterations", 200
    )
    training_environment.run(
        "plate-det2", "export", "output", "--output", runtime_environment.directory / "fast.onnx"
    )

    runtime_environment.run("plate-det2", "import", cell_dataset_directory, "data")
    runtime_environment.run("plate-det2", "check", "data")
    metrics = json.loads(
        runtime_environment.run("plate-det2", "evaluate", "fast.onnx", "data", "--json").stdout
    )
    assert metrics["AP50"] > 30
    runtime_environment.run(
        "plate-det2", "predict", "fast.onnx", "data/test", "--output", "predictions"
    )
    assert json.loads((runtime_environment.directory / "predictions/predictions.json").read_bytes())


def test_zoo_model_inspects_frames_without_torch(runtime_environment):
    assert (
        "No module named 'torch'"
        in runtime_environment.run("python", "-c", "import torch", status=1).stderr
    )
    simulate_frames(runtime_environment.directory / "plant", count=2, seed=3, mishaps=0)
    frames = ("plant/frames", "--site", "plant/site.toml")
    runtime_environment.run("plate-det2", "cut", *frames, "--output", "crops")
    runtime_environment.run(
        "plate-det2", "inspect", "simulated-cells", *frames, "--output", "report"
    )
    with (runtime_environment.directory / "report/findings.csv").open(
        encoding="utf-8-sig"
    ) as table:
        assert any(row["plate"] for row in csv.DictReader(table))
    assert (runtime_environment.directory / "report/report.html").is_file()


@pytest.mark.parametrize("command", ["train data", "export simulated-cells --output new.onnx"])
def test_commands_explain_missing_detectron2(runtime_environment, command):
    stderr = runtime_environment.run("plate-det2", *command.split(), status=2).stderr
    assert "conda install" in stderr and "WSL2" in stderr
    assert "Traceback" not in stderr
