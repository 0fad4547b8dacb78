"""The keys that this project adds to Detectron2's config."""

import warnings

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.utils.file_io import PathManager

from plate_det2.data.catalog import register_builtin_datasets
from plate_det2.modeling.path_handler import ZooPathHandler

# iopath's telemetry hook prints a traceback when the first config is opened.
PathManager.set_logging(False)
PathManager.register_handler(ZooPathHandler())
# Detectron2's anchors set off a warning that no user can act on.
warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")


def add_plate_config(cfg: CfgNode) -> None:
    """Add our keys to a Detectron2 config, and make the CPU its device where there is no GPU.

    Our components and the papers' datasets are registered too.
    """
    register_builtin_datasets()
    if not torch.cuda.is_available():
        cfg.MODEL.DEVICE = "cpu"

    # The paper's lambda, for BBOX_REG_LOSS_TYPE "g2iou" in the box head or the RPN.
    cfg.MODEL.G2IOU = CfgNode({"SCALE_WEIGHT": 1.0})

    # PROPOSALS is read by PlateRPN and DenseRPN, DETECTIONS by PlateROIHeads.
    cfg.MODEL.GAUSSIAN_NMS = CfgNode(
        {"PROPOSALS": True, "DETECTIONS": True, "LOWER": 0.4, "UPPER": 0.85, "SIGMA": 0.65}
    )

    # ThinAnchorGenerator: "tall", "wide" or "both". Training takes "auto" from the data.
    cfg.MODEL.ANCHOR_GENERATOR.ORIENTATION = "auto"
    # FittedAnchorGenerator: [width, height] pairs for each level. Training fills an empty list.
    cfg.MODEL.ANCHOR_GENERATOR.SHAPES = []

    cfg.MODEL.RESNETS.SE_REDUCTION = 16
    # build_slim_fpn_backbone: the channels at strides 2, 4, 8..., and the blocks from stride 8 on.
    cfg.MODEL.SLIM_RESNET = CfgNode({"WIDTHS": [16, 32, 48, 64, 96], "BLOCKS": [1, 2, 1]})

    # DenseRPN: the number of positive anchors for each ground-truth box.
    cfg.MODEL.RPN.ANCHORS_PER_BOX = 9
    # PlateROIHeads: the weight of the proposal's objectness in a detection's score, from 0 to 1.
    cfg.MODEL.ROI_HEADS.OBJECTNESS_SHARE = 0.0
    # PlateROIHeads: an object's class learns the IoU of its predicted box, in place of 1.
    cfg.MODEL.ROI_HEADS.IOU_TARGETS = False
    # PlateROIHeads: each proposal is expanded by this fraction for the box head.
    cfg.MODEL.ROI_BOX_HEAD.CONTEXT = 0.0
    # PlateROIHeads: iterative box refinement. In inference, the box head runs a second time.
    cfg.MODEL.ROI_BOX_HEAD.SECOND_LOOK = False
    # PlateROIHeads: the maximum number of RoIs per image that train the mask head. 0 is no limit.
    cfg.MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE = 0

    # Fill MIN_SIZE by MAX_SIZE in place of keeping the aspect.
    cfg.INPUT.STRETCH = False
    # Flip vertically too, beside RANDOM_FLIP.
    cfg.INPUT.VERTICAL_FLIP = False
    # Random scale (up to this factor either way), translation (a fraction) and rotation.
    cfg.INPUT.JITTER = CfgNode({"ZOOM": 1.0, "SHIFT": 0.0, "DEGREES": 0.0})
    # A random aspect change, up to this factor, and a 90-degree rotation for half of the images.
    cfg.INPUT.JITTER.ASPECT = 1.0
    cfg.INPUT.JITTER.TURN = False
    # Train on crops of this (width, height), mostly around objects. Empty keeps whole images.
    cfg.INPUT.JITTER.WINDOW = []

    # "SGD", "Adam", "AdamW" or "Muon". MOMENTUM is also Adam's beta1.
    cfg.SOLVER.OPTIMIZER = "SGD"
    # The backbone's learning rate, as a multiple of BASE_LR.
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    # The maximum norm of the whole gradient; CLIP_GRADIENTS clips each tensor. 0 is no clipping.
    cfg.SOLVER.CLIP_NORM = 0.0
    # Validate and save an exponential moving average (EMA) of the weights.
    cfg.SOLVER.AVERAGE_WEIGHTS = False
    # From this fraction of the run on, BatchNorm's statistics are frozen. 1 is never.
    cfg.SOLVER.FIX_NORMS_AT = 1.0
    # The number of model soup members: short runs that branch from the first and are averaged.
    cfg.SOLVER.ROUNDS = 1
    # An additional linear warm-up that ends after this many iterations or a tenth of the run.
    cfg.SOLVER.CAPPED_WARMUP_ITERS = 0
    # A time budget, which replaces MAX_ITER. STEPS and WARMUP_ITERS become fractions of it.
    cfg.SOLVER.MINUTES = 0.0
    # Early stopping: the number of validations without a better AP. 0 never stops early.
    cfg.SOLVER.PATIENCE = 0


def get_default_config() -> CfgNode:
    """Return Detectron2's defaults with our keys, and with images without objects kept."""
    cfg = get_cfg()
    add_plate_config(cfg)
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False  # Healthy images are the negatives.
    return cfg
