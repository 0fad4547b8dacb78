# The default model: the lean one, with what measured best on validation data.
# `plate-det2 train` starts from it, and sets the sizes, levels and augmentation from the data.
_BASE_: ../lean/faster_rcnn_R_18.yaml
MODEL:
  GAUSSIAN_NMS:
    PROPOSALS: False
  ROI_HEADS:
    IOU_TARGETS: True
  ROI_BOX_HEAD:
    POOLER_SAMPLING_RATIO: 1
    CONTEXT: 0.4
    SECOND_LOOK: True
    BBOX_REG_LOSS_WEIGHT: 8.0
INPUT:
  JITTER:
    ZOOM: 1.15
SOLVER:
  FIX_NORMS_AT: 0.15
OUTPUT_DIR: output/auto_faster_rcnn_R_18
