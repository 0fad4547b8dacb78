# The fast model with a small mask head.
_BASE_: faster_rcnn_slim.yaml
MODEL:
  MASK_ON: True
  ROI_HEADS:
    NUM_CLASSES: 2
  ROI_MASK_HEAD:
    NAME: DiceMaskHead
    NUM_CONV: 3
    CONV_DIM: 16
    NORM: BN
    POOLER_RESOLUTION: 20
    POOLER_SAMPLING_RATIO: 1
    CLS_AGNOSTIC_MASK: True
    BATCH_SIZE_PER_IMAGE: 8
DATASETS:
  TRAIN: [power_equipment_train]
  TEST: [power_equipment_val]
INPUT:
  JITTER:
    DEGREES: 15.0
    WINDOW: [224, 224]
OUTPUT_DIR: output/mask_rcnn_slim
