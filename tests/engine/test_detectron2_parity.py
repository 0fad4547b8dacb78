"""Detectron2's configs in our trainer, and our configs and files in Detectron2's tools."""

import json
import re
import runpy
from pathlib import Path

import cv2
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer, default_argument_parser
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model

from plate_det2 import Detector, InputError, model_zoo
from plate_det2.engine.defaults import PlateDefaultTrainer
from plate_det2.modeling import Muon
from tests.helpers.configs import FAST, LEAN, PAPER_MODELS, get_small_overrides, load_small_config
from tests.helpers.detectron2_configs import TINY_RESNET, find_stock_config, find_stock_script

FASTER = "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"
STOCK_DATA = """
    DATASETS.TRAIN ('power_equipment_train',) DATASETS.TEST ('power_equipment_val',)
    MODEL.ROI_HEADS.NUM_CLASSES 2
""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        (FASTER, []),
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", ["INPUT.CROP.ENABLED", "True"]),
        ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", ["INPUT.MASK_FORMAT", "bitmask"]),
        ("Misc/mask_rcnn_R_50_FPN_3x_gn.yaml", ["MODEL.RESNETS.NORM", "GN"]),
    ],
)
def test_stock_yaml_config_trains_and_evaluates(train_net, run_cli, name, overrides):
    widths = ["MODEL.RESNETS.STEM_OUT_CHANNELS", "32", "MODEL.RESNETS.WIDTH_PER_GROUP", "32"]
    options = [*TINY_RESNET, *(widths if "_gn" in name else []), *STOCK_DATA, *overrides]
    stdout, stderr = train_net(
        find_stock_config(name), *options, "SEED", "0", "MODEL.ROI_MASK_HEAD.CONV_DIM", "32"
    )
    assert ("copypaste: Task: segm" in stdout) == ("mask" in name)
    assert ("cannot be exported to ONNX" in stderr) == ("cascade" in name)
    if "cascade" in name:
        status, _, stderr = run_cli("export", "run", "--output", "model.onnx")
        assert status == 2 and "CascadeROIHeads" in stderr


def test_stock_lazy_cascade_config_trains_and_its_model_opens(catalog, run_cli, datasets):
    common = find_stock_config("common/train.py").parent
    Path("cascade.py").write_text(f"""
