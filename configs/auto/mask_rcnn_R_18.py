"""The default model for masks. Iterative box refinement does not improve its masks."""

from ..lean.mask_rcnn_R_18 import dataloader, lr_multiplier, model, optimizer, train

model.proposal_generator.gaussian_nms = None
model.roi_heads.box_context = 0.4
model.roi_heads.box_pooler.sampling_ratio = 1
model.roi_heads.box_predictor.iou_targets = True
train.update(fix_norms_at=0.15, output_dir="output/auto_mask_rcnn_R_18")
