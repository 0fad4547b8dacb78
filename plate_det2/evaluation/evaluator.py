"""The job of `plate-det2 evaluate`: run a detector on one split of a dataset."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from plate_det2.datasets import AnnotatedDataset, ImageRecord
from plate_det2.datasets.diagnostics import format_list
from plate_det2.errors import InputError
from plate_det2.evaluation.metrics import DetectionMetrics, compute_metrics
from plate_det2.evaluation.predictions import Prediction, inference_on_dataset
from plate_det2.inference.protocols import ObjectDetector
from plate_det2.utils.file_io import find_unused_path
from plate_det2.utils.logger import track_progress


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. The class names of `dataset` have the model's spelling."""

    dataset: AnnotatedDataset
    predictions: list[Prediction]
    metrics: DetectionMetrics


def evaluate(detector: ObjectDetector, dataset: AnnotatedDataset, split: str) -> Evaluation:
    """Run `detector` on `dataset.splits[split]`, and compute its metrics.

    Raises:
        InputError: The dataset has unusable files, no such split, or no class of the model.
    """
    if unusable_files := dataset.diagnostics.unusable_files:
        title = "Files that cannot be used, and would bias the metrics"
        raise InputError(format_list(title, unusable_files))
    if split not in dataset.splits:
        raise InputError(f"The dataset has no {split} split, only {', '.join(dataset.splits)}.")
    info = detector.info
    dataset = _match_class_names(dataset, info.class_names)
    records = track_progress(dataset.splits[split], "Evaluating")
    predictions = inference_on_dataset(detector, dataset, records)
    with_masks = info.has_masks and any(
        annotation.segmentation for record in dataset for annotation in record.annotations
    )
    metrics = compute_metrics(
        predictions, dataset.class_names, info.score_threshold, info.nms_iou_threshold, with_masks
    )
    return Evaluation(dataset, predictions, metrics)


def get_default_report_path(model: str, split: str) -> Path:
    """Return an unused path in a local model's directory, or else in the working directory."""
    directory = Path(model) if Path(model).is_dir() else Path(model).parent
    directory = directory if Path(model).exists() and os.access(directory, os.W_OK) else Path()
    return find_unused_path(directory / f"evaluation-{split}.html")


def _match_class_names(dataset: AnnotatedDataset, model_names: list[str]) -> AnnotatedDataset:
    """Rename the classes that differ from one of `model_names` only in letter case."""
    spellings = {name.casefold(): name for name in model_names}
    new_names = {name: spellings.get(name.casefold(), name) for name in dataset.class_names}
    if not set(new_names.values()) & set(model_names):
        raise InputError(
            f"The model has the classes {', '.join(model_names)}, "
            f"but the labels have {', '.join(new_names)}."
        )

    def rename_classes(record: ImageRecord) -> ImageRecord:
        annotations = [
            replace(annotation, label=new_names[annotation.label])
            for annotation in record.annotations
        ]
        return replace(record, annotations=annotations)

    splits = {name: list(map(rename_classes, records)) for name, records in dataset.splits.items()}
    return replace(dataset, class_names=list(new_names.values()), splits=splits)
