"""The HTML report of `evaluate`: precision-recall curves, the confusion matrix and examples."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from plate_det2.datasets import AnnotatedDataset, Annotation
from plate_det2.evaluation.coco_metrics import PerClassAP
from plate_det2.evaluation.confusion_matrix import compute_confusion_matrix
from plate_det2.evaluation.matching import MatchResult, match_detections
from plate_det2.evaluation.metrics import DetectionMetrics
from plate_det2.evaluation.predictions import Prediction
from plate_det2.images import draw_detections, render_preview
from plate_det2.inference.protocols import ObjectDetector
from plate_det2.report.html import write_page
from plate_det2.structures.boxes import box_iou

MAX_EXAMPLE_COUNT = 12
EXAMPLE_LONG_SIDE = 640
EXAMPLE_COLORS = {"error": (80, 70, 255), "annotation": (255, 200, 60)}  # Red and blue.


class ErrorExample(NamedTuple):
    """A BGR image of one false positive or false negative, with its caption."""

    image: np.ndarray
    caption: str


def write_evaluation_page(
    path: Path,
    detector: ObjectDetector,
    dataset: AnnotatedDataset,
    predictions: Sequence[Prediction],
    metrics: DetectionMetrics,
    **context: object,
) -> None:
    """Write the report to `path`. `context` has the template's `source` and `plate_summary`."""
    info = detector.info
    matches = [
        match_detections(prediction, info.score_threshold, info.nms_iou_threshold)
        for prediction in predictions
    ]
    class_names = list(dict.fromkeys([*dataset.class_names, *info.class_names]))
    colormap = colormaps["tab10" if len(class_names) <= 10 else "tab20"]
    colors = {name: to_hex(colormap(index % 20)) for index, name in enumerate(class_names)}
    tasks = {"Boxes": metrics} | ({"Masks": metrics.masks} if metrics.masks else {})
    write_page(
        path,
        "evaluation.html",
        detector=detector,
        metrics=metrics,
        simulated=dataset.simulated,
        class_names=class_names,
        colors=colors,
        curves={task: _draw_curves(precisions, colors) for task, precisions in tasks.items()},
        confusion=compute_confusion_matrix(matches, class_names).tolist(),
        galleries={
            "Lowest-scoring false negatives": _draw_false_negatives(dataset, predictions, matches),
            "Highest-scoring false positives": _draw_false_positives(dataset, matches),
        },
        **context,
    )


def _draw_curves(precisions: PerClassAP, colors: dict[str, str]) -> np.ndarray:
    # The page's class table is the legend, because Matplotlib's font lacks many scripts.
    figure = Figure(figsize=(5.2, 4), layout="tight")
    axes = figure.subplots()
    for name, class_ap in precisions.per_class.items():
        axes.plot(np.linspace(0, 1, len(class_ap.curve)), class_ap.curve, color=colors[name])
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.01), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    figure.savefig(png := io.BytesIO(), dpi=110)
    return np.asarray(cv2.imdecode(np.frombuffer(png.getvalue(), np.uint8), cv2.IMREAD_COLOR))


def _draw_false_negatives(
    dataset: AnnotatedDataset, predictions: Sequence[Prediction], matches: Sequence[MatchResult]
) -> list[ErrorExample]:
    errors = [
        (_get_max_score(prediction, annotation), match, annotation)
        for prediction, match in zip(predictions, matches, strict=True)
        for annotation in match.false_negatives
    ]
    errors.sort(key=lambda error: error[0])
    return [
        _draw_error(dataset, match, gt.box, f"missed {gt.label}", f"best score {score:.2f}")
        for score, match, gt in errors[:MAX_EXAMPLE_COUNT]
    ]


def _get_max_score(prediction: Prediction, annotation: Annotation) -> float:
    """Return the highest score of a raw detection that would match `annotation`."""
    detections = prediction.detections
    overlaps = box_iou(detections.boxes, np.array(annotation.box))[:, 0] >= 0.5
    scores = detections.scores[overlaps & (detections.labels == annotation.label)]
    return float(scores.max(initial=0))


def _draw_false_positives(
    dataset: AnnotatedDataset, matches: Sequence[MatchResult]
) -> list[ErrorExample]:
    errors = [
        (match, index) for match in matches for index in np.flatnonzero(~match.is_true_positive)
    ]
    errors.sort(key=lambda error: -error[0].detections.scores[error[1]])
    examples = []
    for match, index in errors[:MAX_EXAMPLE_COUNT]:
        gt_index, detections = match.matched_gt_indices[index], match.detections
        note = "no label there" if gt_index < 0 else f"labelled {match.annotations[gt_index].label}"
        label = f"{detections.labels[index]} {detections.scores[index]:.2f}"
        examples.append(_draw_error(dataset, match, detections.boxes[index], label, note))
    return examples


def _draw_error(
    dataset: AnnotatedDataset, match: MatchResult, box: Any, label: str, note: str
) -> ErrorExample:
    """Draw the XYXY `box` in red, and the image's other annotations in blue."""
    gt_boxes = [annotation.box for annotation in match.annotations if annotation.box is not box]
    image = draw_detections(
        render_preview(dataset.read(match.image)),
        [*gt_boxes, box],
        [*[""] * len(gt_boxes), label],
        [*["annotation"] * len(gt_boxes), "error"],
        long_side=EXAMPLE_LONG_SIDE,
        class_colors=EXAMPLE_COLORS,
    )
    return ErrorExample(image, f"{match.image.path.name}: {label}, {note}")
