"""The metrics of the benchmarks, computed in the same way for every model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plate_det2.datasets import AnnotatedDataset
from plate_det2.evaluation.coco_metrics import (
    IouType,
    compute_average_precision,
    run_coco_eval,
    summarize_coco_eval,
)
from plate_det2.evaluation.predictions import Prediction, inference_on_dataset
from plate_det2.inference.protocols import BatchPredictor


def evaluate_split(
    detector: BatchPredictor, dataset: AnnotatedDataset, split: str, with_intervals: bool = True
) -> dict[str, Any]:
    """Return AP, AP50 and AP75, of masks if the dataset has them, and intervals for "test"."""
    predictions = inference_on_dataset(detector, dataset, dataset.splits[split])
    iou_type: IouType = "segm" if dataset.has_masks else "bbox"
    average_precision = compute_average_precision(predictions, dataset.class_names, iou_type)
    metrics = average_precision.model_dump(exclude={"per_class"})
    if with_intervals and split == "test":
        metrics["intervals"] = bootstrap_intervals(predictions, dataset.class_names, iou_type)
    return metrics


def bootstrap_intervals(
    predictions: Sequence[Prediction],
    class_names: Sequence[str],
    iou_type: IouType,
    sample_count: int = 300,
) -> dict[str, list[float]]:
    """Return the 95% confidence intervals of AP and AP50, by resampling the images."""
    coco_eval = run_coco_eval(predictions, class_names, iou_type)
    matches = np.array(coco_eval.evalImgs).reshape(len(class_names), -1)
    image_count, samples = len(predictions), []
    for indices in np.random.default_rng(0).integers(image_count, size=(sample_count, image_count)):
        coco_eval.evalImgs = matches[:, indices].ravel().tolist()
        samples.append(summarize_coco_eval(coco_eval, class_names))
    return {
        name: np.percentile([getattr(sample, name) for sample in samples], (2.5, 97.5)).tolist()
        for name in ("AP", "AP50")
    }
