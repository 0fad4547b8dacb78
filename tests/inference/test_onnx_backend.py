import ast
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import plate_det2
from plate_det2 import Detector, InputError, read_image
from plate_det2.checkpoint.resolve import MODELS, resolve_model_path
from plate_det2.datasets import load_dataset
from plate_det2.evaluation.evaluator import evaluate
from plate_det2.images import as_image
from plate_det2.inference.onnx import sessions
from plate_det2.inference.onnx.graph import (
    SHARED_WEIGHTS_KEY,
    get_metadata_props,
    read_graph,
    split_graph,
)

ZOO_MODEL = "simulated-cells.onnx"
DATASET_FIXTURES = {
    "simulated-cells": "cell_dataset_directory",
    "simulated-substation": "substation_dataset_directory",
}


@pytest.fixture(scope="module")
def cell_images(cell_dataset_directory):
    return [read_image(path).pixels for path in sorted((cell_dataset_directory / "test").iterdir())]


@pytest.mark.parametrize("name", MODELS)
def test_zoo_onnx_model_matches_torch_ap_on_both_runtimes(name, request):
    dataset = load_dataset(request.getfixturevalue(DATASET_FIXTURES[name]))
    expected = evaluate(Detector.load(name, "cpu"), dataset, "test").metrics.get_summary()
    # OpenVINO may compute in 16 bits, and one object is a point of AP on so few images.
    for engine, tolerance in (("onnxruntime", 0.05), ("openvino", 2)):
        actual = evaluate(Detector.load(f"{name}.onnx", engine=engine), dataset, "test").metrics
        for key in {"AP", "mask_AP"} & expected.keys():
            assert actual.get_summary()[key] == pytest.approx(expected[key], abs=tolerance)
    assert sum(resolve_model_path(model).stat().st_size for model in (name, f"{name}.onnx")) < 10e6


def test_graph_min_score_equals_filtering_afterwards(cell_images):
    detector = Detector.load(ZOO_MODEL)
    for pixels in cell_images[:6]:
        raw = detector(pixels, all_candidates=True)
        for threshold in (0.1, 0.5, *raw.scores[:2].tolist()):
            actual = detector(pixels, threshold, all_candidates=True)
            expected = raw[raw.scores >= threshold]
            np.testing.assert_array_equal(actual.boxes, expected.boxes)
            np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-6)


def test_detector_is_thread_safe(cell_images):
    detector = Detector.load(ZOO_MODEL, engine="openvino")
    with ThreadPoolExecutor(4) as pool:
        for actual, pixels in zip(list(pool.map(detector, cell_images)), cell_images, strict=True):
            np.testing.assert_array_equal(actual.boxes, detector(pixels).boxes)


@pytest.mark.parametrize("slow_runtime", sessions.RUNTIMES)
def test_select_runtime_prefers_lower_latency(slow_runtime, monkeypatch):
    for name in sessions.RUNTIMES:
        delay = 0.02 * (name == slow_runtime)
        monkeypatch.setitem(sessions.RUNTIMES, name, lambda _, s=delay: lambda _: time.sleep(s))
    selected, _ = sessions.select_runtime(
        split_graph(read_graph(resolve_model_path(ZOO_MODEL)))[0], "auto", np.zeros(1)
    )
    assert selected != slow_runtime


def test_detector_splits_batches_by_size_and_batch_pixels(cell_images):
    detector, batch_sizes = Detector.load(ZOO_MODEL), []
    images = [*cell_images[:3], cell_images[3][:, :200], *cell_images[4:6]]
    expected = [detector(pixels) for pixels in images]
    backend = detector.backend

    def record_batch(inputs, min_score):
        assert len({pixels.shape for pixels in inputs}) == 1
        batch_sizes.append(len(inputs))
        return backend(inputs, min_score)

    model_input = detector.info.preprocess_image(as_image(images[0]))
    record_batch.batch_pixels = 2 * model_input.shape[0] * model_input.shape[1]
    detector.backend = record_batch
    for actual, reference in zip(detector.batch(images), expected, strict=True):
        np.testing.assert_array_equal(actual.boxes, reference.boxes)
    assert (max(batch_sizes), sum(batch_sizes)) == (2, len(images))


def test_detector_rejects_unknown_engine():
    with pytest.raises(InputError, match="onnxruntime or openvino"):
        Detector.load(ZOO_MODEL, engine="tensorrt")


@pytest.mark.parametrize("engine", sessions.RUNTIMES)
def test_read_graph_rejects_external_data(engine, tmp_path, monkeypatch):
    model = read_graph(resolve_model_path(ZOO_MODEL))
    properties = get_metadata_props(model)
    del properties[SHARED_WEIGHTS_KEY]
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, tmp_path / "embedded.onnx")
    onnx.save(model, tmp_path / "external.onnx", save_as_external_data=True, location="weights")
    monkeypatch.chdir(tmp_path)
    assert Detector.load("embedded.onnx", engine=engine).info.class_names
    with pytest.raises(InputError, match="external data"):
        Detector.load("external.onnx", engine=engine)


def test_runtimes_write_no_telemetry_files(tmp_path):
    """By default, both runtimes write an identifier to the user's home on first use."""
    script = f"import plate_det2; plate_det2.Detector.load('{ZOO_MODEL}')"
    subprocess.run([sys.executable, "-c", script], env={"HOME": str(tmp_path)}, check=True)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_package_imports_no_posix_only_module():
    posix = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
    imported = set()
    for path in Path(plate_det2.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {getattr(node, "module", None) or alias.name for alias in node.names}
    assert "numpy" in imported and not imported & posix
