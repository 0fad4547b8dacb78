import hashlib
from pathlib import Path

import pytest
import torch

from plate_det2 import Detector, InputError, model_zoo
from plate_det2.checkpoint.resolve import MODELS, STARTER, get_zoo_path
from plate_det2.data.tensors import to_image_tensor
from plate_det2.datasets import load_dataset
from plate_det2.evaluation.evaluator import evaluate

ZOO_PAGE = (Path(__file__).parents[1] / "MODEL_ZOO.md").read_text()
DATASET_FIXTURES = {
    "simulated-cells": "cell_dataset_directory",
    "simulated-substation": "substation_dataset_directory",
}


@pytest.mark.parametrize("name", MODELS)
def test_zoo_model_loads_and_detects(name, request):
    detector = Detector.load(name, "cpu")
    dataset = load_dataset(request.getfixturevalue(DATASET_FIXTURES[name]))
    metrics = evaluate(detector, dataset, "test").metrics
    assert metrics.AP50 > 85
    assert (metrics.masks or metrics).AP50 > 60
    assert detector.info.simulated_only

    pixels = dataset.read(dataset.splits["test"][0]).pixels
    (expected,) = detector.backend([pixels])
    for style in ("yaml", "py"):
        model = model_zoo.get(f"{MODELS[name]}.{style}", trained=True, device="cpu").eval()
        with torch.no_grad():
            actual = model([{"image": to_image_tensor(pixels, "RGB")}])[0]["instances"]
        assert actual.pred_boxes.tensor[0].tolist() == pytest.approx(expected.boxes[0], abs=0.01)

    path = Path(model_zoo.get_checkpoint_url(f"{MODELS[name]}.yaml"))
    for file in (path, path.with_suffix(".onnx")):
        assert hashlib.sha256(file.read_bytes()).hexdigest() in ZOO_PAGE


def test_zoo_get_rejects_config_without_trained_model():
    with pytest.raises(InputError, match="No trained model"):
        model_zoo.get("electrolyzer/improved_R_50_FPN.yaml", trained=True)


def test_starter_weights_are_a_small_trained_detector(cell_dataset_directory):
    path = get_zoo_path(STARTER)
    assert path.stat().st_size < 8_000_000
    assert hashlib.sha256(path.read_bytes()).hexdigest() in ZOO_PAGE
    detector = Detector.load(STARTER, "cpu")
    assert detector.info.has_masks and detector.info.simulated_only
    assert evaluate(detector, load_dataset(cell_dataset_directory), "test").metrics.AP50 > 70
