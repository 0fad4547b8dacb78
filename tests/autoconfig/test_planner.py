from pathlib import Path

import pytest
import timm
import torch

from plate_det2.autoconfig.compute_budget import estimate_compute_budget
from plate_det2.autoconfig.input_plan import plan_input
from plate_det2.autoconfig.planner import build_auto_config
from plate_det2.autoconfig.presets import PRESETS
from plate_det2.checkpoint.metadata import read_metadata
from plate_det2.config import load_config
from plate_det2.datasets import AnnotatedDataset, Annotation, ImageRecord, load_dataset
from plate_det2.engine.train import train_from_directory
from plate_det2.model_zoo import CONFIGS
from plate_det2.simulate import simulate_cells


@pytest.fixture(scope="module")
def small_dataset_directory(tmp_path_factory):
    simulate_cells(directory := tmp_path_factory.mktemp("data") / "cells", count=10, seed=1)
    return directory


def build_test_config(size, *objects, budget=1, copies=20):
    annotations = [Annotation(label, box) for label, box in objects]
    images = [ImageRecord(Path("a.png"), *size, annotations)] * copies
    return build_auto_config(
        AnnotatedDataset([label for label, _ in objects], {"train": images}), budget
    ).config


def test_auto_config_enables_masks_for_segmentations(
    cell_dataset_directory, substation_dataset_directory
):
    assert not build_auto_config(load_dataset(cell_dataset_directory), 1).config.MODEL.MASK_ON
    assert build_auto_config(load_dataset(substation_dataset_directory), 1).config.MODEL.MASK_ON


def test_input_size_grows_with_budget_up_to_image_size():
    sides = [
        build_test_config(
            (4000, 3000), ("a", (0, 0, 900, 900)), budget=budget, copies=2000
        ).INPUT.MAX_SIZE_TEST
        for budget in (1, 4)
    ]
    assert sides[0] < sides[1] < 4000
    assert (
        build_test_config((200, 100), ("a", (0, 0, 50, 50)), budget=120).INPUT.MAX_SIZE_TEST == 200
    )


def test_input_size_keeps_small_objects_visible():
    cfg = build_test_config((4000, 3000), ("a", (0, 0, 30, 30)))
    assert 30 * cfg.INPUT.MAX_SIZE_TEST / 4000 >= 7
    assert max(cfg.INPUT.JITTER.WINDOW) < cfg.INPUT.MIN_SIZE_TEST


def test_crop_size_holds_every_class():
    cfg = build_test_config((300, 300), ("small", (0, 0, 9, 9)), ("tall", (0, 0, 30, 280)))
    assert cfg.INPUT.JITTER.WINDOW[1] == 300
    assert cfg.MODEL.RPN.IN_FEATURES[0] == "p2"


@pytest.mark.parametrize(
    ("outlet", "flip"), [((500, 60, 540, 90), "none"), ((50, 60, 90, 90), "horizontal")]
)
def test_flip_is_disabled_for_classes_in_opposite_halves(outlet, flip):
    node = build_test_config((548, 155), ("In", (0, 60, 40, 90)), ("Out", outlet)).INPUT
    assert (flip, True) == (node.RANDOM_FLIP, node.VERTICAL_FLIP)


def test_fast_preset_keeps_input_size_on_large_budget():
    images = [ImageRecord(Path("a.png"), 4000, 3000, [Annotation("a", (0, 0, 900, 900))])]
    short, long = (
        build_auto_config(AnnotatedDataset(["a"], {"train": images}), e, PRESETS["fast"])
        for e in (1, 12)
    )
    assert short.get_resize_spec() == long.get_resize_spec()


