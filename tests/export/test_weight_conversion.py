"""Fine-tuning and conversion."""

import json

import cv2
import numpy as np
import pytest
import safetensors.torch
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.engine import DefaultPredictor

from plate_det2 import Detector, InputError, add_plate_config
from plate_det2.checkpoint.metadata import read_metadata
from plate_det2.config import restore_config
from plate_det2.engine.build import build_training_job
from plate_det2.engine.launch import train
from plate_det2.modeling.weights import load_weights
from tests.helpers.configs import load_small_config, load_small_dataset


def test_default_predictor_runs_exported_pth(
    run_cli, cell_model, cell_dataset_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert run_cli("export", cell_model, "--output", tmp_path / "m.pth")[0] == 0
    cfg = get_cfg()
    add_plate_config(cfg)
    cfg.merge_from_file(str(tmp_path / "m.yaml"))
    cfg.MODEL.DEVICE = "cpu"
    path = next((cell_dataset_directory / "test").iterdir())
    stock = DefaultPredictor(cfg)(cv2.imread(str(path)))["instances"]
    actual = Detector.load(cell_model, "cpu")(path, all_candidates=True)
    np.testing.assert_allclose(stock.pred_boxes.tensor[:2], actual.boxes[:2], atol=1)

    back = tmp_path / "back.safetensors"
    assert run_cli("export", tmp_path / "m.pth", "--output", back)[0] == 0
    assert read_metadata(back) == read_metadata(cell_model)

    torch.save({"model": safetensors.torch.load_file(cell_model)}, tmp_path / "plain.pth")
    plain = ("export", tmp_path / "plain.pth", "--output", tmp_path / "plain.safetensors")
    assert "--config" in run_cli(*plain)[2]
    assert "5 different" in run_cli(*plain, "--config", tmp_path / "m.yaml", "--classes", "a")[2]
    assert run_cli(*plain, "--config", tmp_path / "m.yaml", "--classes", "a,b,c,d,e")[0] == 0
    again = Detector.load(tmp_path / "plain.safetensors", "cpu")(path, all_candidates=True)
    np.testing.assert_allclose(again.boxes, actual.boxes, atol=1e-3)


def test_lazy_model_exports_and_fine_tunes(
    run_cli, substation_dataset_directory, cell_dataset_directory, tmp_path
):
    adapter = load_small_config("lean/mask_rcnn_R_18.py", tmp_path / "run")
    model = train(
        build_training_job(adapter, load_small_dataset(substation_dataset_directory))
    ).model
    assert run_cli("export", model, "--output", tmp_path / "m.pth")[0] == 0
    cfg = LazyConfig.load(str(tmp_path / "m.yaml"))
    stock = instantiate(cfg.model)
    DetectionCheckpointer(stock).load(str(tmp_path / cfg.train.init_checkpoint))
    torch.testing.assert_close(dict(stock.state_dict()), safetensors.torch.load_file(model))

    options = ("--weights", model, "--iterations", 1, "--output", tmp_path / "tuned")
    status, _, log = run_cli("train", cell_dataset_directory, *options)
    assert status == 0, log
    tuned = read_metadata(tmp_path / "tuned/model.safetensors")
    assert (len(tuned.class_names), tuned.has_masks) == (5, False)


def test_load_weights_matches_class_rows_by_name(cell_model):
    info = read_metadata(cell_model)
    adapter = restore_config(info.config)
    adapter.set_class_count(3)
    model = adapter.build_model()
    load_weights(model, str(cell_model), ["Out", "new", "F2"])
    trained = safetensors.torch.load_file(cell_model)["roi_heads.box_predictor.cls_score.weight"]
    rows = [info.class_names.index("Out"), info.class_names.index("F2"), -1]
    assert model.roi_heads.box_predictor.cls_score.weight[[0, 2, 3]].equal(trained[rows])


def test_fine_tuning_on_other_classes_keeps_backbone(
    run_cli, cell_model, substation_dataset_directory, tmp_path
):
    options = ("--weights", cell_model, "--iterations", 1, "--output", tmp_path)
    assert run_cli("train", substation_dataset_directory, *options)[0] == 0
    assert read_metadata(tmp_path / "model.safetensors").class_names[0] == "circuit_breaker"
    key = "backbone.bottom_up.res4.1.conv2.weight"
    before, after = (
        safetensors.torch.load_file(path)[key]
        for path in (cell_model, tmp_path / "model.safetensors")
    )
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)


def test_detector_load_rejects_invalid_files(cell_model, tmp_path):
    path, tensors = tmp_path / "model.safetensors", {"weight": torch.zeros(1)}
    description = read_metadata(cell_model).model_dump(mode="json")
    for metadata, message in (
        (None, "no detector"),
        ({"plate_det2": "{"}, "damaged"),
        ({"plate_det2": json.dumps({**description, "format_version": 99})}, "newer"),
        ({"plate_det2": json.dumps(description)}, "do not match"),
    ):
        safetensors.torch.save_file(tensors, path, metadata)
        with pytest.raises(InputError, match=message):
            Detector.load(path)
    path.write_bytes(cell_model.read_bytes()[:100_000])
    with pytest.raises(InputError, match="not a valid"):
        Detector.load(path)
