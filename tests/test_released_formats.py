"""Files that commit 00b4b0f wrote open with the same results. See fixtures/README.md."""

import json
import runpy
import shutil
import sys
from functools import reduce
from operator import getitem
from pathlib import Path
from zipfile import ZipFile

import pytest
import safetensors.torch
import torch
import yaml
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetCatalog
from detectron2.modeling import ROI_HEADS_REGISTRY, build_model
from safetensors import safe_open

from plate_det2 import Detector, InputError, add_plate_config
from plate_det2.data import register_dataset
from plate_det2.datasets import load_dataset
from plate_det2.modeling import PlateROIHeads
from tests import released
from tests.released import DATASETS, FIXTURES, read_json, run_command

EXPECTED = read_json(FIXTURES / "results.json")
MODELS = FIXTURES / "models"
parametrize_style = pytest.mark.parametrize("style", DATASETS)


@pytest.fixture(autouse=True)
def disable_onednn(monkeypatch):
    """With oneDNN, training a model with so few channels corrupts the heap."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def read_metadata(path):
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["plate_det2"])


def set_nested_value(values, dotted_key, value):
    *parents, key = dotted_key.split(".")
    reduce(getitem, parents, values)[key] = value


def write_modified_model(style, directory, changes):
    source, path = MODELS / f"{style}.safetensors", directory / "modified.safetensors"
    metadata = read_metadata(source)
    for dotted_key, value in changes.items():
        set_nested_value(metadata, dotted_key, value)
    tensors = safetensors.torch.load_file(source)
    safetensors.torch.save_file(tensors, path, {"plate_det2": json.dumps(metadata)})
    return path


def assert_released_detections(model_path, style):
    actual = released.collect_detections(model_path, style)
    for name, expected in EXPECTED["detections"][style].items():
        assert actual[name]["labels"] == expected["labels"]
        assert actual[name]["boxes"] == pytest.approx(expected["boxes"], abs=0.05)
        assert actual[name]["scores"] == pytest.approx(expected["scores"], abs=2e-4)
        assert actual[name]["mask_areas"] == pytest.approx(expected["mask_areas"], rel=0.02, abs=3)


def assert_contains(actual, expected, tolerance=0.0):
    """Compare JSON values. `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, tolerance)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item, tolerance)
    else:
        assert actual == pytest.approx(expected, abs=tolerance)


def parse_cell(text):
    try:
        return float(text)
    except ValueError:
        return text


@pytest.mark.parametrize("name", ["yacs.safetensors", "lazy.safetensors", "lazy.onnx"])
def test_models_give_the_released_detections(name):
    assert_released_detections(MODELS / name, Path(name).stem)


@parametrize_style
def test_pth_converts_back_with_all_its_metadata(style, tmp_path):
    path = tmp_path / "model.safetensors"
    run_command("export", MODELS / f"{style}.pth", "--output", path)
    assert_contains(read_metadata(path), read_metadata(MODELS / f"{style}.safetensors"))
    assert_released_detections(path, style)


@parametrize_style
def test_exported_yaml_builds_a_model_that_fits_its_pth(style):
    if style == "yacs":
        add_plate_config(cfg := get_cfg())
        cfg.merge_from_file(str(MODELS / "yacs.yaml"))
        model = build_model(cfg)
    else:
        model = instantiate(LazyConfig.load(str(MODELS / "lazy.yaml")).model)
    weights = torch.load(MODELS / f"{style}.pth", weights_only=True)["model"]
    result = model.load_state_dict(weights, strict=False)
    assert all("num_batches" in key for key in result.missing_keys + result.unexpected_keys)


@pytest.mark.parametrize(
    ("style", "dotted_key", "value"),
    [
        ("yacs", "threshold", 0.99),
        ("lazy", "verdict_iou", 0.5),
        ("yacs", "scaling.adds_relief", False),
        ("yacs", "framing.stretch", False),
        ("yacs", "framing.pose", "standing"),
        ("yacs", "config.values.MODEL.ROI_BOX_HEAD.CONTEXT", 0.0),
        ("yacs", "config.values.MODEL.ROI_BOX_HEAD.SECOND_LOOK", False),
        ("yacs", "config.values.MODEL.ROI_HEADS.OBJECTNESS_SHARE", 0.0),
        ("yacs", "config.values.MODEL.GAUSSIAN_NMS.PROPOSALS", True),
        ("yacs", "config.values.MODEL.GAUSSIAN_NMS.LOWER", 0.4),
        ("yacs", "config.values.MODEL.GAUSSIAN_NMS.SIGMA", 0.65),
        ("lazy", "config.values.model.roi_heads.box_context", 0.0),
        ("lazy", "config.values.model.roi_heads.box_predictor.objectness_share", 0.0),
        ("lazy", "config.values.model.roi_heads.box_predictor.gaussian_nms", None),
    ],
)
def test_stored_value_affects_the_detections(style, dotted_key, value, tmp_path):
    path = write_modified_model(style, tmp_path, {dotted_key: value})
    with pytest.raises(AssertionError):
        assert_released_detections(path, style)


@parametrize_style
def test_datasets_keep_their_digest_and_evaluation(style, tmp_path):
    assert load_dataset(DATASETS[style]).digest() == EXPECTED["digests"][style]
    metrics = released.collect_evaluation(style, tmp_path)
    assert_contains(metrics, EXPECTED["evaluation"][style], tolerance=0.01)


@pytest.mark.parametrize("subject", EXPECTED["inspection"])
def test_inspect_gives_the_released_rows(subject, tmp_path):
    files = released.collect_inspection(subject, tmp_path / "output")
    for name, rows in EXPECTED["inspection"][subject].items():
        for actual, expected in zip(files[name], rows, strict=True):
            actual_cells = list(map(parse_cell, actual[: len(expected)]))
            # The last digit of a rounded value may differ on another CPU.
            assert_contains(actual_cells, list(map(parse_cell, expected)), tolerance=0.11)


@pytest.mark.parametrize("changes", [{"fault_threshold": 0.9}, {"grade_rises.usual": [1, 2, 3]}])
def test_stored_value_affects_the_inspection(changes, tmp_path):
    model_path = write_modified_model("yacs", tmp_path, changes)
    arguments = released.INSPECT_ARGUMENTS["plates"][1:]
    run_command("inspect", model_path, *arguments, "--output", tmp_path / "output")
    rows = released.read_csv_rows(tmp_path / "output/findings.csv")
    expected = EXPECTED["inspection"]["plates"]["findings.csv"]
    assert sorted(row[1:4] for row in rows) != sorted(row[1:4] for row in expected)


@pytest.mark.parametrize(
    ("style", "parent"),
    [
        *(("yacs", f"{name}.") for name in ("config", "scaling", "temperature_scale", "framing")),
        *(("yacs", f"{name}.") for name in ("anchors", "grade_rises", "training")),
        ("yacs", ""),
        ("yacs", "config.values."),
        ("yacs", "config.values.MODEL.ROI_BOX_HEAD."),
        ("lazy", "config.values."),
        ("lazy", "config.values.model.roi_heads.box_predictor."),
    ],
)
def test_unknown_model_key_is_named(style, parent, tmp_path):
    with pytest.raises(InputError, match="future_key"):
        Detector.load(write_modified_model(style, tmp_path, {f"{parent}future_key": 1}))


def test_keys_of_detectron2_main_are_accepted(tmp_path):
    changes = {"config.values.SOLVER.BASE_LR_END": 0.1}
    assert_released_detections(write_modified_model("yacs", tmp_path, changes), "yacs")


def test_keys_of_third_party_heads_reach_them(tmp_path):
    received = []

    @ROI_HEADS_REGISTRY.register()
    def build_custom_heads(cfg, input_shape):
        received.append(cfg.MODEL.CUSTOM.DEPTH)
        return PlateROIHeads(cfg, input_shape)

    changes = {
        "config.values.MODEL.ROI_HEADS.NAME": "build_custom_heads",
        "config.values.MODEL.CUSTOM": {"DEPTH": 3},
    }
    assert_released_detections(write_modified_model("yacs", tmp_path, changes), "yacs")
    assert received == [3]


def extract_run(name, directory, record_changes=()):
    with ZipFile(FIXTURES / f"runs/{name}.zip") as archive:
        archive.extractall(directory)
    record = read_json(directory / "run.json")
    for dotted_key in record_changes:
        set_nested_value(record, dotted_key, record_changes[dotted_key])
    (directory / "run.json").write_text(json.dumps(record))
    return directory


def resume_run(style, run_directory, *options):
    run_command("train", DATASETS[style], "--output", run_directory, "--resume", *options)


def run_train_net(style, run_directory, monkeypatch, *overrides):
    name = f"released_{style}"
    if f"{name}_train" not in DatasetCatalog:
        register_dataset(name, DATASETS[style])
    if style == "yacs":
        options = f"""SOLVER.MINUTES 0.0 SOLVER.MAX_ITER 20 TEST.EVAL_PERIOD 8
            DATASETS.TRAIN ('{name}_train',) DATASETS.TEST ('{name}_val',)""".split()
        options += ["OUTPUT_DIR", str(run_directory)]
    else:
        options = f"""train.minutes=0.0 train.max_iter=20 train.eval_period=8
            train.train_sets=[{name}_train] train.test_sets=[{name}_val]""".split()
        options += [f"train.output_dir={run_directory}"]
    (config_path,) = (FIXTURES / "configs").glob(f"{style}.*")
    arguments = ["--config-file", str(config_path), "--resume", *options, *overrides]
    monkeypatch.setattr(sys, "argv", ["train_net.py", *arguments])
    runpy.run_path(str(Path(__file__).parents[1] / "tools/train_net.py"))["main"]()


@parametrize_style
def test_train_resumes_without_the_planner_or_the_starting_weights(style, tmp_path, capsys):
    changes = {"request.config": "auto", "identity.weights": "deleted.safetensors"}
    extract_run(f"train_{style}", tmp_path, changes)
    checkpoint = torch.load(tmp_path / "checkpoint.pth", weights_only=True)
    # The last validation then replaces the model, whatever its score.
    model_path = tmp_path / "model.safetensors"
    before = read_metadata(model_path) | {"simulated_only": False}
    before["metrics"] = dict.fromkeys(before["metrics"], 0.0)
    tensors = {key: t.clone() for key, t in safetensors.torch.load_file(model_path).items()}
    safetensors.torch.save_file(tensors, model_path, {"plate_det2": json.dumps(before)})

    resume_run(style, tmp_path)
    assert "Resuming at step 416" in capsys.readouterr().err
    after = read_metadata(model_path)
    assert after["training"]["iterations"] == 420
    assert_contains(after, {key: before[key] for key in ("config", "scaling", "simulated_only")})
    averaged = checkpoint["hooks"]["WeightAverage"]["model"]
    key = "roi_heads.box_head.fc1.weight"
    actual = safetensors.torch.load_file(model_path)[key]
    torch.testing.assert_close(actual, averaged[key], atol=0.02, rtol=0)


@parametrize_style
def test_train_net_resumes_although_keys_were_added(style, tmp_path, monkeypatch, capsys):
    record = read_json(extract_run(f"train_net_{style}", tmp_path) / "run.json")
    identity, overrides = record["identity"], []
    del identity["clip_norm"]
    if style == "yacs":
        del identity["MODEL"]["G2IOU"], identity["SOLVER"]["CLIP_NORM"]
    else:
        del identity["train"]["clip_norm"]
        overrides = ["model.roi_heads.second_look=False"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    run_train_net(style, tmp_path, monkeypatch, *overrides)
    assert "Resuming at step 17" in capsys.readouterr().err
    assert read_json(tmp_path / "run.json")["finished"]


@pytest.mark.parametrize(
    ("style", "overrides"),
    [("yacs", ["SOLVER.MOMENTUM", "0.5"]), ("lazy", ["model.roi_heads.second_look=True"])],
)
def test_train_net_rejects_a_newly_overridden_key(style, overrides, tmp_path, monkeypatch):
    extract_run(f"train_net_{style}", tmp_path)
    with pytest.raises(InputError, match=r"MOMENTUM|second_look"):
        run_train_net(style, tmp_path, monkeypatch, *overrides)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--seed", 5, "seed was 4"),
        ("--iterations", 200, "max_iter was 420"),
        ("--weights", "resnet18", "weights was"),
        ("--config", "fast", "--config was"),
    ],
)
def test_resume_rejects_a_changed_option(option, value, message, tmp_path):
    with pytest.raises(InputError, match=message):
        resume_run("yacs", extract_run("train_yacs", tmp_path), option, value)


def test_resume_rejects_an_edited_config_file(tmp_path):
    config = yaml.safe_load((FIXTURES / "configs/yacs.yaml").read_text())
    config["SOLVER"]["BASE_LR"] = 0.5
    (path := tmp_path / "edited.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match="BASE_LR was"):
        resume_run("yacs", extract_run("train_yacs", tmp_path / "run"), "--config", path)


def test_resume_rejects_changed_labels(tmp_path):
    data = shutil.copytree(DATASETS["yacs"], tmp_path / "data")
    labels = read_json(data / "train.json")
    labels["annotations"][0]["bbox"][1] += 1
    (data / "train.json").write_text(json.dumps(labels))
    run_directory = extract_run("train_yacs", tmp_path / "run")
    with pytest.raises(InputError, match="digest of the labels"):
        run_command("train", data, "--output", run_directory, "--resume")


@pytest.mark.parametrize(
    "parent", ["", "schedule.", "rounds.", "hooks.", "hooks.WeightAverage.", "hooks.Validation."]
)
def test_unknown_checkpoint_key_is_named(parent, tmp_path):
    path = extract_run("train_yacs", tmp_path) / "checkpoint.pth"
    state = torch.load(path, weights_only=True)
    set_nested_value(state, f"{parent}future_key", 1)
    torch.save(state, path)
    with pytest.raises(InputError, match="future_key"):
        resume_run("yacs", tmp_path)
