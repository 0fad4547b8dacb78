"""The lean mask model with the squeeze-and-excitation of Wang and Pang (2022)."""

from detectron2.config import LazyCall as L

from plate_det2.modeling import add_squeeze_excitation

from ..lean.mask_rcnn_R_18 import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up = L(add_squeeze_excitation)(resnet=model.backbone.bottom_up, reduction=16)
train.init_checkpoint = "plate-det2://resnet18+identity-se"
train.output_dir = "output/mask_rcnn_SE_R_18"
