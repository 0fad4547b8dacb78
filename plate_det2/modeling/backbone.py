"""A feature pyramid on a ResNet that may stop before its last stage."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet, build_resnet_backbone


@BACKBONE_REGISTRY.register()
def build_lean_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Build an FPN on a ResNet that ends at the last stage in `MODEL.RESNETS.OUT_FEATURES`."""
    return build_fpn(build_resnet_backbone(cfg, input_shape), cfg)


def build_fpn(resnet: ResNet, cfg: CfgNode) -> FPN:
    """Build Detectron2's FPN without the extra P6, which needs res5."""
    return FPN(
        bottom_up=resnet,
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
    )
