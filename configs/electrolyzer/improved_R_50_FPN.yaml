# Zhu et al. (2022), the full model: G2-IoU, thin anchors and the Gaussian NMS.
# The notes of the other two hold here, and:
# - Whether "1:4, 1:8" is tall or wide comes from the data, since cells lie or stand.
# - The paper puts the NMS on proposals. We also put it on detections; each has its switch.
_BASE_: g2iou_R_50_FPN.yaml
MODEL:
  PROPOSAL_GENERATOR:
    NAME: PlateRPN
  ANCHOR_GENERATOR:
    NAME: ThinAnchorGenerator
    ASPECT_RATIOS: [[4.0, 8.0]]
  GAUSSIAN_NMS:
    PROPOSALS: True
    DETECTIONS: True
OUTPUT_DIR: output/improved_R_50_FPN
