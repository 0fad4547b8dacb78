import json

import pytest
import torch
from detectron2.utils.events import EventStorage

from plate_det2 import model_zoo
from plate_det2.checkpoint.metadata import FittedAnchors, StoredConfig, read_metadata
from plate_det2.config import (
    build_stored_model,
    load_config,
    restore_config,
)
from plate_det2.data.augmentation import split_fixed_resize
from plate_det2.engine.run_identity import check_identity
from plate_det2.errors import InputError
from plate_det2.modeling.recipes import allow_target
from plate_det2.structures.resize import ResizeSpec
from tests.helpers.configs import LEAN, MODELS, PAPER_MODELS, batch, load_small_config
from tests.released import FIXTURES

LAZY_LEAN = "lean/faster_rcnn_R_18.py"


def load_shipped_config(config, *overrides):
    return load_config(model_zoo.CONFIGS / config, overrides)


def compute_outputs(model):
    torch.manual_seed(0)
    with EventStorage(), torch.no_grad():
        losses = model.train()(batch())
        instances = model.eval()(batch(1))[0]["instances"]
    masks = instances.pred_masks if instances.has("pred_masks") else None
    return losses, instances.pred_boxes.tensor, instances.scores, instances.pred_classes, masks


def describe_optimizer(adapter, model):
    optimizer = adapter.build_optimizer(model)
    groups = [{**g, "params": sum(p.numel() for p in g["params"])} for g in optimizer.param_groups]
    return type(optimizer), json.dumps(groups, sort_keys=True)


@pytest.mark.parametrize("name", MODELS)
def test_yaml_and_lazy_configs_are_equivalent(name):
    yacs, lazy = load_shipped_config(f"{name}.yaml"), load_shipped_config(f"{name}.py")
    # A paper's LazyConfig enables AMP only with a GPU, as Detectron2's script requires.
    excluded = {"device", "max_checkpoint_count", *(["amp"] if name in PAPER_MODELS else [])}
    assert lazy.options.model_dump(exclude=excluded) == yacs.options.model_dump(exclude=excluded)
    assert lazy.get_resize_spec() == yacs.get_resize_spec()
    multipliers = [adapter.build_lr_multiplier() for adapter in (lazy, yacs)]
    for progress in (0, 0.003, 0.5, 0.99):
        assert multipliers[0](progress) == pytest.approx(multipliers[1](progress))
    splits = [split_fixed_resize(adapter.build_augmentations()) for adapter in (lazy, yacs)]
    assert splits[0][0] == splits[1][0] == yacs.get_resize_spec()
    steps = [[(type(step), vars(step)) for step in augmentations] for _, augmentations in splits]
    assert steps[0] == steps[1]
    yacs.check_supported(), lazy.check_supported()

    torch.manual_seed(0)
    adapters = [load_small_config(f"{name}.{style}") for style in ("yaml", "py")]
    first, second = (adapter.build_model() for adapter in adapters)
    adapters[0].check_model(first), adapters[1].check_model(second)
    second.load_state_dict(first.state_dict())
    assert describe_optimizer(yacs, first) == describe_optimizer(lazy, second)
    predictors = [item.roi_heads.box_predictor for item in (first, second)]
    assert predictors[0].test_score_thresh == predictors[1].test_score_thresh
    for predictor in predictors:  # fresh heads may score every box below it
        predictor.test_score_thresh = 0.0
    expected = compute_outputs(first)
    assert len(expected[1]) > 0
    torch.testing.assert_close(compute_outputs(second), expected)


@pytest.mark.parametrize("config", [LEAN, LAZY_LEAN, "lean/mask_rcnn_R_18.py"])
def test_stored_config_has_no_paths_and_builds_same_model(config, tmp_path):
    override = (
        [f"train.output_dir={tmp_path}"] if ".py" in config else ["OUTPUT_DIR", str(tmp_path)]
    )
    adapter = load_small_config(config, None, *override)
    adapter.set_options(weights=str(tmp_path / "weights.pth"))
    adapter.set_class_count(3)
    adapter.set_anchors(
        FittedAnchors(is_tall=True, shapes=[[[8, 40]]] * adapter.get_anchor_level_count())
    )
    text = adapter.serialize().model_dump_json()
    assert str(tmp_path) not in text

    stored = StoredConfig.model_validate_json(text)
    model, rebuilt = adapter.build_model(), build_stored_model(stored)
    rebuilt.load_state_dict(model.state_dict())
    torch.testing.assert_close(compute_outputs(rebuilt), compute_outputs(model))
    assert rebuilt.roi_heads.box_predictor.cls_score.out_features == 4
    assert describe_optimizer(restore_config(stored), model) == describe_optimizer(adapter, model)


def test_stored_config_rejects_targets_off_allow_list(tmp_path):
    marker = tmp_path / "made"
    for model in (
        {"_target_": "os.mkdir", "path": str(marker)},
        {"_target_": "FPN", "top_block": [{"_target_": "os.mkdir", "path": str(marker)}]},
        {"_target_": {"_target_": "os.mkdir", "path": str(marker)}},
        {"_target_": "BasicStem", "norm": {"_symbol_": "os.mkdir"}},
        {"_target_": "BasicStem", "norm": "${oc.env:HOME}"},
    ):
        with pytest.raises(InputError, match=r"allow-list|interpolation"):
            build_stored_model(StoredConfig(style="lazy", values={"model": model}))
    assert not marker.exists()


