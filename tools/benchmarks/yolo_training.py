"""Train a YOLO baseline within a time budget, with options that suit short runs."""

import os
import time
from pathlib import Path
from typing import Any

import torch
from ultralytics import YOLO

from benchmarks.scoring import evaluate_split
from benchmarks.yolo_data import fit_normalizer, write_dataset
from benchmarks.yolo_models import YoloDetector, build_yolo
from plate_det2.autoconfig.compute_budget import estimate_compute_budget
from plate_det2.autoconfig.input_plan import plan_input
from plate_det2.datasets import AnnotatedDataset, load_dataset

BATCH_SIZE = 8
WARMUP_ITERATIONS = 100
VALIDATION_COUNT = 10


def run_benchmark(
    name: str, data: str, minutes: float, output: str, is_trial: bool
) -> dict[str, Any]:
    """Train YOLO `name` on `data`, and return its metrics. A trial skips the test split."""
    dataset, directory = load_dataset(data), Path(output).resolve()
    normalizer = fit_normalizer(dataset)
    data_config_path = write_dataset(dataset, normalizer, directory / "data")
    model = build_yolo(name, dataset.has_masks, directory)
    options = _get_train_options(dataset, preserve_intensity=normalizer.gain is not None)
    validation_count = 1 if is_trial else VALIDATION_COUNT
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(os.cpu_count() or 1))
    model.add_callback(
        "on_train_epoch_end", _make_validation_callback(60 * minutes / validation_count)
    )
    start_time = time.monotonic()
    model.train(data=data_config_path, time=minutes / 60, project=directory, name="run", **options)
    seconds = time.monotonic() - start_time

    # YOLO26 has one head with NMS and one without. Validation AP selects between them.
    candidates = []
    for nms in (None, False) if "26" in name else (None,):
        predict_options = {"imgsz": options["imgsz"], "nms": nms}
        detector = YoloDetector(YOLO(model.trainer.best), normalizer, **predict_options)
        candidates.append((evaluate_split(detector, dataset, "val"), detector, predict_options))
    val, detector, predict_options = max(candidates, key=lambda candidate: candidate[0]["AP"])
    return {
        "seconds_taken": seconds,
        "epochs": model.trainer.epoch + 1,
        "options": predict_options,
        "val": val,
        "test": None if is_trial else evaluate_split(detector, dataset, "test"),
    }


def _get_train_options(dataset: AnnotatedDataset, preserve_intensity: bool) -> dict[str, Any]:
    images = dataset.splits["train"]
    input_plan = plan_input(dataset, estimate_compute_budget(minutes=5))
    resize_spec, (flip_x, flip_y) = input_plan.resize_spec, input_plan.flips
    return {
        "imgsz": 32 * round(resize_spec.long_side / 32),
        # Rectangular batches switch mosaics off, and save nothing on square images.
        "rect": resize_spec.short_side < 0.9 * resize_spec.long_side,
        "batch": BATCH_SIZE,
        "nbs": BATCH_SIZE,  # the default of 64 would give a short run few optimizer steps
        "warmup_epochs": WARMUP_ITERATIONS * BATCH_SIZE / len(images),
        "optimizer": "AdamW",
        "lr0": 0.002,
        "momentum": 0.9,
        "warmup_bias_lr": 0.0,
        "fliplr": 0.5 * flip_x,
        "flipud": 0.5 * flip_y,
        **({"hsv_h": 0.0, "hsv_s": 0.0, "hsv_v": 0.0} if preserve_intensity else {}),
        "cache": "ram",
        "deterministic": False,
        "patience": 0,
        "plots": False,
        "exist_ok": True,
    }


def _make_validation_callback(seconds: float) -> Any:
    """Validate and save every `seconds`. Doing so every epoch would dominate a small dataset."""
    completed_periods = 0

    def schedule_validation(trainer: Any) -> None:
        nonlocal completed_periods
        elapsed_periods = int((time.time() - trainer.train_time_start) / seconds)
        trainer.args.val = trainer.args.save = elapsed_periods > completed_periods or trainer.stop
        completed_periods = elapsed_periods

    return schedule_validation
