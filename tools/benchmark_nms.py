#!/usr/bin/env python
"""Measure the Gaussian NMS's fraction of a training step, for the lean and the paper's model."""

import argparse
import time
from pathlib import Path
from typing import Any

from detectron2.utils.events import EventStorage

from plate_det2.autoconfig.input_plan import plan_input
from plate_det2.config import ConfigAdapter, load_config
from plate_det2.datasets import AnnotatedDataset, load_dataset
from plate_det2.engine.build import build_training_job
from plate_det2.engine.build_trainer import build_trainer
from plate_det2.layers.padded_nms import padded_nms
from plate_det2.model_zoo import CONFIGS
from plate_det2.modeling.static import proposals


def measure_nms(
    title: str, adapter: ConfigAdapter, dataset: AnnotatedDataset, step_count: int
) -> None:
    """Print the mean times. The first half of the steps is warm-up, in which proposals cluster."""
    adapter.set_class_count(len(dataset.class_names))
    trainer = build_trainer(build_training_job(adapter, dataset), time.monotonic())
    nms_seconds, step_seconds = [], []

    def run_timed_nms(*arguments: Any, **options: Any) -> Any:
        start_time = time.perf_counter()
        result = padded_nms(*arguments, **options)
        nms_seconds.append(time.perf_counter() - start_time)
        return result

    proposals.padded_nms = run_timed_nms
    with EventStorage() as trainer.storage:
        for trainer.iter in range(step_count):
            start_time = time.perf_counter()
            trainer.run_step()
            step_seconds.append(time.perf_counter() - start_time)
    nms_mean, step_mean = (
        sum(durations[step_count // 2 :]) / (step_count // 2)
        for durations in (nms_seconds, step_seconds)
    )
    print(f"{title}: {1000 * nms_mean:.1f} ms of a {1000 * step_mean:.0f} ms step", end=", ")
    print(f"{nms_mean / step_mean:.1%}")


def main() -> None:
    """Measure both models on the dataset."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    dataset = load_dataset(parser.parse_args().data)
    lean = load_config(CONFIGS / "lean/faster_rcnn_R_18.yaml")
    lean.apply_input_plan(plan_input(dataset))
    measure_nms("Lean model", lean, dataset, step_count=300)
    paper = load_config(CONFIGS / "electrolyzer/improved_R_50_FPN.yaml")
    measure_nms("improved_R_50_FPN", paper, dataset, step_count=4)


if __name__ == "__main__":
    main()
