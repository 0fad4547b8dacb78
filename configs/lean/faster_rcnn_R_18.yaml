# The lean model: both paper components on a ResNet-18 that stops after res4.
# The zoo and the ablation use it, and configs/auto and configs/fast derive from it.
_BASE_: ../common/base.yaml
MODEL:
  WEIGHTS: resnet18
  BACKBONE:
    NAME: build_lean_fpn_backbone
    FREEZE_AT: 1
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
    NORM: BN
    OUT_FEATURES: [res2, res3, res4]
  FPN:
    IN_FEATURES: [res2, res3, res4]
    OUT_CHANNELS: 64
    NORM: BN
  ANCHOR_GENERATOR:
    NAME: FittedAnchorGenerator
    OFFSET: 0.5
  PROPOSAL_GENERATOR:
    NAME: DenseRPN
  RPN:
    IN_FEATURES: [p2, p3, p4]
    BBOX_REG_LOSS_TYPE: g2iou
    PRE_NMS_TOPK_TRAIN: 100
    POST_NMS_TOPK_TRAIN: 64
    PRE_NMS_TOPK_TEST: 150
    POST_NMS_TOPK_TEST: 64
  ROI_HEADS:
    NAME: PlateROIHeads
    IN_FEATURES: [p2]
    BATCH_SIZE_PER_IMAGE: 48
    POSITIVE_FRACTION: 0.5
    SCORE_THRESH_TEST: 0.02
    OBJECTNESS_SHARE: 0.5
  ROI_BOX_HEAD:
    FC_DIM: 256
    POOLER_SAMPLING_RATIO: 2
    CLS_AGNOSTIC_BBOX_REG: True
    BBOX_REG_LOSS_TYPE: g2iou
    BBOX_REG_LOSS_WEIGHT: 4.0
DATALOADER:
  ASPECT_RATIO_GROUPING: False
  SAMPLER_TRAIN: RepeatFactorTrainingSampler
  REPEAT_THRESHOLD: 0.5
INPUT:
  MIN_SIZE_TRAIN: (288,)
  MAX_SIZE_TRAIN: 560
  MIN_SIZE_TEST: 288
  MAX_SIZE_TEST: 560
  VERTICAL_FLIP: True
  JITTER:
    ZOOM: 1.25
    SHIFT: 0.05
    WINDOW: [160, 160]
SOLVER:
  OPTIMIZER: Muon
  IMS_PER_BATCH: 4
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.25
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  AVERAGE_WEIGHTS: True
  WARMUP_ITERS: 50
  MAX_ITER: 2000
OUTPUT_DIR: output/faster_rcnn_R_18
