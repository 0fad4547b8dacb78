# Wang and Pang (2022), the stock Mask R-CNN on the paper's recipe.
# Where the text is silent or we depart from it:
# - It names no FPN. We use P2-P5, with all nine anchors on each level.
# - An epoch is one pass over its 1,000 images, so 150 of them are 75,000 steps at batch 2.
# - Adam at 0.001 can wreck a pretrained backbone, so a warm-up and gradient clipping are added,
#   and the backbone learns at a tenth of that rate.
# - It starts from ImageNet's ResNet-50, as the SE model does, so that the two compare fairly.
_BASE_: ../common/base.yaml
MODEL:
  MASK_ON: True
  RESNETS:
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[128, 256, 512]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_HEADS:
    IN_FEATURES: [p2, p3, p4, p5]
    NUM_CLASSES: 2
DATASETS:
  TRAIN: [power_equipment_train]
  TEST: [power_equipment_val]
INPUT:
  MAX_SIZE_TRAIN: 1333
  MAX_SIZE_TEST: 1333
SOLVER:
  OPTIMIZER: Adam
  IMS_PER_BATCH: 2
  BASE_LR: 0.001
  BACKBONE_LR_FACTOR: 0.1
  MOMENTUM: 0.9
  WEIGHT_DECAY: 0.0
  MAX_ITER: 75000
OUTPUT_DIR: output/mask_rcnn_R_50_FPN
