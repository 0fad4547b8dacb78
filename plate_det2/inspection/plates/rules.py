"""Detectors whose detections are the rows of the work list, without their numbers."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from plate_det2.datasets.builtin_meta import SEVERITIES
from plate_det2.images import as_image
from plate_det2.inference.loader import RULES
from plate_det2.inference.protocols import ImageSource, ObjectDetector
from plate_det2.inspection.limits import PlateLimits
from plate_det2.inspection.plates.analyzer import PlateAnalyzer
from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.context import CellContext
from plate_det2.inspection.site.rectification import correct_dead_pixels
from plate_det2.structures.boxes import nms
from plate_det2.structures.detections import Detections


@dataclass(frozen=True)
class RulesInfo:
    """The `DetectorInfo` of the rules."""

    class_names: list[str] = field(default_factory=lambda: list(SEVERITIES))
    score_threshold: float = 0.5
    nms_iou_threshold: float = 0.4
    fault_threshold: float = 0.5
    simulated_only: bool = False
    has_masks: bool = False
    normalizer: None = None
    severity_prior: None = None


class RulesDetector:
    """An `ObjectDetector` for crops of cells that needs no model. It does not detect ports."""

    name = digest = RULES
    info = RulesInfo()

    def __init__(self, limits: PlateLimits | None = None) -> None:
        self.limits = limits or PlateLimits()

    def __call__(
        self, image: ImageSource, min_score: float | None = None, all_candidates: bool = False
    ) -> Detections:
        """Return the hot plates of one cell, from the hottest."""
        analyzer = PlateAnalyzer(None, self.limits, min_score)
        cell = analyzer.create_cell(correct_dead_pixels(as_image(image)), None)
        return _detect_faults(analyzer, cell, analyzer.detect([cell])[0], self.info.class_names)

    def batch(
        self,
        images: Iterable[ImageSource],
        min_score: float | None = None,
        all_candidates: bool = False,
    ) -> list[Detections]:
        """Return the detections of each image."""
        return [self(image, min_score) for image in images]


class WorkListDetector:
    """An `ObjectDetector` that revises a model's faults as `inspect` does, for pre-labels."""

    def __init__(self, model: ObjectDetector) -> None:
        self._model = model
        self.name, self.digest, self.info = model.name, model.digest, model.info

    def __call__(
        self, image: ImageSource, min_score: float | None = None, all_candidates: bool = False
    ) -> Detections:
        """Return the faults of the work list, and the model's detections of other classes."""
        return self.batch([image], min_score)[0]

    def batch(
        self,
        images: Iterable[ImageSource],
        min_score: float | None = None,
        all_candidates: bool = False,
    ) -> list[Detections]:
        """Return the detections of each image."""
        analyzer, info = PlateAnalyzer(self._model, min_score=min_score), self.info
        cells = [
            analyzer.create_cell(correct_dead_pixels(as_image(image)), None) for image in images
        ]
        results = []
        for cell, raw in zip(cells, analyzer.detect(cells), strict=True):
            is_fault = np.isin(np.char.upper(raw.labels), SEVERITIES)
            others = raw[
                ~is_fault
                & (raw.scores >= (info.score_threshold if min_score is None else min_score))
            ]
            others = others[nms(others.boxes, info.nms_iou_threshold)]
            faults = _detect_faults(analyzer, cell, raw, info.class_names)
            merged = Detections(
                np.concatenate([faults.boxes, others.boxes]),
                np.concatenate([faults.scores, others.scores]),
                np.concatenate([faults.labels, others.labels]),
                np.concatenate([faults.class_scores, others.class_scores]),
            )
            results.append(merged[np.argsort(-merged.scores, kind="stable")])
        return results


def create_analyzer(
    detector: ObjectDetector, limits: PlateLimits | None = None, min_score: float | None = None
) -> PlateAnalyzer:
    """Return the analyzer of a model or of a `RulesDetector`, whose limits are the default."""
    if isinstance(detector, RulesDetector):
        return PlateAnalyzer(None, limits or detector.limits, min_score)
    return PlateAnalyzer(detector, limits, min_score)


def _detect_faults(
    analyzer: PlateAnalyzer, cell: CellImage, raw: Detections, class_names: list[str]
) -> Detections:
    if not cell.bars and not len(raw):
        return raw
    faults = analyzer.fault_finder.find_faults(CellContext(cell), raw).faults
    spellings = {name.upper(): name for name in class_names}
    faults = [
        replace(fault, label=spellings.get(fault.label, fault.label))
        for fault in faults
        if fault.label in SEVERITIES
    ]
    faults.sort(key=lambda fault: -fault.score)
    boxes = np.array([fault.box for fault in faults], np.float32).reshape(-1, 4)
    scores = np.array([fault.score for fault in faults], np.float32)
    labels = np.array([fault.label for fault in faults], str)
    class_scores = (labels[:, None] == np.array(class_names)) * scores[:, None]
    return Detections(cell.transpose_boxes(boxes), scores, labels, class_scores)
