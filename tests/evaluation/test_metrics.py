import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
from benchmarks.scoring import bootstrap_intervals
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from plate_det2.datasets import Annotation, ImageRecord, load_dataset
from plate_det2.evaluation.confusion_matrix import compute_confusion_matrix
from plate_det2.evaluation.matching import match_detections, select_thresholds
from plate_det2.evaluation.metrics import compute_metrics
from plate_det2.evaluation.predictions import Prediction
from plate_det2.structures.detections import Detections

CLASS_NAMES = ["F1", "F2", "F3", "In", "Out"]


def make_prediction(annotations, detections):
    """Annotations are (label, x) and detections (label, x, score). All boxes are 10 wide."""
    image = ImageRecord(
        Path("a.png"), 200, 50, [Annotation(label, (x, 0, x + 10, 50)) for label, x in annotations]
    )
    boxes = np.array([(x, 0, x + 10, 50) for _, x, _ in detections], np.float32).reshape(-1, 4)
    scores = np.array([score for _, _, score in detections])
    labels = np.array([label for label, _, _ in detections], str)
    return Prediction(image, Detections(boxes, scores, labels, np.zeros((len(boxes), 5))))


def test_compute_metrics_equals_pycocotools(cell_dataset_directory):
    rng, predictions, results = np.random.default_rng(0), [], []
    with contextlib.redirect_stdout(io.StringIO()):
        coco_gt = COCO(cell_dataset_directory / "test.json")
    image_ids = {entry["file_name"]: entry["id"] for entry in coco_gt.imgs.values()}
    class_ids = {entry["name"]: entry["id"] for entry in coco_gt.cats.values()}
    for image in load_dataset(cell_dataset_directory).splits["test"]:
        boxes = np.array([annotation.box for annotation in image.annotations] * 2)
        boxes += rng.uniform(-2, 2, boxes.shape)
        labels = np.array([annotation.label for annotation in image.annotations] * 2)
        scores = rng.random(len(boxes))
        predictions.append(Prediction(image, Detections(boxes, scores, labels, boxes)))
        for box, label, value in zip(boxes, labels, scores, strict=True):
            ids = {"image_id": image_ids[image.path.name], "category_id": class_ids[label]}
            results.append({**ids, "bbox": [*box[:2], *(box[2:] - box[:2])], "score": value})
    reference = COCOeval(coco_gt, coco_gt.loadRes(json.loads(json.dumps(results))), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    actual = compute_metrics(predictions, CLASS_NAMES, 0.5, 0.4, with_masks=False)
    assert pytest.approx(100 * reference.stats[:3]) == [actual.AP, actual.AP50, actual.AP75]
    assert 10 < actual.AP < 90
    low, high = bootstrap_intervals(predictions, CLASS_NAMES, "bbox", sample_count=40)["AP"]
    assert actual.AP - 15 < low < actual.AP < high < actual.AP + 15


def test_compute_metrics_handles_perfect_and_empty_predictions():
    perfect = compute_metrics(
        [make_prediction([("F2", 0)], [("F2", 0, 0.9)])], CLASS_NAMES, 0.5, 0.4, False
    )
    assert list(perfect.get_summary().values()) == pytest.approx([100] * 5)
    for annotations in ([("F2", 0)], []):
        assert set(
            compute_metrics([make_prediction(annotations, [])], CLASS_NAMES, 0.5, 0.4, False)
            .get_summary()
            .values()
        ) == {0}


def test_match_detections_gives_precision_recall_and_confusions():
    annotations = [("F1", 0), ("F2", 20), ("F3", 40)]
    detections = [
        ("F1", 0, 0.9),
        ("F3", 20, 0.8),
        ("F2", 21, 0.7),
        ("In", 90, 0.6),
        ("F3", 40, 0.1),
    ]
    prediction = make_prediction(annotations, detections)
    metrics = compute_metrics([prediction], CLASS_NAMES, 0.5, 0.4, False)
    assert (metrics.precision, metrics.recall) == pytest.approx((100 / 3, 100 / 3))
    counts = compute_confusion_matrix([match_detections(prediction, 0.5, 0.4)], CLASS_NAMES)
    assert np.argwhere(counts).tolist() == [[0, 0], [1, 2], [2, 5], [5, 3]]


def test_select_thresholds_fits_validation_images():
    duplicated = make_prediction([("F1", 0)], [("F1", 0, 0.4), ("F1", 3, 0.35), ("F1", 50, 0.2)])
    threshold, nms_iou_threshold = select_thresholds([duplicated])
    assert 0.2 < threshold < 0.4
    assert nms_iou_threshold < 7 / 13
    crowded = make_prediction([("F1", 0), ("F1", 3)], [("F1", 0, 0.9), ("F1", 3, 0.6)])
    assert select_thresholds([crowded])[1] > 7 / 13