def test_input_plan_is_equivalent_in_both_config_styles(cell_dataset_directory):
    plan = plan_input(load_dataset(cell_dataset_directory), 1)
    plan = plan._replace(levels=[3, 4], proposal_levels=[4], batch_size=7)
    yacs, lazy = (
        load_config(CONFIGS / f"lean/faster_rcnn_R_18.{style}") for style in ("yaml", "py")
    )
    yacs.apply_input_plan(plan)
    lazy.apply_input_plan(plan)
    assert yacs.get_resize_spec() == lazy.get_resize_spec()
    assert yacs.options.batch_size == lazy.options.batch_size == 7
    assert vars(yacs.build_augmentations()[-1]) == vars(lazy.build_augmentations()[-1])
    assert repr(yacs.build_model()) == repr(lazy.build_model())


def test_fine_tuning_keeps_fast_preset(small_dataset_directory, tmp_path):
    parent = train_from_directory(
        small_dataset_directory, tmp_path / "a", config="fast", iterations=1
    ).model
    child = train_from_directory(
        small_dataset_directory, tmp_path / "b", weights=str(parent), iterations=1
    ).model
    assert read_metadata(child).config == read_metadata(parent).config


@pytest.mark.parametrize(
    ("sizes", "zoom", "turn"),
    [
        ([(40, 40), (50, 50)], 1.15, False),
        ([(20, 20), (90, 90)], 1.8, True),
        ([(10, 40), (40, 160)], 1.8, False),
    ],
)
def test_jitter_follows_box_size_variation(sizes, zoom, turn):
    jitter = build_test_config((300, 300), *(("a", (0, 0, *size)) for size in sizes)).INPUT.JITTER
    assert (zoom, turn) == (jitter.ZOOM, jitter.TURN)


def test_auto_config_reduces_base_lr_for_small_datasets():
    few, many = ([("a", (0, 0, 50, 50))] * count for count in (5, 500))
    rates = [build_test_config((300, 300), *objects).SOLVER.BASE_LR for objects in (few, many)]
    assert rates[0] < rates[1] / 3
    assert rates[1] == build_test_config((300, 300), *few, budget=0.001).SOLVER.BASE_LR


def test_auto_config_uses_soup_for_small_datasets_on_large_budget():
    def get_member_count(objects, budget):
        return build_test_config(
            (300, 300), ("a", (0, 0, 50, 50)), budget=budget, copies=objects
        ).SOLVER.ROUNDS

    assert get_member_count(100, 1) == get_member_count(2000, 4) == 1
    assert 1 < get_member_count(400, 4) < get_member_count(100, 4) == get_member_count(1, 7)


@pytest.mark.parametrize("budget", [0.1, 4, 3000])
def test_default_model_starts_from_packaged_weights_on_any_budget(budget):
    model = build_test_config((300, 300), ("a", (0, 0, 50, 50)), budget=budget).MODEL
    assert (model.RESNETS.DEPTH, model.WEIGHTS) == (18, "starter")


def test_starting_weights_decide_backbone_depth(small_dataset_directory, tmp_path):
    def train_from(name, weights):
        model = train_from_directory(
            small_dataset_directory, tmp_path / name, weights=weights, iterations=1
        ).model
        return str(model), read_metadata(model).config.values["MODEL"]["RESNETS"]["DEPTH"]

    torch.save(timm.create_model("resnet34").state_dict(), imagenet := tmp_path / "timm.pth")
    parent, depth = train_from("a", str(imagenet))
    assert depth == train_from("b", parent)[1] == 34
    assert train_from("c", "simulated-cells")[1] == 18


def test_compute_budget_grows_with_hardware(monkeypatch):
    def get_budget(threads, bfloat16, gpu=False):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
        return estimate_compute_budget(5)

    assert (
        get_budget(2, False)
        < get_budget(2, True)
        == 1
        < get_budget(16, True)
        < get_budget(2, False, gpu=True)
    )


def test_resume_on_faster_machine_keeps_planned_config(
    small_dataset_directory, tmp_path, monkeypatch
):
    options = {"config": "fast", "minutes": 0.02}
    first = train_from_directory(small_dataset_directory, tmp_path, **options).read_state()
    monkeypatch.setattr("plate_det2.engine.train.estimate_compute_budget", lambda minutes: 100)
    assert (
        train_from_directory(small_dataset_directory, tmp_path, resume=True, **options).read_state()
        == first
    )
