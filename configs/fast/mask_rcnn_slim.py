"""The fast model with a small mask head."""

from plate_det2.modeling import DiceMaskHead

from ..common.rcnn import masks as _masks
from .faster_rcnn_slim import dataloader, lr_multiplier, model, optimizer, train

model.roi_heads.merge_with(_masks)
model.roi_heads.update(num_classes=2, masks_per_image=8)
model.roi_heads.mask_pooler.update(output_size=20, sampling_ratio=1)
model.roi_heads.mask_head.update(
    _target_=DiceMaskHead, num_classes=1, conv_dims=[16] * 4, conv_norm="BN"
)
model.roi_heads.mask_head.input_shape.update(height=20, width=20)

dataloader.train.mapper.augmentations[-1].update(degrees=15.0, window=[224, 224])
dataloader.train.dataset.names = "power_equipment_train"
dataloader.test.dataset.names = "power_equipment_val"
dataloader.train.mapper.use_instance_mask = True
train.output_dir = "output/mask_rcnn_slim"
