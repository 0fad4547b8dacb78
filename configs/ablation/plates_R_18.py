"""The lean model with everything of Zhu et al. (2022). The ablation's variants take parts away."""

from detectron2.config import LazyCall as L

from plate_det2.modeling import ThinAnchorGenerator, sizes_for_strides

from ..lean.faster_rcnn_R_18 import dataloader, lr_multiplier, model, optimizer, train

model.proposal_generator.update(
    smooth_l1_beta=1.0,
    box_reg_loss_type="${model.roi_heads.box_predictor.box_reg_loss_type}",
    scale_weight="${model.roi_heads.box_predictor.scale_weight}",
)
model.proposal_generator.anchor_generator = L(ThinAnchorGenerator)(
    sizes=L(sizes_for_strides)(strides="${..strides}"),
    aspect_ratios=[4.0, 8.0],
    orientation="auto",
    strides=[4, 8, 16],
    offset=0.5,
)
model.roi_heads.box_predictor.update(smooth_l1_beta=1.0, scale_weight=1.0)
train.output_dir = "output/plates_R_18"
