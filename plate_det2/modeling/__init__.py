"""Detectron2 components. Importing this package registers them."""

from plate_det2.modeling.anchors import (
    FittedAnchorGenerator,
    ThinAnchorGenerator,
    anchors_per_location,
    sizes_for_strides,
)
from plate_det2.modeling.backbone import build_lean_fpn_backbone
from plate_det2.modeling.box_predictor import PlateOutputLayers
from plate_det2.modeling.config import add_plate_config
from plate_det2.modeling.dense_rpn import DenseRPN
from plate_det2.modeling.mask_head import DiceMaskHead
from plate_det2.modeling.muon import Muon
from plate_det2.modeling.roi_heads import PlateROIHeads
from plate_det2.modeling.rpn import PlateRPN
from plate_det2.modeling.se_resnet import add_squeeze_excitation, build_se_resnet_fpn_backbone
from plate_det2.modeling.slim_resnet import build_slim_fpn_backbone, slim_resnet
from plate_det2.modeling.solver import parameter_groups
from plate_det2.modeling.suppression import GaussianNMS

__all__ = [
    "DenseRPN",
    "DiceMaskHead",
    "FittedAnchorGenerator",
    "GaussianNMS",
    "Muon",
    "PlateOutputLayers",
    "PlateROIHeads",
    "PlateRPN",
    "ThinAnchorGenerator",
    "add_plate_config",
    "add_squeeze_excitation",
    "anchors_per_location",
    "build_lean_fpn_backbone",
    "build_se_resnet_fpn_backbone",
    "build_slim_fpn_backbone",
    "parameter_groups",
    "sizes_for_strides",
    "slim_resnet",
]
