from dataclasses import replace
from pathlib import Path

import numpy as np

from plate_det2 import Detector
from plate_det2.datasets import AnnotatedDataset, Annotation, ImageRecord, load_dataset
from plate_det2.evaluation.predictions import inference_on_dataset
from plate_det2.images import write_image
from plate_det2.inspection import (
    PlateFinding,
    RulesDetector,
    compute_plate_metrics,
    select_fault_threshold,
)
from plate_det2.inspection.plates.metrics import PlateMetricsAccumulator
from tests.helpers.synthetic_plant import CLASS_NAMES, StubDetector, create_cell


def create_image_record(cell, path=Path("cell.png")):
    plates = [*cell.faults, None, None]
    annotations = [
        Annotation(label, tuple(box), plate=plate)
        for label, box, plate in zip(cell.labels, cell.boxes, plates, strict=True)
    ]
    return ImageRecord(path, *cell.celsius.shape[::-1], annotations, {"plates": cell.plates})


def test_accumulator_counts_matches_false_rows_and_severities():
    box = dict.fromkeys(("x1", "y1", "x2", "y2", "score"), 0)
    rows = [(3, "F3"), (4, "F2"), (9, "F2"), (None, "F2"), (None, "F1")]
    accumulator = PlateMetricsAccumulator()
    accumulator.add(
        [PlateFinding(image="", plate=p, label=label, found_by="", **box) for p, label in rows],
        {3: "F3", 4: "F1", 10: "F2"},
    )
    accumulator.add([], {})
    metrics = accumulator.compute_metrics()
    assert (metrics.exact_plate, metrics.right_grade) == (50, 50)
    assert (metrics.false_rows_per_cell, metrics.withheld) == (1, 40)


def test_compute_plate_metrics_requires_plate_numbers(tmp_path):
    cell = create_cell(7, faults={5: "F3", 20: "F2"}, clutter=False).mirror()
    write_image(tmp_path / "cell.png", cell.gray)
    image = create_image_record(cell, tmp_path / "cell.png")
    dataset = AnnotatedDataset(CLASS_NAMES, {"test": [image]}, grey_range=70)
    for detector in (StubDetector([cell.detections]), RulesDetector()):
        metrics = compute_plate_metrics(detector, dataset, "test")
        assert (metrics.exact_plate, metrics.false_rows_per_cell, metrics.right_grade) == (
            100,
            0,
            100,
        )
    image.annotations = [replace(annotation, plate=None) for annotation in image.annotations]
    assert compute_plate_metrics(RulesDetector(), dataset, "test") is None


def test_select_fault_threshold_favors_recall_of_severe_faults():
    def select_threshold(label):
        cell = create_cell(7, faults={5: label, 15: "F1", 25: "F1"}).transpose()
        detections = cell.detections
        detections.class_scores[:3] *= np.array([[0.35], [0.45], [0.45]])
        image = create_image_record(cell)
        del image.annotations[1:3]
        return select_fault_threshold(CLASS_NAMES, [detections], [image])

    assert select_threshold("F3") <= 0.3
    assert select_threshold("F1") > 0.4
    assert select_fault_threshold(["breaker"], [], []) is None


def test_compute_plate_metrics_reuses_predictions(cell_dataset_directory):
    detector, dataset = Detector.load("simulated-cells.onnx"), load_dataset(cell_dataset_directory)
    expected = compute_plate_metrics(detector, dataset, "test")
    predictions = inference_on_dataset(detector, dataset, dataset.splits["test"])
    backend, calls = detector.backend, []
    detector.backend = lambda *arguments: calls.append(1) or backend(*arguments)
    detector.backend.batch_pixels = backend.batch_pixels
    assert compute_plate_metrics(detector, dataset, "test", predictions) == expected
    assert len(calls) < len(predictions) / 2
