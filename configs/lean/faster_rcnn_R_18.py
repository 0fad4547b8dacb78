"""The lean model: both paper components on a ResNet-18 that stops after res4."""

from detectron2.config import LazyCall as L
from detectron2.data.transforms import RandomFlip, ResizeShortestEdge
from fvcore.common.param_scheduler import CosineParamScheduler

from plate_det2.data import RandomJitter
from plate_det2.modeling import (
    DenseRPN,
    FittedAnchorGenerator,
    GaussianNMS,
    Muon,
    PlateOutputLayers,
    PlateROIHeads,
)

from ..common.data import dataloader
from ..common.rcnn import model
from ..common.train import lr_multiplier, optimizer, train

model.backbone.update(
    in_features=["res2", "res3", "res4"], out_channels=64, norm="BN", top_block=None
)
model.backbone.bottom_up.freeze_at = 1
model.backbone.bottom_up.stages.update(depth=18, norm="BN")
model.proposal_generator.update(
    _target_=DenseRPN,
    in_features=["p2", "p3", "p4"],
    anchor_generator=L(FittedAnchorGenerator)(shapes=[], strides=[4, 8, 16]),
    gaussian_nms=L(GaussianNMS)(),
    box_reg_loss_type="g2iou",
    pre_nms_topk=[100, 150],
    post_nms_topk=[64, 64],
)
model.roi_heads.update(
    _target_=PlateROIHeads, box_in_features=["p2"], batch_size_per_image=48, positive_fraction=0.5
)
model.roi_heads.box_pooler.update(scales=[1 / 4], sampling_ratio=2)
model.roi_heads.box_head.fc_dims = [256, 256]
model.roi_heads.box_predictor.update(
    _target_=PlateOutputLayers,
    gaussian_nms=L(GaussianNMS)(),
    box_reg_loss_type="g2iou",
    loss_weight={"loss_box_reg": 4.0},
    cls_agnostic_bbox_reg=True,
    objectness_share=0.5,
    test_score_thresh=0.02,
)

dataloader.train.sampler.repeat_threshold = 0.5
dataloader.train.aspect_ratio_grouping = False
dataloader.test.mapper.augmentations[0].update(short_edge_length=288, max_size=560)
dataloader.train.mapper.augmentations = [
    L(ResizeShortestEdge)(short_edge_length=288, max_size=560),
    L(RandomFlip)(),
    L(RandomFlip)(horizontal=False, vertical=True),
    L(RandomJitter)(zoom=1.25, shift=0.05, window=[160, 160]),
]
optimizer.params.backbone_lr_factor = 0.25
optimizer = L(Muon)(params=optimizer.params, lr=0.002, weight_decay=0.05, fused=True)
lr_multiplier.scheduler = L(CosineParamScheduler)(start_value=1.0, end_value=0.0)
lr_multiplier.warmup_length = 50 / 2000
train.amp.enabled = True  # Detectron2's own script needs a GPU for this.
train.update(
    init_checkpoint="plate-det2://resnet18",
    max_iter=2000,
    average_weights=True,
    output_dir="output/faster_rcnn_R_18",
)
