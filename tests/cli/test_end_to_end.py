"""train, evaluate, predict and Detector, on one trained model."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest

from plate_det2 import Detector, InputError
from plate_det2.datasets import decode_mask, load_dataset
from plate_det2.structures.boxes import box_iou


@pytest.fixture(scope="module")
def detector(cell_model):
    return Detector.load(cell_model, "cpu")


@pytest.fixture(scope="module")
def image_path(cell_dataset_directory):
    return max(
        load_dataset(cell_dataset_directory).splits["test"],
        key=lambda record: len(record.annotations),
    ).path


def test_evaluate_reports_metrics_of_trained_model(
    run_cli, cell_model, cell_dataset_directory, tmp_path
):
    page = tmp_path / "page.html"
    status, stdout, _ = run_cli(
        "evaluate", cell_model, cell_dataset_directory, "--json", "--page", page
    )
    metrics = json.loads(stdout)
    assert status == 0
    assert metrics["AP50"] > 40
    assert metrics["precision"] > 40 and metrics["recall"] > 40
    assert list(metrics["per_class"]) == ["F1", "F2", "F3", "In", "Out"]
    assert metrics["plates"]["exact_plate"] > 30
    assert run_cli("evaluate", cell_model, cell_dataset_directory, "--page", page)[0] == 2


def test_evaluate_rejects_dataset_with_other_classes(
    run_cli, cell_model, substation_dataset_directory
):
    status, _, stderr = run_cli("evaluate", cell_model, substation_dataset_directory)
    assert status == 2
    assert "the labels have circuit_breaker" in stderr


def test_detector_gives_equal_results_for_path_gray_and_bgr(detector, image_path):
    expected = detector(image_path)
    assert len(expected) > 1
    for image in (cv2.imread(str(image_path), 0), cv2.imread(str(image_path))):
        np.testing.assert_array_equal(detector(image).boxes, expected.boxes)


def test_detector_is_invariant_to_transposition_and_scale(detector, image_path):
    pixels, expected = cv2.imread(str(image_path), 0), detector(image_path)
    vertical, large = detector.batch([pixels.T, pixels.repeat(2, 0).repeat(2, 1)])
    np.testing.assert_allclose(vertical.boxes[:, [1, 0, 3, 2]], expected.boxes, atol=0.01)
    assert box_iou(large.boxes[:1] / 2, expected.boxes).max() > 0.9


def test_detector_applies_class_agnostic_nms(detector, image_path):
    detections, raw_detections = (
        detector(image_path, min_score=0.05),
        detector(image_path, all_candidates=True),
    )
    assert len(raw_detections) > len(detections)
    assert (
        np.triu(box_iou(detections.boxes, detections.boxes), 1).max()
        <= detector.info.nms_iou_threshold
    )
    assert (np.diff(raw_detections.scores) <= 0).all()


def test_detector_rejects_other_image_kind(detector):
    with pytest.raises(InputError, match="was trained on"):
        detector(np.full((155, 548), 7000, np.uint16))


def test_predict_skips_unusable_files(run_cli, cell_model, detector, image_path, tmp_path):
    images, output = tmp_path / "images", tmp_path / "out"
    for name in ("a/池 1.png", "b/池 1.png"):
        (images / name).parent.mkdir(parents=True)
        shutil.copy(image_path, images / name)
    (images / "empty.png").touch()
    cv2.imwrite(str(images / "counts.png"), np.full((155, 548), 7000, np.uint16))

    status, _, stderr = run_cli("predict", cell_model, images, "--output", output)
    assert status == 3
    assert "empty.png" in stderr and "counts.png" in stderr
    records = json.loads((output / "predictions.json").read_bytes())
    expected = detector(image_path)
    assert [record["label"] for record in records] == expected.labels.tolist() * 2
    x, y, width, height = records[0]["bbox"]
    assert [x, y, x + width, y + height] == pytest.approx(expected.boxes[0], abs=0.5)
    assert len(list(output.glob("*.jpg"))) == 2

    assert run_cli("predict", cell_model, images, "--output", output)[0] == 2
    assert run_cli("predict", cell_model, images / "empty.png", "--output", tmp_path / "x")[0] == 2
    assert not (tmp_path / "x").exists()


def test_predict_never_overwrites_labels(run_cli, cell_model, image_path, tmp_path):
    command = ("predict", cell_model, image_path, "--output", tmp_path, "--format", "labelme")
    assert run_cli(*command)[0] == 0
    (labels,) = tmp_path.glob("*.json")
    assert json.loads(labels.read_bytes())["shapes"]
    labels.write_text("corrected")
    assert run_cli(*command)[0] == 0
    assert labels.read_text() == "corrected"


def test_commands_use_masks_for_dataset_with_polygons(
    run_cli, substation_dataset_directory, cell_model, tmp_path
):
    run, output = tmp_path / "run", tmp_path / "out"
    assert (
        run_cli("train", substation_dataset_directory, "--output", run, "--iterations", 40)[0] == 0
    )
    assert "mask AP50" in run_cli("evaluate", run, substation_dataset_directory)[1]
    image = next((substation_dataset_directory / "test").iterdir())
    assert run_cli("predict", run, image, "--output", output, "--min-score", 0)[0] == 0
    record = json.loads((output / "predictions.json").read_bytes())[0]
    masks = Detector.load(run)(image, min_score=0).masks
    assert masks.shape[1:] == (288, 384)
    np.testing.assert_array_equal(decode_mask(record["segmentation"], 288, 384), masks[0])


def test_cli_import_loads_no_large_library():
    script = "import sys, plate_det2.cli.app; print({'numpy', 'torch', 'cv2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_evaluation_report_escapes_labels_in_browser(
    run_cli, cell_model, cell_dataset_directory, tmp_path, open_page
):
    markup, data = '<b id="bold">北</b>', shutil.copytree(cell_dataset_directory, tmp_path / "data")
    for labels in data.glob("*.json"):
        labels.write_text(labels.read_text().replace('"Out"', json.dumps(markup)))
    assert run_cli("evaluate", cell_model, data, "--page", tmp_path / "page.html")[0] == 0
    page = open_page(tmp_path / "page.html")
    assert page.locator("#bold").count() == 0
    assert markup in page.locator("#classes").inner_text()
    assert page.locator(".confusion .correct").count() >= 3
    assert page.locator("figcaption", has_text=f"missed {markup}").count() > 0
    assert page.locator("figcaption", has_text=f"labelled {markup}").count() > 0
