# The lean model made for speed on a CPU: a slim backbone from scratch, and few proposals.
# `plate-det2 train --config fast` starts from it, and sets sizes, crops and flips from the data.
_BASE_: ../lean/faster_rcnn_R_18.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    NAME: build_slim_fpn_backbone
  FPN:
    IN_FEATURES: [res3, res4, res5]
    OUT_CHANNELS: 32
  RPN:
    IN_FEATURES: [p3, p4]
    PRE_NMS_TOPK_TEST: 64
    POST_NMS_TOPK_TEST: 32
  GAUSSIAN_NMS:
    PROPOSALS: False
  ROI_HEADS:
    IN_FEATURES: [p3]
  ROI_BOX_HEAD:
    FC_DIM: 128
    POOLER_RESOLUTION: 5
    POOLER_SAMPLING_RATIO: 1
SOLVER:
  BASE_LR: 0.004
  BACKBONE_LR_FACTOR: 1.0
OUTPUT_DIR: output/faster_rcnn_slim
