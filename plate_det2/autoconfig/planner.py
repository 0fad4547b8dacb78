"""The config that `plate-det2 train` derives from a dataset and a compute budget."""

import os
from typing import Any

import numpy as np
import torch

from plate_det2.autoconfig.compute_budget import ITERATIONS_PER_UNIT
from plate_det2.autoconfig.input_plan import group_shapes_by_class, plan_input
from plate_det2.autoconfig.presets import DEFAULT_PRESET_NAME, PRESETS, Preset
from plate_det2.autoconfig.soup_cost import get_max_member_count, get_soup_cost
from plate_det2.checkpoint.resolve import STARTER
from plate_det2.config import ConfigAdapter, load_config
from plate_det2.config.adapter import InputPlan
from plate_det2.datasets import AnnotatedDataset

# A larger standard deviation of log(size) within a class means that the camera distance varies.
MAX_FIXED_CAMERA_LOG_SIZE_STD = 0.5
# A class whose mean |log(height / width)| is below this has no dominant orientation.
MAX_ISOTROPIC_LOG_ASPECT = 0.2
# Above this many iterations per annotation, BASE_LR is scaled down to limit overfitting.
MAX_ITERATIONS_PER_ANNOTATION_AT_BASE_LR = 7.5
# Above this many, the budget is divided among model soup members (SOLVER.ROUNDS).
MAX_ITERATIONS_PER_ANNOTATION_PER_MEMBER = 12
MAX_SOUP_MEMBER_COUNT = 8
# The cost of a ResNet-34 iteration relative to a ResNet-18 one.
RESNET34_COST = 1.7
# On a GPU, the loader gets the spare cores, up to this many workers for each process.
MAX_WORKER_COUNT = 12


def build_auto_config(
    dataset: AnnotatedDataset,
    compute_budget: float,
    preset: Preset = PRESETS[DEFAULT_PRESET_NAME],
    depth: int = 18,
) -> ConfigAdapter:
    """Fit a preset's config to the training split.

    Args:
        dataset: Its train split decides the sizes and the augmentation.
        compute_budget: In the units of `estimate_compute_budget`.
        preset: The model family.
        depth: The ResNet depth, 18 or 34. The `starter` weights fit only 18.
    """
    adapter = load_config(preset.get_config_path(dataset.has_masks))
    adapter.cap_warmup()
    cores_per_gpu = (os.cpu_count() or 1) // max(torch.cuda.device_count(), 1)
    adapter.set_options(num_workers=min(max(cores_per_gpu - 1, 1), MAX_WORKER_COUNT))
    if not preset.scales_with_budget:
        adapter.apply_input_plan(plan_input(dataset, compute_budget, preset))
        return adapter

    compute_budget /= RESNET34_COST if depth == 34 else 1
    images = dataset.splits["train"]
    annotation_count = sum(
        not annotation.is_crowd for image in images for annotation in image.annotations
    )
    member_count = _choose_soup_member_count(compute_budget, annotation_count)
    member_budget = compute_budget / get_soup_cost(member_count)
    plan = plan_input(dataset, member_budget, preset)
    # Above one unit, the budget buys larger batches and not more iterations.
    iteration_count = ITERATIONS_PER_UNIT * min(member_budget, 1)
    lr_scale = MAX_ITERATIONS_PER_ANNOTATION_AT_BASE_LR * annotation_count / iteration_count

    adapter.apply_input_plan(plan)
    adapter.set_options(weights=STARTER if depth == 18 else f"resnet{depth}", rounds=member_count)
    adapter.set_values(
        {
            "MODEL.RESNETS.DEPTH": depth,
            "SOLVER.BASE_LR": adapter.config.SOLVER.BASE_LR * float(np.clip(lr_scale, 0.1, 1)),
            **_plan_jitter(group_shapes_by_class(images, plan.resize_spec), plan),
        }
    )
    return adapter


def _choose_soup_member_count(compute_budget: float, annotation_count: int) -> int:
    if compute_budget <= 1:
        return 1
    member_iterations = MAX_ITERATIONS_PER_ANNOTATION_PER_MEMBER * annotation_count
    cost = compute_budget * ITERATIONS_PER_UNIT / member_iterations
    return min(get_max_member_count(cost), MAX_SOUP_MEMBER_COUNT)


def _plan_jitter(shapes_by_class: list[np.ndarray], plan: InputPlan) -> dict[str, Any]:
    """Return stronger augmentation for a moving camera. With a fixed one, it lowers AP."""
    log_shapes = [np.log(shapes) for shapes in shapes_by_class]
    log_size_std = np.median([shapes.mean(axis=1).std() for shapes in log_shapes])
    if log_size_std < MAX_FIXED_CAMERA_LOG_SIZE_STD:
        return {}
    log_aspects = [abs(np.diff(shapes).mean()) for shapes in log_shapes]
    is_isotropic = bool(max(log_aspects) < MAX_ISOTROPIC_LOG_ASPECT)
    return {
        "INPUT.JITTER.ZOOM": 1.8,
        "INPUT.JITTER.ASPECT": 1.4,
        "INPUT.JITTER.TURN": is_isotropic and all(plan.flips),
    }
