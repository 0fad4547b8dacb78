# Zhu et al. (2022), the second model: the baseline, whose notes hold here, with the G2-IoU loss.
# The paper does not give lambda (MODEL.G2IOU.SCALE_WEIGHT); see docs/papers.md.
_BASE_: baseline_R_50_FPN.yaml
MODEL:
  ROI_HEADS:
    NAME: PlateROIHeads
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: g2iou
  GAUSSIAN_NMS:
    PROPOSALS: False
    DETECTIONS: False
OUTPUT_DIR: output/g2iou_R_50_FPN
