"""Agreement between work lists and labels that have plate numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from plate_det2.datasets import AnnotatedDataset, ImageRecord
from plate_det2.evaluation.predictions import Prediction
from plate_det2.inference.protocols import ObjectDetector
from plate_det2.inspection.limits import PlateLimits
from plate_det2.inspection.plates.fault_candidates import find_fault_candidates, has_plate_classes
from plate_det2.inspection.plates.rules import RulesDetector, create_analyzer
from plate_det2.inspection.plates.severity import get_fault_annotations
from plate_det2.inspection.results import Finding
from plate_det2.inspection.site.rectification import correct_dead_pixels
from plate_det2.structures.boxes import nms
from plate_det2.structures.detections import Detections

THRESHOLDS = np.arange(10, 95, 5) / 100
# The benefit of a detected fault, in units of the cost of a false positive.
TRUE_POSITIVE_WEIGHTS = {"F1": 0.5, "F2": 5, "F3": 5}


class PlateMetrics(BaseModel):
    """Plate-level metrics. Fractions are in percent, and None if their denominator is 0.

    Attributes:
        exact_plate: The F2 and F3 faults that have a row with their plate number.
        false_rows_per_cell: Rows that name a healthy plate, and unnumbered rows without a fault.
        right_grade: The severity accuracy on the faults that have a row with their number.
        withheld: The rows without a number.
    """

    cells: int
    severe_faults: int
    exact_plate: float | None
    false_rows_per_cell: float
    right_grade: float | None
    withheld: float | None

    def __str__(self) -> str:
        exact, severity_accuracy, withheld = (
            "n/a" if percentage is None else f"{percentage:.1f}%"
            for percentage in (self.exact_plate, self.right_grade, self.withheld)
        )
        return (
            f"Plates in {self.cells} cells: {exact} of {self.severe_faults} F2 and F3 faults on "
            f"the exact plate, {self.false_rows_per_cell:.3f} false rows a cell, "
            f"{severity_accuracy} with the right severity, {withheld} of rows without a number."
        )


@dataclass
class PlateMetricsAccumulator:
    """Counts the rows and faults of many cells."""

    cells: int = 0
    severe: int = 0
    matched_severe: int = 0
    matched: int = 0
    right_grade: int = 0
    rows: int = 0
    unnumbered: int = 0
    false_rows: int = 0

    def add(self, rows: Sequence[Finding], ground_truth: dict[int, str]) -> None:
        """Count one cell. `ground_truth` maps each faulty plate to its severity."""
        numbered = {row.plate: row.label for row in rows if row.plate is not None}
        matched = ground_truth.keys() & numbered.keys()
        unnumbered = len(rows) - len(numbered)
        self.cells += 1
        self.severe += sum(label != "F1" for label in ground_truth.values())
        self.matched_severe += sum(ground_truth[plate] != "F1" for plate in matched)
        self.matched += len(matched)
        self.right_grade += sum(ground_truth[plate] == numbered[plate] for plate in matched)
        self.rows += len(rows)
        self.unnumbered += unnumbered
        # An unnumbered row can match one fault that no numbered row matches.
        self.false_rows += (
            len(numbered) - len(matched) + max(0, unnumbered - len(ground_truth) + len(matched))
        )

    def compute_metrics(self) -> PlateMetrics:
        """Return the metrics of the added cells."""

        def compute_percent(part: int, whole: int) -> float | None:
            return round(100 * part / whole, 2) if whole else None

        return PlateMetrics(
            cells=self.cells,
            severe_faults=self.severe,
            exact_plate=compute_percent(self.matched_severe, self.severe),
            false_rows_per_cell=round(self.false_rows / self.cells, 3),
            right_grade=compute_percent(self.right_grade, self.matched),
            withheld=compute_percent(self.unnumbered, self.rows),
        )


def compute_plate_metrics(
    detector: ObjectDetector,
    dataset: AnnotatedDataset,
    split: str,
    predictions: Sequence[Prediction] = (),
) -> PlateMetrics | None:
    """Inspect the cells of a split as `inspect --plates` does, and score the work lists.

    Args:
        detector: A model must detect the inlet. `rules` cannot, and gets it from the labels.
        dataset: An image is scored if it has `extra["plates"]` and a number on each fault.
        split: "train", "val" or "test".
        predictions: The detector's raw detections, for images that it has already processed.

    Returns:
        None if the model has no plate classes, or no image with a fault can be scored.
    """
    images = [
        image
        for image in dataset.splits[split]
        if "plates" in image.extra and all(item.plate for item in get_fault_annotations(image))
    ]
    if not has_plate_classes(detector.info.class_names) or not any(
        map(get_fault_annotations, images)
    ):
        return None
    limits = detector.limits if isinstance(detector, RulesDetector) else PlateLimits()
    limits = limits.model_copy(update={"grey_range": dataset.grey_range or limits.grey_range})
    analyzer, accumulator = create_analyzer(detector, limits), PlateMetricsAccumulator()
    cached_detections = {item.image.path: item.detections for item in predictions if analyzer.model}
    for image in images:
        original = dataset.read(image)
        cell = analyzer.create_cell(
            correct_dead_pixels(original),
            int(image.extra["plates"]),
            None if analyzer.model else _get_labeled_inlet_first(image),
        )
        is_cached = image.path in cached_detections and np.array_equal(
            original.pixels, cell.image.pixels
        )
        detections = cached_detections[image.path] if is_cached else analyzer.detect([cell])[0]
        ground_truth = {
            item.plate: item.label.upper() for item in get_fault_annotations(image) if item.plate
        }
        accumulator.add(analyzer.analyze_cell(cell, detections).findings, ground_truth)
    return accumulator.compute_metrics()


def select_fault_threshold(
    class_names: Sequence[str],
    detections_per_image: Sequence[Detections],
    labeled_images: Sequence[ImageRecord],
) -> float | None:
    """Return the threshold on the summed F1 to F3 probability that best detects F2 and F3.

    `detections_per_image` are raw detections. The result is None for a model without those
    classes, and for labels without faults.
    """
    if not has_plate_classes(class_names) or not any(map(get_fault_annotations, labeled_images)):
        return None
    gain = np.zeros(len(THRESHOLDS))
    for detections, image in zip(detections_per_image, labeled_images, strict=True):
        order = [1, 0, 3, 2] if image.height > image.width else [0, 1, 2, 3]
        candidates = find_fault_candidates(
            detections, detections.boxes[:, order], class_names, THRESHOLDS[0]
        )
        unmatched = np.ones(len(candidates.boxes), bool)
        for fault in get_fault_annotations(image):
            left, _, right, _ = np.array(fault.box)[order]
            overlaps = (left <= candidates.centers) & (candidates.centers <= right)
            unmatched &= ~overlaps
            gain += TRUE_POSITIVE_WEIGHTS[fault.label.upper()] * (
                candidates.probabilities[overlaps].max(initial=0) >= THRESHOLDS
            )
        false_scores = candidates.probabilities[unmatched][nms(candidates.boxes[unmatched], 0.2)]
        gain -= (false_scores[:, None] >= THRESHOLDS).sum(axis=0)
    # The middle of the tied thresholds is the most robust to one different image.
    best = THRESHOLDS[gain == gain.max()]
    return float(best[(len(best) - 1) // 2])


def _get_labeled_inlet_first(image: ImageRecord) -> bool | None:
    axis, length = (1, image.height) if image.height > image.width else (0, image.width)
    for item in image.annotations:
        if item.label.upper() in ("IN", "OUT"):
            return (item.box[axis] < length / 2) == (item.label.upper() == "IN")
    return None
