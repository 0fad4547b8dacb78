# Zhu et al. (2022), the first of three models: stock Detectron2 parts on the paper's recipe.
# Where the text is silent or we depart from it:
# - The paper calls it Mask R-CNN but has only boxes, so there is no mask head.
# - Equation 5 is smooth L1 with beta 1. Detectron2's default of 0 would be plain L1.
# - Images fit inside 800x800 with their aspect kept. INPUT.STRETCH True fills the square.
# - No decay of the learning rate is named, so it stays constant.
# - Added: a warm-up, gradient clipping and Detectron2's horizontal flips.
_BASE_: ../common/base.yaml
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128]]
  RPN:
    SMOOTH_L1_BETA: 1.0
  ROI_BOX_HEAD:
    SMOOTH_L1_BETA: 1.0
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.005
  MOMENTUM: 0.9
  WEIGHT_DECAY: 0.0005
  MAX_ITER: 8000
OUTPUT_DIR: output/baseline_R_50_FPN
