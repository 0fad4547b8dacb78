"""Warn if the machine has an NVIDIA GPU that torch cannot use."""

import logging
import os
import subprocess

import torch

logger = logging.getLogger(__name__)


NVIDIA_SMI_TIMEOUT_SECONDS = 30


def has_nvidia_driver() -> bool:
    """Return whether `nvidia-smi` lists a GPU."""
    try:
        output = subprocess.check_output(
            ["nvidia-smi", "--list-gpus"],
            stderr=subprocess.DEVNULL,
            timeout=NVIDIA_SMI_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return False
    return bool(output.strip())


def warn_if_cuda_unavailable() -> None:
    """Print the cause and the fix, unless CUDA_VISIBLE_DEVICES deliberately hides every GPU."""
    are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or are_gpus_hidden or not has_nvidia_driver():
        return
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA"
        fix = (
            "With tools/run, delete .conda/env and run it again. Otherwise, install the CUDA "
            'builds: conda install -c conda-forge "pytorch=*=cuda*" "detectron2=*=cuda*"'
        )
    else:
        cause = f"torch cannot initialize CUDA {torch.version.cuda}"
        fix = "Update the driver to support that CUDA version, and check CUDA_VISIBLE_DEVICES."
    logger.warning(
        f"Warning: an NVIDIA driver is installed, but {cause}, so training cannot use the GPU. "
        f"{fix}"
    )
