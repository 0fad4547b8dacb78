"""Wang and Pang (2022), the SE model. The .yaml beside it says where we had to choose."""

from detectron2.config import LazyCall as L

from plate_det2.modeling import add_squeeze_excitation

from .mask_rcnn_R_50_FPN import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up = L(add_squeeze_excitation)(resnet=model.backbone.bottom_up, reduction=16)
model.proposal_generator.anchor_generator.aspect_ratios = [1 / 3, 1.0, 3.0]
train.init_checkpoint = "plate-det2://resnet50+identity-se"
train.output_dir = "output/mask_rcnn_SE_R_50_FPN"
