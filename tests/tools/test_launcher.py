"""tools/run, with stubs for the conda client and nvidia-smi."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CLIENT = """#!/bin/sh
build=cpu
grep -q '^ *- .*build=cuda' "$7" && build=cuda
[ "$build" = cuda ] && [ -n "$NO_CUDA_BUILDS" ] && exit 1
[ "$8" = --dry-run ] && exit 0
echo building | tee -a "$LOG"
mkdir -p "$5/bin" "$5/conda-meta"
cp "$7" "$5/environment.yml"
touch "$5/conda-meta/pytorch-2.10.0-${build}_mkl.json"
printf '#!/bin/sh\\necho "in the environment: $*"\\n' > "$5/bin/python"
chmod +x "$5/bin/python"
exit "${STATUS:-0}"
"""
NVIDIA_SMI = """#!/bin/sh
[ -n "$DRIVER_VERSION" ] && echo "$DRIVER_VERSION"
"""


@pytest.fixture
def run_launcher(tmp_path):
    for name in ("tools/run", "environment.yml", "pyproject.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    for name, script in (("micromamba", CLIENT), ("nvidia-smi", NVIDIA_SMI)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    log = tmp_path / "log"

    def run(**variables):
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        result = subprocess.run(
            [sys.executable, tmp_path / "tools/run", "python", "a b"],
            env={"PATH": path, "LOG": str(log), **variables},
            capture_output=True,
            text=True,
        )
        sys.stderr.write(result.stderr)
        return result.stdout, log.read_text().count("building")

    return run


def test_environment_is_rebuilt_only_when_its_file_changes(run_launcher, tmp_path):
    assert run_launcher() == run_launcher() == ("in the environment: a b\n", 1)
    with (tmp_path / "environment.yml").open("a") as file:
        file.write("  - tqdm\n")
    assert run_launcher()[1] == 2


def test_interrupted_setup_is_retried(run_launcher):
    assert run_launcher(STATUS="130") == ("", 1)
    assert run_launcher() == ("in the environment: a b\n", 2)


def get_cuda_specs(root):
    specs = yaml.safe_load((root / ".conda/env/environment.yml").read_text())["dependencies"]
    return [spec for spec in specs if spec.endswith("[build=cuda*]")]


def test_driver_selects_cuda_builds(run_launcher, tmp_path, capsys):
    for _ in range(2):
        assert run_launcher(DRIVER_VERSION="580") == ("in the environment: a b\n", 1)
    detectron2_spec, pytorch_spec, torchvision_spec = get_cuda_specs(tmp_path)
    assert detectron2_spec.startswith("detectron2=")
    assert pytorch_spec.startswith("pytorch>=")
    assert torchvision_spec.startswith("torchvision")
    assert "Warning" not in capsys.readouterr().err


def test_cpu_fallback_warns_on_every_run_until_retry_succeeds(run_launcher, tmp_path, capsys):
    for _ in range(2):
        assert run_launcher(DRIVER_VERSION="580", NO_CUDA_BUILDS="1") == (
            "in the environment: a b\n",
            1,
        )
        warning = capsys.readouterr().err.splitlines()[-1]
        assert "To retry now, delete " in warning
    assert not get_cuda_specs(tmp_path)
    Path(warning.partition("delete ")[2]).unlink()
    assert run_launcher(DRIVER_VERSION="580")[1] == 2
    assert get_cuda_specs(tmp_path)
    assert "Warning" not in capsys.readouterr().err


def test_new_driver_rebuilds_cpu_environment_only_if_cuda_builds_resolve(
    run_launcher, tmp_path, capsys
):
    assert run_launcher()[1] == 1
    assert "CUDA" not in capsys.readouterr().err
    assert run_launcher(DRIVER_VERSION="470", NO_CUDA_BUILDS="1") == (
        "in the environment: a b\n",
        1,
    )
    assert "uses the CPU builds" in capsys.readouterr().err
    assert run_launcher(DRIVER_VERSION="580")[1] == 2
    assert get_cuda_specs(tmp_path)
