"""Match final detections to annotations, and select the thresholds that produce them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plate_det2.datasets import Annotation, ImageRecord
from plate_det2.evaluation.predictions import Prediction
from plate_det2.structures.boxes import box_iou, nms
from plate_det2.structures.detections import Detections

MIN_MATCH_IOU = 0.5
SCORE_THRESHOLDS = np.arange(5, 96) / 100
NMS_IOU_THRESHOLDS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
# NMS thresholds with almost equal F-measures are ranked by their distance from this one.
PREFERRED_NMS_IOU_THRESHOLD = 0.4
# In steps of SCORE_THRESHOLDS.
SMOOTHING_RADIUS = 8


@dataclass(frozen=True)
class MatchResult:
    """The matches of one image.

    Attributes:
        detections: The N detections after the score threshold and the class-agnostic NMS.
        annotations: The annotations, without crowd regions.
        matched_gt_indices: (N,) indices into `annotations`, or -1 for an unmatched detection.
            A detection can be matched to an annotation of another class.
    """

    image: ImageRecord
    detections: Detections
    annotations: list[Annotation]
    matched_gt_indices: np.ndarray

    @property
    def is_true_positive(self) -> np.ndarray:
        """(N,) bool: whether each detection is matched to an annotation of its class."""
        gt_labels = np.array([*(annotation.label for annotation in self.annotations), None])
        return gt_labels[self.matched_gt_indices] == self.detections.labels

    @property
    def false_negatives(self) -> list[Annotation]:
        """The annotations that are not matched to a detection of their class."""
        detected = set(self.matched_gt_indices[self.is_true_positive])
        return [gt for index, gt in enumerate(self.annotations) if index not in detected]


def match_detections(
    prediction: Prediction, score_threshold: float, nms_iou_threshold: float
) -> MatchResult:
    """Apply both thresholds, then match greedily by decreasing score at `MIN_MATCH_IOU`."""
    detections = prediction.detections[prediction.detections.scores >= score_threshold]
    detections = detections[nms(detections.boxes, nms_iou_threshold)]
    annotations = [gt for gt in prediction.image.annotations if not gt.is_crowd]
    iou = box_iou(detections.boxes, np.array([gt.box for gt in annotations]))
    gt_labels = np.array([gt.label for gt in annotations], dtype=str)
    is_same_class = detections.labels[:, None] == gt_labels
    matched_gt_indices = np.full(len(detections), -1)
    # The first pass matches within each class. The second finds the confusions between classes.
    for is_allowed in (is_same_class, np.ones_like(is_same_class)):
        for index in np.flatnonzero((matched_gt_indices < 0) & (iou >= MIN_MATCH_IOU).any(axis=1)):
            allowed_iou = iou[index] * is_allowed[index]
            if allowed_iou.max() >= MIN_MATCH_IOU:
                matched_gt_indices[index] = allowed_iou.argmax()
                iou[:, matched_gt_indices[index]] = 0
    return MatchResult(prediction.image, detections, annotations, matched_gt_indices)


def compute_precision_and_recall(matches: Sequence[MatchResult]) -> tuple[float, float]:
    """Return the precision and the recall over all images and classes, in percent."""
    true_positive_count = sum(int(match.is_true_positive.sum()) for match in matches)
    detection_count = sum(len(match.detections) for match in matches)
    gt_count = sum(len(match.annotations) for match in matches)
    return (
        100 * true_positive_count / max(detection_count, 1),
        100 * true_positive_count / max(gt_count, 1),
    )


def select_thresholds(predictions: Sequence[Prediction]) -> tuple[float, float]:
    """Return the score threshold and the NMS IoU threshold that maximize the F-measure."""
    curves = np.array([_compute_f_measures(predictions, iou) for iou in NMS_IOU_THRESHOLDS])
    # The penalty is small, so that even a few overlapping annotations raise the NMS threshold.
    penalty = 0.01 * np.abs(np.subtract(NMS_IOU_THRESHOLDS, PREFERRED_NMS_IOU_THRESHOLD))
    row = np.argmax(curves.max(axis=1) - penalty)
    return float(SCORE_THRESHOLDS[curves[row].argmax()]), NMS_IOU_THRESHOLDS[row]


def _compute_f_measures(predictions: Sequence[Prediction], nms_iou_threshold: float) -> np.ndarray:
    """Return the smoothed F-measure at each of `SCORE_THRESHOLDS`."""
    matches = [
        match_detections(prediction, SCORE_THRESHOLDS[0], nms_iou_threshold)
        for prediction in predictions
    ]
    scores = np.concatenate([match.detections.scores for match in matches])
    keep = scores >= SCORE_THRESHOLDS[:, None]
    is_true_positive = np.concatenate([match.is_true_positive for match in matches])
    gt_count = sum(len(match.annotations) for match in matches)
    true_positive_counts = (keep & is_true_positive).sum(axis=1)
    f_measures = 2 * true_positive_counts / np.maximum(keep.sum(axis=1) + gt_count, 1)
    # A small validation split gives a noisy curve. Smoothing favors a plateau over a spike.
    kernel = np.hanning(2 * SMOOTHING_RADIUS + 1)
    padded = np.pad(f_measures, SMOOTHING_RADIUS, mode="edge")
    return np.convolve(padded, kernel / kernel.sum(), mode="valid")
