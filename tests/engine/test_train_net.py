"""`plate-det2 train-net`: its outputs, its options and Detectron2's keys."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from detectron2.data import DatasetCatalog, MetadataCatalog

from plate_det2 import Detector
from plate_det2.checkpoint.metadata import read_metadata
from plate_det2.engine.trainer import PlateTrainer
from tests.helpers.configs import FAST, LEAN, PAPER_MODELS
from tests.helpers.detectron2_configs import TINY_RESNET

FAST_LAZY = "fast/faster_rcnn_slim.py"
RPN = "model.proposal_generator"
BASELINE = "electrolyzer/baseline_R_50_FPN.yaml"


def read_metric_rows():
    return [json.loads(line) for line in Path("run/metrics.json").read_text().splitlines()]


def get_copypaste_lines(stdout):
    return re.findall(r"copypaste: .*", stdout)


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_paper_config_trains_and_evaluates(train_net, datasets, name):
    stdout, stderr = train_net(f"{name}.yaml", *TINY_RESNET)
    assert "on the CPU" in stderr
    assert ("copypaste: Task: segm" in stdout) == name.startswith("power_equipment")

    detector = Detector.load("run")
    path = next(datasets.glob(f"{name.split('/')[0]}/test/*"))
    assert len(detector(path, all_candidates=True)) > 0
    assert detector.info.training.iterations == 2
    if "improved" in name:  # The cells are vertical, so their plates are horizontal.
        generator = detector.backend.model.proposal_generator.anchor_generator
        anchors = next(iter(generator.cell_anchors))
        assert (anchors[:, 2] / anchors[:, 3]).tolist() == pytest.approx([8, 4])


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        (FAST, ["SOLVER.MAX_ITER", "4", "SOLVER.CHECKPOINT_PERIOD", "2"]),
        (FAST_LAZY, ["train.max_iter=4", "train.checkpointer.period=2"]),
    ],
)
def test_train_net_writes_detectron2_outputs(train_net, config, overrides):
    assert "no trained model" in train_net(config, flags=["--eval-only"], status=2)[1]
    Path("run").mkdir()
    Path("run/log.txt").write_text("from tee\n")
    stdout, _ = train_net(config, *overrides)
    assert {path.name for path in Path("run").iterdir()} >= {
        *("config.yaml", "model.safetensors", "model_0000001.pth", "model_0000003.pth"),
    }
    assert Path("run/last_checkpoint").read_text() == "model_final.pth"
    assert json.loads(Path("run/inference/coco_instances_results.json").read_text())
    assert read_metric_rows()[-1].keys() >= {"bbox/AP", "bbox/APs", "iteration"}
    log = Path("run/log.txt").read_text()
    assert log.startswith("from tee") and "Training on the CPU" in log
    assert "copypaste: AP,AP50,AP75,APs,APm,APl" in log
    assert "Average Recall" in stdout

    evaluation, _ = train_net(config, flags=["--eval-only"])
    assert get_copypaste_lines(evaluation) == get_copypaste_lines(stdout) != []


def test_eval_only_with_resume_uses_checkpoint_and_not_starting_weights(train_net):
    train_net(FAST, "SEED", "1", "OUTPUT_DIR", "start")
    overrides = ("MODEL.WEIGHTS", "start/model_final.pth", "SOLVER.BASE_LR", "0.002")
    results_path, results = Path("run/inference/coco_instances_results.json"), []
    for flags in ([], ["--eval-only"], ["--eval-only", "--resume"]):
        _, stderr = train_net(FAST, *overrides, "SOLVER.WARMUP_ITERS", "0", flags=flags)
        results.append(json.loads(results_path.read_text())[0]["score"])
    assert results[0] == pytest.approx(results[2], rel=1e-4) != results[1]
    assert "Evaluating the weights run/model_final.pth" in stderr


def test_model_final_has_last_weights_while_best_model_is_earlier(train_net, monkeypatch):
    ap_values = iter([50.0, 1.0])
    monkeypatch.setattr(
        "plate_det2.evaluation.metrics.DetectionMetrics.get_summary",
        lambda self: {"AP": next(ap_values)},
    )
    train_net(FAST, "TEST.EVAL_PERIOD", "1")
    assert read_metadata(Path("run/model.safetensors")).training.iterations == 1
    assert torch.load("run/model_final.pth")["iteration"] == 1


def test_empty_test_datasets_hold_nothing_out(train_net):
    train_net(FAST, "DATASETS.TEST", "()")
    metadata = read_metadata(Path("run/model.safetensors"))
    assert metadata.training.images == len(DatasetCatalog.get("electrolyzer_train"))
    assert (metadata.training.iterations, metadata.metrics) == (2, {})


def test_resume_with_larger_max_iter_equals_one_longer_run(train_net):
    schedule = ("SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR", "SOLVER.WARMUP_ITERS", "0")
    train_net(FAST, *schedule, "SOLVER.MAX_ITER", "4", "OUTPUT_DIR", "long")
    train_net(FAST, *schedule)
    _, stderr = train_net(FAST, *schedule, "SOLVER.MAX_ITER", "4", flags=["--resume"])
    assert "Resuming at step 2" in stderr
    actual, expected = (torch.load(f"{name}/model_final.pth")["model"] for name in ("run", "long"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_corrected_config_runs_after_crash_at_first_step(train_net):
    train_net(FAST, "MODEL.PIXEL_STD", "[0.0, 0.0, 0.0]", status=1)
    train_net(FAST)


def test_negative_seed_is_random_and_recorded(train_net):
    seeds = set()
    for name in "ab":
        train_net(FAST, "SEED", "-1", "OUTPUT_DIR", name, "DATASETS.TEST", "()")
        seeds.add(seed := read_metadata(Path(name, "model.safetensors")).training.seed)
        assert yaml.safe_load(Path(name, "config.yaml").read_text())["SEED"] == seed
    assert len(seeds) == 2


@pytest.mark.parametrize(("expected_ap", "status"), [(0, 0), (90, 1)])
def test_expected_results_decide_exit_status(train_net, expected_ap, status):
    train_net(FAST, "TEST.EXPECTED_RESULTS", f"[['bbox', 'AP', {expected_ap}, 5]]", status=status)


def test_trainer_keys_take_effect(train_net, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    trainers = []
    monkeypatch.setattr(PlateTrainer, "before_step", lambda trainer: trainers.append(trainer))
    overrides = (
        "VIS_PERIOD 1 CUDNN_BENCHMARK True SOLVER.REFERENCE_WORLD_SIZE 2 INPUT.MIN_SIZE_TEST 0"
    )
    train_net(FAST, *overrides.split())
    assert torch.backends.cudnn.benchmark
    assert len(trainers) == 4  # half of the batch, for twice the iterations
    (events_path,) = Path("run/tensorboard").iterdir()
    assert b"GT bounding boxes" in events_path.read_bytes()
    pixels = np.zeros((50, 70), np.uint8)
    resize_spec = read_metadata(Path("run/model.safetensors")).framing
    assert resize_spec.get_transform(70, 50).apply_image(pixels) is pixels


def test_options_register_directory_and_coco_file(train_net, datasets):
    directory = datasets / "electrolyzer"
    flags = ["--register-dataset", "plant", directory]
    flags += ["--register-coco", "custom", directory / "train.json", directory / "train"]
    names = ("DATASETS.TRAIN", "['custom']", "DATASETS.TEST", "['plant_val', 'plant_test']")
    _, stderr = train_net(FAST, *names, flags=flags)
    assert "Evaluated on plant_test" in stderr
    assert Path("run/inference/plant_val/coco_instances_results.json").is_file()


def test_catalog_has_classes_before_dataset_is_read(catalog):
    names = MetadataCatalog.get("power_equipment_train").thing_classes
    assert names == ["circuit_breaker", "disconnecting_switch"]
    records = DatasetCatalog.get("power_equipment_train")
    assert Path(records[0]["file_name"]).is_file()
    assert {item["category_id"] for record in records for item in record["annotations"]} == {0, 1}


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (FAST, "MODEL.WEIGHTS absent.pth", "no model file absent.pth"),
        (FAST, "MODEL.WEIGHTS other.pth", "do not fit"),
        (FAST, "SOLVER.BASE_RL 1", "BASE_RL"),
        (FAST, "SOLVER.OPTIMIZER Lion", "SGD, Adam, AdamW"),
        (FAST, "SOLVER.NESTEROV True", "NESTEROV"),
        (FAST, "MODEL.ROI_HEADS.NUM_CLASSES 80", "80 classes and the data has 5"),
        (FAST, "DATASETS.TRAIN ['absent']", "registered as absent"),
        (FAST, "MODEL.KEYPOINT_ON True", "MODEL.KEYPOINT_ON"),
        (FAST, "INPUT.FORMAT L", "INPUT.FORMAT"),
        (FAST, "MODEL.PROPOSAL_GENERATOR.NAME PrecomputedProposals", "PrecomputedProposals"),
        (FAST, "MODEL.RPN.IOU_THRESHOLDS [0.2,0.6]", "MODEL.RPN.IOU_THRESHOLDS"),
        (FAST, "MODEL.ROI_HEADS.NMS_THRESH_TEST 0.3", "NMS_THRESH_TEST"),
        (FAST, "MODEL.ANCHOR_GENERATOR.SIZES [[8]]", "ANCHOR_GENERATOR.SIZES"),
        (FAST, "MODEL.RESNETS.DEPTH 34", "RESNETS.DEPTH"),
        (FAST_LAZY, "model.proposal_generator.positive_fraction=0.2", "positive_fraction"),
        (FAST_LAZY, "dataloader.test.mapper.image_format=BGR", "image_format"),
        (BASELINE, "MODEL.GAUSSIAN_NMS.DETECTIONS True", "GAUSSIAN_NMS.DETECTIONS"),
        (BASELINE, "MODEL.GAUSSIAN_NMS.SIGMA 0.3", "GAUSSIAN_NMS.SIGMA"),
        (BASELINE, "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE g2iou", "PlateROIHeads"),
        (BASELINE, "MODEL.ROI_HEADS.NAME PlateROIHeads MODEL.G2IOU.SCALE_WEIGHT 2.0", "G2IOU"),
        (FAST_LAZY, f"{RPN}.scale_weight=2 {RPN}.box_reg_loss_type=giou", "scale_weight"),
        (LEAN, "MODEL.RPN.NMS_THRESH 0.5", "MODEL.RPN.NMS_THRESH"),
    ],
)
def test_invalid_setting_gives_one_message_before_training(train_net, config, overrides, message):
    torch.save({"weight": torch.zeros(3)}, "other.pth")
    tiny = TINY_RESNET if config == BASELINE else []
    _, stderr = train_net(config, *tiny, *overrides.split(), status=2)
    assert message in stderr.splitlines()[-1]
    assert not Path("run").exists()


def test_yaml_outside_repository_inherits_shipped_config(train_net, tmp_path):
    path = tmp_path / "experiment.yaml"
    path.write_text(
        f"_BASE_: plate-det2://{BASELINE}\nMODEL: {{GAUSSIAN_NMS: {{PROPOSALS: True}}}}"
    )
    assert "GAUSSIAN_NMS.PROPOSALS" in train_net(path, *TINY_RESNET, status=2)[1]
    train_net(path, *TINY_RESNET, "MODEL.PROPOSAL_GENERATOR.NAME", "PlateRPN")
