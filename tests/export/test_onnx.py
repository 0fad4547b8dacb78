import io
import json
import re

import numpy as np
import onnx
import pytest
import torch

from plate_det2 import Detector, InputError, read_image
from plate_det2.datasets import load_dataset
from plate_det2.engine.build import build_training_job
from plate_det2.evaluation.evaluator import evaluate
from plate_det2.export import tracing
from plate_det2.export.onnx import OnnxExport
from plate_det2.inference.onnx.sessions import create_session
from plate_det2.modeling.torch_backend import save_model
from plate_det2.simulate import simulate_cells
from tests.helpers.configs import MODELS, load_small_config, load_small_dataset


@pytest.fixture(scope="module")
def onnx_path(cell_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    OnnxExport(cell_model).write(path)
    return path


@pytest.mark.parametrize("name", MODELS)
def test_export_matches_torch_for_every_shipped_config(
    name, substation_dataset_directory, tmp_path
):
    overrides = ["MODEL.RESNETS.DEPTH", "18", "MODEL.RESNETS.RES2_OUT_CHANNELS", "64"]
    adapter = load_small_config(
        f"{name}.yaml", None, *overrides, "MODEL.ROI_HEADS.NUM_CLASSES", "2"
    )
    job = build_training_job(adapter, load_small_dataset(substation_dataset_directory))
    # Untrained heads give almost equal scores, and the order of ties is undefined.
    job.model.proposal_generator.rpn_head.objectness_logits.weight.data *= 10
    job.model.roi_heads.box_predictor.cls_score.weight.data *= 3
    save_model(tmp_path / "model.safetensors", job.model.state_dict(), job.metadata)
    OnnxExport(tmp_path).write(tmp_path / "model.onnx")
    image = job.dataset.splits["val"][0].path
    actual, expected = (
        Detector.load(path, "cpu", "onnxruntime")(image, all_candidates=True)
        for path in (tmp_path / "model.onnx", tmp_path)
    )
    assert len(expected) > 0
    np.testing.assert_allclose(actual.boxes[0], expected.boxes[0], atol=0.05)
    assert (actual.masks is not None) == job.metadata.has_masks


def test_export_keeps_ap_and_stores_no_source_paths(onnx_path, cell_model, cell_dataset_directory):
    dataset = load_dataset(cell_dataset_directory)
    actual, expected = (
        evaluate(Detector.load(model, "cpu", "onnxruntime"), dataset, "test").metrics.AP
        for model in (onnx_path, cell_model)
    )
    assert actual == pytest.approx(expected, abs=0.2)
    assert b"/plate_det2/" not in onnx_path.read_bytes()


def test_export_runs_as_single_graph(onnx_path, cell_dataset_directory):
    pixels = read_image(min((cell_dataset_directory / "test").iterdir())).pixels
    backend = Detector.load(onnx_path, engine="onnxruntime").backend
    inputs = {"image": backend.padding.apply(pixels), "size": np.array(pixels.shape)}
    onnx.checker.check_model(model := onnx.load(onnx_path))
    actual = create_session(model).run(None, {**inputs, "min_score": np.array(0, np.float32)})
    np.testing.assert_allclose(actual[1], backend([pixels])[0].scores, atol=1e-4)


def test_export_handles_more_objects_than_traced(tmp_path):
    simulate_cells(tmp_path / "cells", count=20, seed=1, crowded=True)
    cells = [read_image(path).pixels for path in sorted((tmp_path / "cells/train").iterdir())]
    stack = np.vstack(cells[:6])
    OnnxExport("simulated-cells").write(tmp_path / "model.onnx")
    actual, expected = (
        Detector.load(model, "cpu", "onnxruntime").backend([stack])[0]
        for model in (tmp_path / "model.onnx", "simulated-cells")
    )
    assert (expected.scores > 0.5).sum() > 20
    np.testing.assert_allclose(actual.scores[:20], expected.scores[:20], atol=1e-3)


def test_int8_export_is_smaller_and_reports_ap_change(run_cli, cell_dataset_directory, tmp_path):
    path = tmp_path / "int8.onnx"
    status, stdout, _ = run_cli(
        "export", "simulated-cells", "--output", path, "--int8", cell_dataset_directory
    )
    reported, change = map(float, re.search(r"AP is (\S+) \((\S+)\)", stdout).groups())
    metrics = json.loads(
        run_cli("evaluate", path, cell_dataset_directory, "--split", "val", "--json")[1]
    )
    assert (status, reported) == (0, pytest.approx(metrics["AP"], abs=0.05))
    assert abs(change) < 3
    assert path.stat().st_size < 9e6  # 15 MB in float32


def test_export_handles_zero_detections(substation_dataset_directory, tmp_path):
    overrides = ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.999")
    job = build_training_job(
        load_small_config("lean/mask_rcnn_R_18.yaml", None, *overrides),
        load_small_dataset(substation_dataset_directory),
    )
    save_model(tmp_path / "model.safetensors", job.model.state_dict(), job.metadata)
    OnnxExport(tmp_path).write(tmp_path / "model.onnx")
    actual = Detector.load(tmp_path / "model.onnx")(np.zeros((50, 70), np.uint8))
    assert (actual.boxes.shape, actual.masks.shape) == ((0, 4), (0, 50, 70))


def test_export_writes_nothing_if_verification_fails(run_cli, cell_model, tmp_path, monkeypatch):
    forward = tracing.TrunkAdapter.forward
    monkeypatch.setattr(
        tracing.TrunkAdapter, "forward", lambda self, image: forward(self, image + 30)
    )
    status, _, stderr = run_cli("export", cell_model, "--output", tmp_path / "model.onnx")
    assert status == 1
    assert "ONNX verification failed for input size" in stderr
    assert not list(tmp_path.iterdir())


class StableSort(torch.nn.Module):
    def forward(self, values):
        return torch.sort(values, stable=True)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_trace_model_leaves_model_and_exporter_unchanged():
    model = Detector.load("simulated-cells", "cpu").backend.model
    module_types = list(map(type, model.modules()))
    score_threshold = model.roi_heads.box_predictor.test_score_thresh
    tracing.trace_model(model, torch.rand(1, 3, 64, 128) * 255)
    assert list(map(type, model.modules())) == module_types
    assert model.roi_heads.box_predictor.test_score_thresh is score_threshold
    options = {"dynamo": False, "opset_version": tracing.OPSET_VERSION}
    with pytest.raises(torch.onnx.OnnxExporterError, match="Sort"):
        torch.onnx.export(StableSort(), (torch.rand(3),), io.BytesIO(), **options)


def test_detector_rejects_truncated_onnx_file(onnx_path, tmp_path):
    (tmp_path / "truncated.onnx").write_bytes(onnx_path.read_bytes()[:5000])
    with pytest.raises(InputError, match="not a valid ONNX"):
        Detector.load(tmp_path / "truncated.onnx")
