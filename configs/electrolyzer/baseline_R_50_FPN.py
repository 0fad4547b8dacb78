"""Zhu et al. (2022) with stock parts. The .yaml beside it says where we had to choose."""

from ..common.data import dataloader
from ..common.rcnn import model
from ..common.train import lr_multiplier, optimizer, train

model.proposal_generator.smooth_l1_beta = 1.0
model.roi_heads.box_predictor.smooth_l1_beta = 1.0
train.output_dir = "output/baseline_R_50_FPN"
