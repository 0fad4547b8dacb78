#!/usr/bin/env python
"""Measure images per second, data loading included, beside stock Detectron2 on the same model.

Stock is DefaultTrainer and DefaultPredictor with the stock RPN, RoI heads, loss and NMS, with and
without AMP. Weights are random and images simulated, so nothing is downloaded.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import torch
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.utils.events import EventStorage
from tabulate import tabulate

from plate_det2 import Detector
from plate_det2.autoconfig.compute_budget import estimate_compute_budget
from plate_det2.autoconfig.planner import build_auto_config
from plate_det2.config import load_config
from plate_det2.data import register_dataset
from plate_det2.datasets import load_dataset
from plate_det2.engine.build import TrainingJob, build_training_job
from plate_det2.engine.build_trainer import build_trainer
from plate_det2.model_zoo import CONFIGS
from plate_det2.modeling.torch_backend import save_model
from plate_det2.simulate import simulate_cells, simulate_substation

PAPER_MODELS = {
    "electrolyzer/improved_R_50_FPN": "cells",
    "power_equipment/mask_rcnn_SE_R_50_FPN": "substation",
}
STOCK_PARTS = {
    "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": "smooth_l1",
}
HAS_GPU = torch.cuda.is_available()
IMAGES_PER_CALL = 32 if HAS_GPU else 2
TRAINING_STEPS_PER_CALL = 25
DEFAULT_MODEL_MINUTES = 5


class Throughput(NamedTuple):
    """Images per second."""

    training: float
    inference: float


def measure_rate(function: Callable[[], object], image_count: int, call_count: int) -> float:
    """Return the images per second of `function`, after a quarter as many warm-up calls."""

    def read_clock_after(count: int) -> float:
        for _ in range(count):
            function()
        if HAS_GPU:
            torch.cuda.synchronize()
        return time.perf_counter()

    with EventStorage():
        start = read_clock_after(max(1, call_count // 4))
        return image_count * call_count / (read_clock_after(call_count) - start)


def measure_training(job: TrainingJob, step_count: int) -> float:
    """Return the training images per second of our trainer."""
    trainer = build_trainer(job, time.monotonic())
    with EventStorage() as trainer.storage:
        return measure_rate(trainer.run_step, job.adapter.config.SOLVER.IMS_PER_BATCH, step_count)


def measure_stock(job: TrainingJob, images: list, step_count: int, uses_amp: bool) -> Throughput:
    """Measure DefaultTrainer and DefaultPredictor with the weights of `job`."""
    cfg = job.adapter.config.clone()
    cfg.defrost()
    cfg.merge_from_list([part for pair in STOCK_PARTS.items() for part in pair])
    cfg.SOLVER.AMP.ENABLED = uses_amp
    trainer, predictor = DefaultTrainer(cfg), DefaultPredictor(cfg)
    for model in (trainer.model, predictor.model):
        model.load_state_dict(job.model.state_dict())
    training = measure_rate(trainer.run_step, cfg.SOLVER.IMS_PER_BATCH, step_count)
    with torch.autocast("cuda", enabled=uses_amp):
        inference = measure_rate(
            lambda: [predictor(image)["instances"].to("cpu") for image in images],
            len(images),
            max(1, step_count // TRAINING_STEPS_PER_CALL),
        )
    return Throughput(training, inference)


def compare_with_stock(name: str, directory: Path, step_count: int, overrides: list[str]) -> None:
    """Print the table of one paper model, on the dataset in `directory`."""
    # A learning rate of zero keeps the random weights, and so the work, the same for all.
    output = directory.with_name(f"{directory.name}-run")
    settings = ["MODEL.WEIGHTS", "", "SOLVER.BASE_LR", "0.0", "OUTPUT_DIR", str(output)]
    settings += ["DATASETS.TRAIN", f"['{directory.name}_train']", "DATASETS.TEST", "[]", *overrides]
    job = build_training_job(
        load_config(CONFIGS / f"{name}.yaml", settings), load_dataset(directory)
    )
    for key, weights in job.model.state_dict().items():
        if key.endswith("conv3.norm.weight"):
            weights *= 0.1  # or random features overflow float16
    save_model(output / "model.safetensors", job.model.state_dict(), job.metadata)
    images = [
        cv2.imread(str(image.path)) for image in job.dataset.splits["train"][:IMAGES_PER_CALL]
    ]

    rows = {"stock": measure_stock(job, images, step_count, uses_amp=False)}
    if HAS_GPU:
        rows["stock, AMP"] = measure_stock(job, images, step_count, uses_amp=True)
    best_rates = [max(column) for column in zip(*rows.values(), strict=True)]
    detector = Detector.load(output)
    rows["plate_det2"] = Throughput(
        measure_training(job, 2 * step_count),
        measure_rate(
            lambda: detector.batch(images, all_candidates=True),
            len(images),
            max(1, 2 * step_count // TRAINING_STEPS_PER_CALL),
        ),
    )
    cells = [
        [
            label,
            *(
                f"{rate:.1f} ({rate / best:.2f}x)"
                for rate, best in zip(rates, best_rates, strict=True)
            ),
        ]
        for label, rates in rows.items()
    ]
    print(
        "\n" + tabulate(cells, [name, "Training images/s", "Inference images/s"], "github"),
        flush=True,
    )


def measure_default_model(directory: Path, step_count: int) -> None:
    """Print the training rate of the model that `plate-det2 train` plans for `directory`."""
    dataset = load_dataset(directory)
    adapter = build_auto_config(dataset, estimate_compute_budget(DEFAULT_MODEL_MINUTES))
    adapter.set_class_count(len(dataset.class_names))
    rate = measure_training(build_training_job(adapter, dataset), 4 * step_count)
    batch_size, crop_size = adapter.config.SOLVER.IMS_PER_BATCH, adapter.config.INPUT.JITTER.WINDOW
    print(f"\nauto, {directory.name}: {rate:.0f} images/s in batches of {batch_size} x {crop_size}")


def main() -> None:
    """Simulate both datasets, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=75 if HAS_GPU else 2)
    parser.add_argument("overrides", nargs="*", help="KEY VALUE pairs, for the paper models")
    args = parser.parse_args()
    # DefaultTrainer prints the whole model unless its logger is already set up.
    logging.getLogger("detectron2").addHandler(logging.NullHandler())
    logging.getLogger("detectron2").setLevel(logging.INFO)
    device = torch.cuda.get_device_name() if HAS_GPU else f"CPU, {torch.get_num_threads()} threads"
    print(f"{device}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        simulate_cells(Path(directory, "cells"), count=120)
        simulate_substation(Path(directory, "substation"), count=120)
        for name, subject in PAPER_MODELS.items():
            register_dataset(subject, Path(directory, subject))
            compare_with_stock(name, Path(directory, subject), args.steps, args.overrides)
        for subject in PAPER_MODELS.values():
            measure_default_model(Path(directory, subject), args.steps)


if __name__ == "__main__":
    main()
