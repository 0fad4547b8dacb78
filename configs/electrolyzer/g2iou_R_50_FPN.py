"""Zhu et al. (2022) with the G2-IoU loss. The .yaml beside it says where we had to choose."""

from plate_det2.modeling import PlateOutputLayers, PlateROIHeads

from .baseline_R_50_FPN import dataloader, lr_multiplier, model, optimizer, train

model.roi_heads._target_ = PlateROIHeads
model.roi_heads.box_predictor.update(_target_=PlateOutputLayers, box_reg_loss_type="g2iou")
train.output_dir = "output/g2iou_R_50_FPN"
