"""The work that a time budget buys. One unit is five minutes on two cores with bfloat16."""

import math

import torch

from plate_det2.modeling.amp import get_autocast_dtype

MINUTES_PER_UNIT = 5
ITERATIONS_PER_UNIT = 3500
# Relative to that CPU. FLOAT32_SPEED is measured on AVX2 cores; GPU_SPEED is an estimate.
FLOAT32_SPEED, GPU_SPEED = 0.36, 30


def estimate_compute_budget(minutes: float) -> float:
    """Convert `minutes` on this machine to units. A timed trial would vary between runs."""
    if torch.cuda.is_available():
        return minutes / MINUTES_PER_UNIT * GPU_SPEED
    speed = FLOAT32_SPEED if get_autocast_dtype(torch.device("cpu")) == torch.float32 else 1
    # Batches this small use additional cores only partly.
    return minutes / MINUTES_PER_UNIT * speed * math.sqrt(torch.get_num_threads() / 2)
