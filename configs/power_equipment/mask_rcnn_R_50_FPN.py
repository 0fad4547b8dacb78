"""Wang and Pang (2022) with stock parts. The .yaml beside it says where we had to choose."""

import torch
from detectron2.config import LazyCall as L

from ..common.data import dataloader
from ..common.rcnn import masks as _masks
from ..common.rcnn import model
from ..common.train import lr_multiplier, optimizer, train

_LEVELS = ["p2", "p3", "p4", "p5"]
model.backbone.in_features = ["res2", "res3", "res4", "res5"]
model.proposal_generator.in_features = _LEVELS
model.proposal_generator.anchor_generator.update(sizes=[128, 256, 512], strides=[4, 8, 16, 32])
model.roi_heads.update(num_classes=2, box_in_features=_LEVELS)
model.roi_heads.box_pooler.scales = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
model.roi_heads.merge_with(_masks)

dataloader.train.mapper.augmentations[0].max_size = 1333
dataloader.test.mapper.augmentations[0].max_size = 1333
dataloader.train.total_batch_size = 2
lr_multiplier.warmup_length = 500 / 75000
optimizer.params.backbone_lr_factor = 0.1
optimizer = L(torch.optim.Adam)(
    params=optimizer.params, lr=0.001, betas=[0.9, 0.999], weight_decay=0.0, fused=True
)
dataloader.train.dataset.names = "power_equipment_train"
dataloader.test.dataset.names = "power_equipment_val"
dataloader.train.mapper.use_instance_mask = True
train.update(
    max_iter=75000,
    output_dir="output/mask_rcnn_R_50_FPN",
)
