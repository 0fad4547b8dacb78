"""Every command that takes a model, with every type of model."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from plate_det2.checkpoint.resolve import resolve_model_path
from plate_det2.datasets import load_dataset
from plate_det2.simulate import simulate_cells

TORCH_MODEL, ONNX_MODEL, RULES = "simulated-cells", "simulated-cells.onnx", "rules"
MODELS = [TORCH_MODEL, ONNX_MODEL, RULES]


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model-types") / "cells"
    simulate_cells(directory, count=12, seed=5)
    return directory


@pytest.fixture(scope="module")
def faulty_image(dataset_directory):
    """An image with at least one severe fault, which every detector must find."""
    images = load_dataset(dataset_directory)
    return next(image for image in images if any(a.label == "F3" for a in image.annotations))


@pytest.mark.parametrize("model", MODELS)
def test_evaluate_writes_metrics_and_report(run_cli, model, dataset_directory, tmp_path):
    report_path = tmp_path / "report.html"
    options = ("--split", "train", "--json", "--page", report_path)
    status, stdout, stderr = run_cli("evaluate", model, dataset_directory, *options)
    assert status == 0, stderr
    metrics = json.loads(stdout)
    assert metrics["AP50"] > (10 if model == RULES else 70)
    assert metrics["plates"]
    assert f"Evaluation of {model}" in report_path.read_text()


@pytest.mark.parametrize("output_format", ["json", "labelme"])
@pytest.mark.parametrize("model", MODELS)
def test_predict_finds_fault(run_cli, model, output_format, faulty_image, tmp_path):
    options = ("--format", output_format, "--output", tmp_path)
    status, _, stderr = run_cli("predict", model, faulty_image.path, *options)
    assert status == 0, stderr
    (result_path,) = tmp_path.rglob("*.json")
    result = json.loads(result_path.read_text())
    detections = result if output_format == "json" else result["shapes"]
    assert {detection["label"] for detection in detections} & {"F2", "F3"}


@pytest.mark.parametrize("model", MODELS)
def test_inspect_reports_fault(run_cli, model, faulty_image, tmp_path):
    options = ("--plates", faulty_image.extra["plates"], "--inlet", "left", "--output", tmp_path)
    status, stdout, stderr = run_cli("inspect", model, faulty_image.path, *options)
    assert status == 0, stderr
    assert " F2" in stdout or " F3" in stdout
    assert (tmp_path / "report.html").is_file()


@pytest.mark.parametrize("suffix", [".safetensors", ".pth", ".onnx"])
def test_export_converts_torch_model(run_cli, suffix, tmp_path):
    output_path = tmp_path / f"model{suffix}"
    status, _, stderr = run_cli("export", TORCH_MODEL, "--output", output_path)
    assert status == 0, stderr
    assert output_path.stat().st_size > 1_000_000


def test_train_starts_from_torch_model(run_cli, dataset_directory, tmp_path):
    options = ("--weights", TORCH_MODEL, "--iterations", 1, "--output", tmp_path)
    status, _, stderr = run_cli("train", dataset_directory, *options)
    assert status == 0, stderr
    initial, trained = (load_file(resolve_model_path(model)) for model in (TORCH_MODEL, tmp_path))
    key = next(key for key in initial if key.endswith("stem.conv1.weight"))
    np.testing.assert_allclose(trained[key], initial[key], atol=0.01)


@pytest.mark.parametrize("output_name", ["model.safetensors", "model.pth", "model.onnx", "run"])
@pytest.mark.parametrize(
    ("model", "expected_message"), [(ONNX_MODEL, "is an export"), (RULES, "has no weights")]
)
def test_export_and_train_reject_model_without_torch_weights(
    run_cli, model, expected_message, output_name, dataset_directory, tmp_path
):
    command = ("train", dataset_directory, "--weights") if output_name == "run" else ("export",)
    status, _, stderr = run_cli(*command, model, "--output", tmp_path / output_name)
    assert status == 2
    assert expected_message in stderr.splitlines()[-1]
    assert not any(tmp_path.iterdir())
