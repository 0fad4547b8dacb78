"""Detectron2's R-CNN with an FPN, set up for torchvision's ImageNet ResNet-50."""

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, GeneralizedRCNN, ResNet, StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone import BasicStem
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    FastRCNNOutputLayers,
    MaskRCNNConvUpsampleHead,
)

from plate_det2.modeling import anchors_per_location

_CHANNELS = "${model.backbone.out_channels}"

model = L(GeneralizedRCNN)(
    input_format="RGB",
    pixel_mean=[123.675, 116.28, 103.53],
    pixel_std=[58.395, 57.12, 57.375],
    backbone=L(FPN)(
        bottom_up=L(ResNet)(
            stem=L(BasicStem)(norm="${..stages.norm}"),
            stages=L(ResNet.make_default_stages)(depth=50, norm="FrozenBN"),
            out_features="${model.backbone.in_features}",
            freeze_at=2,
        ),
        in_features=["res3", "res4", "res5"],
        out_channels=256,
        top_block=L(LastLevelMaxPool)(),
    ),
    proposal_generator=L(RPN)(
        in_features=["p3", "p4", "p5"],
        anchor_generator=L(DefaultAnchorGenerator)(
            sizes=[[32], [64], [128]],
            aspect_ratios=[0.5, 1.0, 2.0],
            strides=[8, 16, 32],
            offset=0.0,
        ),
        head=L(StandardRPNHead)(
            in_channels=_CHANNELS,
            num_anchors=L(anchors_per_location)(generator="${...anchor_generator}"),
        ),
        anchor_matcher=L(Matcher)(
            thresholds=[0.3, 0.7], labels=[0, -1, 1], allow_low_quality_matches=True
        ),
        box2box_transform=L(Box2BoxTransform)(weights=[1.0, 1.0, 1.0, 1.0]),
        batch_size_per_image=256,
        positive_fraction=0.5,
        pre_nms_topk=[2000, 1000],
        post_nms_topk=[1000, 1000],
    ),
    roi_heads=L(StandardROIHeads)(
        num_classes=5,
        batch_size_per_image=512,
        positive_fraction=0.25,
        proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1]),
        box_in_features=["p3", "p4", "p5"],
        box_pooler=L(ROIPooler)(
            output_size=7,
            scales=[1 / 8, 1 / 16, 1 / 32],
            sampling_ratio=0,
            pooler_type="ROIAlignV2",
        ),
        box_head=L(FastRCNNConvFCHead)(
            input_shape=L(ShapeSpec)(channels=_CHANNELS, height=7, width=7),
            conv_dims=[],
            fc_dims=[1024, 1024],
        ),
        box_predictor=L(FastRCNNOutputLayers)(
            input_shape=L(ShapeSpec)(channels="${...box_head.fc_dims.1}"),
            box2box_transform=L(Box2BoxTransform)(weights=[10.0, 10.0, 5.0, 5.0]),
            num_classes="${..num_classes}",
            test_score_thresh=0.05,
        ),
    ),
)

# model.roi_heads.merge_with(masks) adds the mask branch.
masks = {
    "mask_in_features": "${.box_in_features}",
    "mask_pooler": L(ROIPooler)(
        output_size=14, scales="${..box_pooler.scales}", sampling_ratio=0, pooler_type="ROIAlignV2"
    ),
    "mask_head": L(MaskRCNNConvUpsampleHead)(
        input_shape=L(ShapeSpec)(channels=_CHANNELS, height=14, width=14),
        num_classes="${..num_classes}",
        conv_dims=[256] * 5,
    ),
}
