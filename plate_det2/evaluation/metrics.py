"""The metrics that `evaluate` prints and that select the best model of a run."""

from collections.abc import Sequence

from plate_det2.evaluation.coco_metrics import PerClassAP, compute_average_precision
from plate_det2.evaluation.matching import compute_precision_and_recall, match_detections
from plate_det2.evaluation.predictions import Prediction

AP_NAMES = ("AP", "AP50", "AP75")


class DetectionMetrics(PerClassAP):
    """Box AP and further metrics, in percent. The field names are the keys of `evaluate --json`.

    Attributes:
        masks: The mask AP, if both the model and the annotations have masks.
        images: The number of images.
        threshold: The score threshold of `precision` and `recall`.
    """

    masks: PerClassAP | None
    images: int
    threshold: float
    precision: float
    recall: float

    def get_summary(self) -> dict[str, float]:
        """Return the values over all classes. Mask metrics have the prefix `mask_`."""
        summary = self.model_dump(include={*AP_NAMES, "precision", "recall"})
        if self.masks:
            summary |= {f"mask_{name}": getattr(self.masks, name) for name in AP_NAMES}
        return summary


def compute_metrics(
    predictions: Sequence[Prediction],
    class_names: Sequence[str],
    score_threshold: float,
    nms_iou_threshold: float,
    with_masks: bool,
) -> DetectionMetrics:
    """Compute AP from the raw detections, and precision and recall at the two thresholds."""
    matches = [
        match_detections(prediction, score_threshold, nms_iou_threshold)
        for prediction in predictions
    ]
    precision, recall = compute_precision_and_recall(matches)
    return DetectionMetrics(
        **dict(compute_average_precision(predictions, class_names, "bbox")),
        masks=compute_average_precision(predictions, class_names, "segm") if with_masks else None,
        images=len(predictions),
        threshold=score_threshold,
        precision=precision,
        recall=recall,
    )


def get_selection_metric(summary: dict[str, float]) -> float:
    """Return the value that ranks models: box AP, averaged with mask AP if there is one."""
    return (summary["AP"] + summary.get("mask_AP", summary["AP"])) / 2
