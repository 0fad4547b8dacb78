"""Shipped configs with small sizes, and inputs for them."""

from dataclasses import replace
from pathlib import Path

import torch
from detectron2.structures import Boxes, Instances, PolygonMasks

from plate_det2.config import load_config
from plate_det2.datasets import load_dataset
from plate_det2.model_zoo import CONFIGS

MODELS = sorted(
    path.relative_to(CONFIGS).with_suffix("").as_posix()
    for path in CONFIGS.glob("*/*.yaml")
    if path.parent.name != "common"
)
PAPER_MODELS = [name for name in MODELS if name.startswith(("electrolyzer", "power_equipment"))]
LEAN = "lean/faster_rcnn_R_18.yaml"

SMALL_YACS = """
    MODEL.WEIGHTS '' MODEL.DEVICE cpu MODEL.RESNETS.NORM BN
    SOLVER.IMS_PER_BATCH 2 SOLVER.MAX_ITER 2 SOLVER.BASE_LR 0.00001
    INPUT.MIN_SIZE_TRAIN (64,) INPUT.MIN_SIZE_TEST 64 INPUT.MAX_SIZE_TRAIN 128
    INPUT.MAX_SIZE_TEST 128 MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 16
    MODEL.RPN.POST_NMS_TOPK_TEST 20 TEST.DETECTIONS_PER_IMAGE 10
"""
SMALL_LAZY = """
    train.init_checkpoint= train.device=cpu train.max_iter=2 optimizer.lr=0.00001
    dataloader.train.total_batch_size=2 model.roi_heads.batch_size_per_image=16
    dataloader.train.mapper.augmentations.0.short_edge_length=64
    dataloader.train.mapper.augmentations.0.max_size=128
    dataloader.test.mapper.augmentations.0.short_edge_length=64
    dataloader.test.mapper.augmentations.0.max_size=128
    model.proposal_generator.post_nms_topk.1=20
    model.roi_heads.box_predictor.test_topk_per_image=10
"""
# The smallest shipped model, for tests of the trainer itself.
FAST = "fast/faster_rcnn_slim.yaml"


def get_small_overrides(config):
    if not config.endswith(".py"):
        return SMALL_YACS.split()
    if "slim" in config:
        return SMALL_LAZY.split()
    resnet = "model.backbone.bottom_up" + (".resnet" if "_SE_" in config else "")
    return [*SMALL_LAZY.split(), f"{resnet}.stages.norm=BN"]


def load_small_config(config, output=None, *overrides):
    adapter = load_config(Path(CONFIGS / config), [*get_small_overrides(config), *overrides])
    if output:
        adapter.set_options(output_dir=output, checkpoint_period=0)
    return adapter


def load_small_dataset(directory, train=8, val=2):
    dataset = load_dataset(directory)
    splits = {"train": dataset.splits["train"][:train], "val": dataset.splits["val"][:val]}
    return replace(dataset, splits=splits)


def batch(count=2, boxes=((20, 8, 32, 56), (30, 8, 44, 56), (70, 20, 110, 40))):
    """Return noise images of 128x64, each with the same boxes."""
    noise = torch.Generator().manual_seed(0)
    target = Instances((64, 128), gt_boxes=Boxes(torch.tensor(boxes).reshape(-1, 4)))
    target.gt_classes = torch.arange(len(boxes)) % 2
    target.gt_masks = PolygonMasks([[[a, b, c, b, c, d]] for a, b, c, d in boxes])
    return [
        {"image": 255 * torch.rand(3, 64, 128, generator=noise), "instances": target}
        for _ in range(count)
    ]
