"""The warning about an unusable GPU, with a stub for nvidia-smi."""

import pytest
import torch

from plate_det2.engine.build import build_training_job
from plate_det2.engine.cuda_check import warn_if_cuda_unavailable
from plate_det2.engine.launch import LaunchOptions, train
from plate_det2.errors import InputError
from tests.helpers.configs import LEAN, load_small_config, load_small_dataset


@pytest.fixture(autouse=True)
def nvidia_smi_path(tmp_path, monkeypatch):
    """Simulate a working driver and a CPU build of torch."""
    path = tmp_path / "nvidia-smi"
    path.write_text("#!/bin/sh\necho 'GPU 0: stub'\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    return path


def test_train_warns_about_cpu_build_before_device_check(cell_dataset_directory, tmp_path, caplog):
    job = build_training_job(
        load_small_config(LEAN, tmp_path / "run"), load_small_dataset(cell_dataset_directory)
    )
    with pytest.raises(InputError, match="GPUs"):
        train(job, launch_options=LaunchOptions(num_gpus=64))
    warning = caplog.text
    assert "built without CUDA" in warning
    assert "delete .conda/env" in warning


def test_cuda_build_warning_names_driver(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", "12.9")
    warn_if_cuda_unavailable()
    assert "Update the driver" in caplog.text


@pytest.mark.parametrize("case", ["no driver", "driver error", "hidden GPUs", "CUDA available"])
def test_no_warning_without_unusable_gpu(case, nvidia_smi_path, monkeypatch, caplog):
    match case:
        case "no driver":
            nvidia_smi_path.unlink()
        case "driver error":
            nvidia_smi_path.write_text("#!/bin/sh\necho 'No devices found.'\nexit 6\n")
        case "hidden GPUs":
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        case "CUDA available":
            monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    warn_if_cuda_unavailable()
    assert not caplog.text
