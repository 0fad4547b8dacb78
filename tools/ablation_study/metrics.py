"""Evaluate one trained variant with each type of per-class NMS."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from detectron2.layers import batched_nms

from ablation_study.adjacency import compute_adjacent_recall
from plate_det2.datasets import AnnotatedDataset
from plate_det2.evaluation.coco_metrics import compute_average_precision
from plate_det2.evaluation.matching import match_detections, select_thresholds
from plate_det2.evaluation.predictions import Prediction, inference_on_dataset
from plate_det2.inference.detector import Detector
from plate_det2.layers import gaussian_nms
from plate_det2.modeling.torch_backend import TorchBackend

Metrics = dict[str, float | None]


def evaluate_variant(model_path: Path, dataset: AnnotatedDataset) -> dict[str, dict[str, Metrics]]:
    """Return the metrics by NMS type and split. A mask model gives mask AP, with its NMS only."""
    detector = Detector.load(model_path)
    assert isinstance(detector.backend, TorchBackend)
    predictor = detector.backend.model.roi_heads.box_predictor
    min_score, iou_threshold = predictor.test_score_thresh, predictor.test_nms_thresh
    if detector.info.has_masks:
        nms_types = ["gaussian" if getattr(predictor, "gaussian_nms", None) else "hard"]
    else:
        # With the model's NMS off, one pass over the images serves both types.
        nms_types = ["hard", "gaussian"]
        predictor.gaussian_nms, predictor.test_nms_thresh = None, 1.0
        predictor.test_topk_per_image = -1
    splits = {
        name: inference_on_dataset(detector, dataset, dataset.splits[name])
        for name in ("val", "test")
    }
    if detector.info.has_masks:
        return {nms_types[0]: _compute_split_metrics(splits, dataset.class_names)}
    return {
        nms_type: _compute_split_metrics(
            {
                name: [
                    _apply_nms(prediction, nms_type, iou_threshold, min_score)
                    for prediction in splits[name]
                ]
                for name in splits
            },
            dataset.class_names,
        )
        for nms_type in nms_types
    }


def _apply_nms(
    prediction: Prediction, nms_type: str, iou_threshold: float, min_score: float
) -> Prediction:
    detections = prediction.detections
    boxes, scores = torch.from_numpy(detections.boxes), torch.from_numpy(detections.scores)
    classes = torch.from_numpy(np.unique(detections.labels, return_inverse=True)[1])
    if nms_type == "gaussian":
        keep, scores = gaussian_nms(boxes, scores, classes, min_score=min_score)
    else:
        keep = batched_nms(boxes, scores, classes, iou_threshold)
        scores = scores[keep]
    return replace(prediction, detections=replace(detections[keep.numpy()], scores=scores.numpy()))


def _compute_split_metrics(
    splits: dict[str, list[Prediction]], class_names: Sequence[str]
) -> dict[str, Metrics]:
    thresholds = select_thresholds(splits["val"])
    metrics = {}
    for split, predictions in splits.items():
        average_precision = compute_average_precision(
            predictions,
            class_names,
            "bbox" if predictions[0].segmentations is None else "segm",
            max_detections=100,
        )
        recall = compute_adjacent_recall(
            [match_detections(prediction, *thresholds) for prediction in predictions]
        )
        metrics[split] = average_precision.model_dump(exclude={"per_class"}) | {"adjacent": recall}
    return metrics
