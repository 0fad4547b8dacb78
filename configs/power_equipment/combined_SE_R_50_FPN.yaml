# Both papers at once, which neither tried: the SE Mask R-CNN with G2-IoU and the Gaussian NMS.
_BASE_: mask_rcnn_SE_R_50_FPN.yaml
MODEL:
  PROPOSAL_GENERATOR:
    NAME: PlateRPN
  ROI_HEADS:
    NAME: PlateROIHeads
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: g2iou
OUTPUT_DIR: output/combined_SE_R_50_FPN
