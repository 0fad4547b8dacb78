"""The lean model with a small mask head."""

from ..common.rcnn import masks as _masks
from .faster_rcnn_R_18 import data, lr_multiplier, model, optimizer, train

model.roi_heads.merge_with(_masks)
model.roi_heads.update(num_classes=2, masks_per_image=8)
model.roi_heads.mask_pooler.sampling_ratio = 1
model.roi_heads.mask_head.update(num_classes=1, conv_dims=[48] * 3)

data.augmentations[-1].degrees = 15.0
train.update(
    train_sets=["power_equipment_train"],
    test_sets=["power_equipment_val"],
    output_dir="output/mask_rcnn_R_18",
)