from detectron2.config import LazyConfig
model = LazyConfig.load("{common}/models/cascade_rcnn.py", "model")
dataloader = LazyConfig.load("{common}/data/coco.py", "dataloader")
optimizer = LazyConfig.load("{common}/optim.py", "SGD")
lr_multiplier = LazyConfig.load("{common}/coco_schedule.py", "lr_multiplier_1x")
train = LazyConfig.load("{common}/train.py", "train")
train.seed = 0
""")
    overrides = """
        train.device=cpu train.max_iter=1 train.output_dir=run train.checkpointer.period=0
        dataloader.train.dataset.names=power_equipment_train dataloader.train.total_batch_size=1
        dataloader.test.dataset.names=power_equipment_val model.roi_heads.num_classes=2
        dataloader.train.mapper.augmentations.0.short_edge_length=(48,64)
        dataloader.test.mapper.augmentations.0.short_edge_length=64
        model.backbone.bottom_up.stages.norm=BN model.roi_heads.batch_size_per_image=8
        model.proposal_generator.post_nms_topk=[20,3]
    """
    status, stdout, stderr = run_cli("train-net", "--config-file", "cascade.py", *overrides.split())
    assert status == 0, stderr
    assert "copypaste: Task: bbox" in stdout
    path = next(datasets.glob("power_equipment/test/*"))
    assert len(Detector.load("run")(path, all_candidates=True)) > 0


@pytest.mark.parametrize(
    "schedule",
    [
        "SOLVER.WARMUP_ITERS 4 SOLVER.STEPS (3,5) SOLVER.WARMUP_FACTOR 0.2",
        "SOLVER.WARMUP_ITERS 2 SOLVER.WARMUP_METHOD constant "
        "SOLVER.LR_SCHEDULER_NAME WarmupCosineLR",
        "",
    ],
)
def test_learning_rate_equals_default_trainers(train_net, monkeypatch, schedule):
    actual = []
    monkeypatch.setattr(
        "plate_det2.engine.steps.StaticStep.run",
        lambda step, batch: actual.append(step.optimizer.param_groups[0]["lr"]) or {"loss": 1.0},
    )
    overrides = [*schedule.split(), "SOLVER.MAX_ITER", "7", "SOLVER.BASE_LR", "0.02"]
    train_net(
        find_stock_config(FASTER), *TINY_RESNET, *STOCK_DATA, *overrides, "DATASETS.TEST", "()"
    )

    cfg = get_cfg()
    cfg.merge_from_file(str(find_stock_config(FASTER)))
    cfg.merge_from_list(overrides)
    optimizer = DefaultTrainer.build_optimizer(cfg, torch.nn.Linear(1, 1))
    scheduler, expected = DefaultTrainer.build_lr_scheduler(cfg, optimizer), []
    for _ in range(7):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    assert actual == pytest.approx(expected, rel=1e-12)


def test_evaluation_equals_coco_evaluators(catalog, run_cli, substation_dataset_directory):
    directory = substation_dataset_directory
    overrides = ["DATASETS.TEST", "('plant_val',)", "OUTPUT_DIR", "run", "MODEL.DEVICE", "cpu"]
    overrides += ["MODEL.WEIGHTS", "simulated-substation", "INPUT.MIN_SIZE_TEST", "200"]
    arguments = [
        "--config-file",
        "lean/mask_rcnn_R_18.yaml",
        "--register-dataset",
        "plant",
        directory,
    ]
    status, stdout, stderr = run_cli("train-net", *arguments, "--eval-only", *overrides)
    assert status == 0, stderr
    rows = re.findall(r"copypaste: ([\d.].*)", stdout)

    register_coco_instances("reference", {}, str(directory / "val.json"), str(directory / "val"))
    cfg = model_zoo.get_config("lean/mask_rcnn_R_18.yaml", trained=True)
    cfg.merge_from_list(
        ["MODEL.DEVICE", "cpu", "INPUT.MIN_SIZE_TEST", 200, "DATALOADER.NUM_WORKERS", 0]
    )
    DetectionCheckpointer(model := build_model(cfg)).load(cfg.MODEL.WEIGHTS)
    loader = build_detection_test_loader(cfg, "reference")
    expected = inference_on_dataset(model, loader, COCOEvaluator("reference", use_fast_impl=False))
    assert expected["segm"]["AP"] > 10
    for row, task in zip(rows, ("bbox", "segm"), strict=True):
        expected_values = [expected[task][name] for name in ("AP", "AP50", "AP75")]
        assert list(map(float, row.split(",")[:3])) == pytest.approx(expected_values, abs=0.01)


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_lazyconfig_train_net_trains_and_evaluates_paper_config(catalog, monkeypatch, name):
    monkeypatch.setattr("detectron2.engine.default_setup", lambda cfg, args: Path("run").mkdir())
    monkeypatch.setattr(DetectionCheckpointer, "save", lambda *args, **kwargs: None)
    overrides = [item for item in get_small_overrides(f"{name}.py") if not item.endswith("=")]
    overrides += ["train.init_checkpoint=''", "train.output_dir=run", "train.max_iter=1"]
    overrides += ["dataloader.train.num_workers=0", "dataloader.test.num_workers=0"]
    overrides += ["model.backbone.out_channels=16", "model.roi_heads.box_head.fc_dims=[16,16]"]
    arguments = ["--config-file", model_zoo.get_config_file(f"{name}.py"), *overrides]
    script = runpy.run_path(str(find_stock_script("lazyconfig_train_net.py")))
    script["main"](default_argument_parser().parse_args(arguments))
    rows = [json.loads(line) for line in Path("run/metrics.json").read_text().splitlines()]
    keys = {key for row in rows for key in row}
    assert keys >= {"total_loss", "segm/AP" if name.startswith("power_equipment") else "bbox/AP"}


def test_default_predictor_runs_trained_zoo_config(cell_dataset_directory):
    cfg = model_zoo.get_config(LEAN, trained=True)
    cfg.MODEL.DEVICE = "cpu"
    path = next((cell_dataset_directory / "test").iterdir())
    instances = DefaultPredictor(cfg)(cv2.imread(str(path)))["instances"]
    expected = Detector.load("simulated-cells", "cpu")(path, all_candidates=True)
    assert instances.scores[0] == pytest.approx(expected.scores[0], abs=0.02)


def test_default_trainer_subclass_trains_resumes_and_evaluates(catalog, train_net):
    train_net(FAST, "OUTPUT_DIR", "start", "DATASETS.TEST", "()")
    overrides = ["MODEL.WEIGHTS", "start/model.safetensors", "DATALOADER.NUM_WORKERS", "0"]
    cfg = load_small_config(FAST, None, *overrides, "OUTPUT_DIR", "run").config
    Path("run").mkdir()
    trainer = PlateDefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    start = torch.load("start/model_final.pth")["model"]
    assert trainer.model.roi_heads.box_head.fc1.weight.equal(start["roi_heads.box_head.fc1.weight"])
    trainer.train()
    assert type(trainer.optimizer) is Muon
    assert "bbox/AP" in Path("run/metrics.json").read_text()

    resumed = PlateDefaultTrainer(cfg)
    resumed.resume_or_load()
    assert resumed.start_iter == 2
    assert len(resumed.optimizer.state) == len(trainer.optimizer.state) > 0
    cfg.SOLVER.ROUNDS = 2
    with pytest.raises(InputError, match="ROUNDS"):
        PlateDefaultTrainer(cfg)


def test_stock_model_exports_for_detectron2_alone(train_net, run_cli, tmp_path):
    train_net("electrolyzer/baseline_R_50_FPN.yaml", *TINY_RESNET, "DATASETS.TEST", "()")
    assert run_cli("export", "run", "--output", tmp_path / "m.pth")[0] == 0
    assert all(
        str(tmp_path).encode() not in Path(name).read_bytes() for name in ("m.pth", "m.yaml")
    )
    cfg = get_cfg()  # Without `add_plate_config`, a key of ours raises here.
    cfg.merge_from_file("m.yaml")
    cfg.MODEL.DEVICE = "cpu"
    weights = DefaultPredictor(cfg).model.state_dict()
    torch.testing.assert_close(dict(weights), dict(torch.load("run/model_final.pth")["model"]))