def test_allow_target_admits_custom_class():
    class CustomPool(torch.nn.Module):
        num_levels, in_feature = 0, "p4"

    adapter = load_small_config(LAZY_LEAN)
    adapter.config.model.backbone.top_block = {"_target_": CustomPool}
    stored = adapter.serialize()
    with pytest.raises(InputError, match="CustomPool"):
        build_stored_model(stored)
    allow_target(CustomPool)
    assert isinstance(build_stored_model(stored).backbone.top_block, CustomPool)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (LEAN, ["SOLVER.BASE_RL", "0.1"], "BASE_RL"),
        (LEAN, ["SOLVER.BASE_LR"], "pairs"),
        (LEAN, ["SOLVER.MAX_ITER", "many"], "MAX_ITER"),
        (LAZY_LEAN, ["train.max_itre=5"], "train.max_itre"),
        (LAZY_LEAN, ["model.roi_head.num_classes=5"], "model.roi_head"),
        (LAZY_LEAN, ["optimizer.lrr=5"], "optimizer.lrr"),
        (LAZY_LEAN, ["train.max_iter=many"], "max_iter"),
        (LAZY_LEAN, ["train.max_iter", "5"], "key=value"),
        (LAZY_LEAN, ["train.batch_size=2"], "now dataloader.train.total_batch_size"),
        ("lean/absent.yaml", [], "no config file"),
    ],
)
def test_load_config_rejects_invalid_overrides(config, overrides, message):
    with pytest.raises(InputError, match=message):
        load_shipped_config(config, *overrides)


def test_lazy_override_accepts_any_path_and_target_argument():
    adapter = load_shipped_config(
        LAZY_LEAN, "train.output_dir=résultats [2]: a, b", "model.proposal_generator.nms_thresh=0.6"
    )
    assert str(adapter.options.output_dir) == "résultats [2]: a, b"
    assert adapter.build_model().proposal_generator.nms_thresh == 0.6


def test_yaml_config_executes_no_code(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(f"OUTPUT_DIR: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    with pytest.raises(InputError):
        load_config(config)
    assert not (tmp_path / "made").exists()


def test_paper_configs_have_published_hyperparameters():
    cfg = model_zoo.get_config("electrolyzer/improved_R_50_FPN.yaml")
    solver, anchors = cfg.SOLVER, cfg.MODEL.ANCHOR_GENERATOR
    assert (solver.OPTIMIZER, solver.BASE_LR, solver.MOMENTUM) == ("SGD", 0.005, 0.9)
    assert (solver.WEIGHT_DECAY, solver.IMS_PER_BATCH, solver.MAX_ITER) == (0.0005, 4, 8000)
    assert (anchors.SIZES, anchors.ASPECT_RATIOS) == ([[32], [64], [128]], [[4, 8]])
    assert cfg.MODEL.RPN.IN_FEATURES == ["p3", "p4", "p5"]
    assert (cfg.INPUT.MAX_SIZE_TRAIN, cfg.MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA) == (800, 1)

    cfg = model_zoo.get_config("power_equipment/mask_rcnn_SE_R_50_FPN.yaml")
    solver, anchors = cfg.SOLVER, cfg.MODEL.ANCHOR_GENERATOR
    assert (solver.OPTIMIZER, solver.BASE_LR, solver.MOMENTUM) == ("Adam", 0.001, 0.9)
    assert (solver.IMS_PER_BATCH, solver.MAX_ITER) == (2, 75000)
    assert (anchors.SIZES, anchors.ASPECT_RATIOS) == ([[128, 256, 512]], [[1 / 3, 1, 3]])


@pytest.mark.parametrize("name", ["electrolyzer/improved_R_50_FPN", "lean/faster_rcnn_R_18"])
def test_stopped_run_of_old_lazy_schema_matches_shipped_config(name, tmp_path):
    adapter = load_shipped_config(f"{name}.py")
    values = adapter.serialize().values
    resize, *augmentations = values["dataloader"]["train"]["mapper"]["augmentations"]
    framing = {"short_side": resize["short_edge_length"], "long_side": resize["max_size"]}
    constant = {"value": 1.0, "_target_": "ConstantParamScheduler"}
    recorded = {
        **{key: values[key] for key in ("model", "optimizer")},
        "data": {"framing": framing, "augmentations": augmentations},
        "lr_multiplier": values["lr_multiplier"]["scheduler"] if "lean" in name else constant,
        "train": {"batch_size": 4, "amp": True},
        "weights": "resnet18" if "lean" in name else "resnet50",
        "max_iter": adapter.options.max_iter,
        "warmup_iters": 500,
        "amp": True,
    }
    check_identity(adapter, "digest", recorded, tmp_path)
    framing["long_side"] += 1
    with pytest.raises(InputError, match="max_size was"):
        check_identity(adapter, "digest", recorded, tmp_path)


def test_released_lazy_model_restores_in_current_schema():
    stored = read_metadata(FIXTURES / "models/lazy.safetensors").config
    adapter = restore_config(stored)
    assert (adapter.options.batch_size, adapter.options.capped_warmup_iters) == (2, 5)
    resize_spec, augmentations = split_fixed_resize(adapter.build_augmentations())
    assert (
        resize_spec == adapter.get_resize_spec() == ResizeSpec(**stored.values["data"]["framing"])
    )
    assert len(augmentations) == len(stored.values["data"]["augmentations"])
    assert restore_config(adapter.serialize()).serialize() == adapter.serialize()
