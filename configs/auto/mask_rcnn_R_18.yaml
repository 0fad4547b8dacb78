# The default model for masks. It omits the iterative box refinement, which does not improve masks.
_BASE_: ../lean/mask_rcnn_R_18.yaml
MODEL:
  GAUSSIAN_NMS:
    PROPOSALS: False
  ROI_HEADS:
    IOU_TARGETS: True
  ROI_BOX_HEAD:
    POOLER_SAMPLING_RATIO: 1
    CONTEXT: 0.4
SOLVER:
  FIX_NORMS_AT: 0.15
OUTPUT_DIR: output/auto_mask_rcnn_R_18
