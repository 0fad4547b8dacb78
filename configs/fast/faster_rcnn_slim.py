"""The lean model made for speed on a CPU: a slim backbone from scratch, and few proposals."""

from detectron2.config import LazyCall as L

from plate_det2.modeling import slim_resnet

from ..lean.faster_rcnn_R_18 import dataloader, lr_multiplier, model, optimizer, train

model.backbone.update(in_features=["res3", "res4", "res5"], out_channels=32)
model.backbone.bottom_up = L(slim_resnet)(
    widths=[16, 32, 48, 64, 96], blocks=[1, 2, 1], out_features="${..in_features}"
)
model.proposal_generator.update(
    in_features=["p3", "p4"], gaussian_nms=None, pre_nms_topk=[100, 64], post_nms_topk=[64, 32]
)
model.proposal_generator.anchor_generator.strides = [8, 16]
model.roi_heads.box_in_features = ["p3"]
model.roi_heads.box_pooler.update(scales=[1 / 8], output_size=5, sampling_ratio=1)
model.roi_heads.box_head.fc_dims = [128, 128]
model.roi_heads.box_head.input_shape.update(height=5, width=5)

optimizer.lr = 0.004
optimizer.params.backbone_lr_factor = 1.0
train.update(init_checkpoint="", output_dir="output/faster_rcnn_slim")
