"""The `train`, `optimizer` and `lr_multiplier` sections. `minutes` and the keys below are ours."""

import torch
from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import LinearParamScheduler

from plate_det2.modeling import parameter_groups

train = {
    "output_dir": "output",  # the run's directory
    "init_checkpoint": "plate-det2://resnet50",  # a path, a zoo name or a Hugging Face address
    "max_iter": 8000,  # the number of iterations
    "amp": {"enabled": torch.cuda.is_available()},  # mixed precision
    "ddp": {"broadcast_buffers": False, "find_unused_parameters": True},  # for Detectron2's script
    "checkpointer": {"period": 5000, "max_to_keep": 100},  # the periodic model_*.pth files
    "eval_period": 0,  # the iterations between validations; 0 is one epoch
    "log_period": 20,  # the iterations between rows of metrics.json
    "device": "cuda" if torch.cuda.is_available() else "cpu",  # a torch device, or "auto"
    "seed": 0,  # a negative seed is replaced by a random one
    "minutes": 0.0,  # a time budget, which replaces max_iter
    "capped_warmup_iters": 0,  # an additional linear warm-up that ends by a tenth of the run
    "patience": 0,  # early stopping: the validations without a better AP; 0 never stops
    "clip_norm": 10.0,  # the maximum norm of the whole gradient; 0 is no clipping
    "average_weights": False,  # validate and save an EMA of the weights
    "fix_norms_at": 1.0,  # from this fraction of the run, BatchNorm's statistics are frozen
    "rounds": 1,  # the number of model soup members
    "hooks": [],  # your own lazy HookBase objects
}

optimizer = L(torch.optim.SGD)(
    params=L(parameter_groups)(base_lr="${..lr}", weight_decay_norm=0.0),
    lr=0.005,
    momentum=0.9,
    weight_decay=0.0005,
    fused=True,
)

# A function of the completed fraction of the run. Detectron2's script also calls it with 1, which
# ConstantParamScheduler rejects.
lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(LinearParamScheduler)(start_value=1.0, end_value=1.0),
    warmup_length=500 / 8000,
    warmup_factor=0.001,
)
