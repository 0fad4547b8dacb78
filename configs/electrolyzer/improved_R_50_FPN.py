"""Zhu et al. (2022), the full model. The .yaml beside it says where we had to choose."""

from detectron2.config import LazyCall as L

from plate_det2.modeling import GaussianNMS, PlateRPN, ThinAnchorGenerator

from .g2iou_R_50_FPN import dataloader, lr_multiplier, model, optimizer, train

model.proposal_generator.update(_target_=PlateRPN, gaussian_nms=L(GaussianNMS)())
model.proposal_generator.anchor_generator.update(
    _target_=ThinAnchorGenerator, aspect_ratios=[4.0, 8.0], orientation="auto"
)
model.roi_heads.box_predictor.gaussian_nms = L(GaussianNMS)()
train.output_dir = "output/improved_R_50_FPN"
