"""The default model: the lean one, with what measured best on validation data."""

from ..lean.faster_rcnn_R_18 import dataloader, lr_multiplier, model, optimizer, train

model.proposal_generator.gaussian_nms = None
model.roi_heads.update(box_context=0.4, second_look=True)
model.roi_heads.box_pooler.sampling_ratio = 1
model.roi_heads.box_predictor.update(iou_targets=True, loss_weight={"loss_box_reg": 8.0})
dataloader.train.mapper.augmentations[-1].zoom = 1.15
train.update(fix_norms_at=0.15, output_dir="output/auto_faster_rcnn_R_18")
