# The recipe of the `starter` weights. tools/train_starter_weights.py builds its dataset.
_BASE_: ../configs/auto/mask_rcnn_R_18.yaml
MODEL:
  RPN:
    IN_FEATURES: [p2, p3, p4]
INPUT:
  JITTER:
    ZOOM: 1.4
    ASPECT: 1.3
    DEGREES: 0.0  # the equipment images are rotated beforehand, and cells are never rotated
    WINDOW: [160, 160]
DATALOADER:
  SAMPLER_TRAIN: TrainingSampler
  REPEAT_THRESHOLD: 0.0
SOLVER:
  IMS_PER_BATCH: 6
  MAX_ITER: 6000
  WARMUP_ITERS: 200
  BACKBONE_LR_FACTOR: 0.15
  WEIGHT_DECAY: 0.01
  FIX_NORMS_AT: 1.0  # the running statistics must describe the features, for fine-tuning
TEST:
  EVAL_PERIOD: 6000
