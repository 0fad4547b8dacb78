# Wang and Pang (2022), with squeeze-and-excitation and anchors at 1:1, 1:3 and 3:1.
# The stock model's notes hold here. The paper gives no details of the gates: they have ratio 16
# and act on the residual branch before the sum, as in timm's seresnet50.
_BASE_: mask_rcnn_R_50_FPN.yaml
MODEL:
  BACKBONE:
    NAME: build_se_resnet_fpn_backbone
  ANCHOR_GENERATOR:
    ASPECT_RATIOS: [[0.3333333333333333, 1.0, 3.0]]
OUTPUT_DIR: output/mask_rcnn_SE_R_50_FPN
