"""The adapter for Detectron2's .yaml configs."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, override

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import build_detection_test_loader, get_detection_dataset_dicts
from detectron2.data import transforms as T
from detectron2.engine import DefaultTrainer
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.solver import build_lr_scheduler
from torch import nn

from plate_det2.checkpoint.metadata import FittedAnchors, StoredConfig
from plate_det2.checkpoint.resolve import CONFIGS
from plate_det2.config.adapter import ConfigAdapter, InputPlan, TestSetup, wrap_config_errors
from plate_det2.config.model_checks import check_model_arguments
from plate_det2.config.yacs_keys import get_value, iter_leaf_keys, validate_stored_keys
from plate_det2.config.yacs_support import (
    check_keys_were_read,
    check_supported_keys,
    find_explicit_keys,
    record_reads,
)
from plate_det2.data import ThermalDatasetMapper
from plate_det2.data.augmentation import build_augmentations
from plate_det2.errors import InputError
from plate_det2.modeling.config import add_plate_config, get_default_config
from plate_det2.modeling.muon import Muon
from plate_det2.modeling.path_handler import ZOO_PREFIX
from plate_det2.modeling.solver import parameter_groups
from plate_det2.structures.resize import ResizeSpec


class _ZooAwareNode(CfgNode):
    """Lets `_BASE_` name a shipped config, as in plate-det2://lean/faster_rcnn_R_18.yaml."""

    @classmethod
    def _open_cfg(cls, filename: str) -> Any:
        # The loader has put the including file's directory in front.
        _, prefix, name = filename.partition(ZOO_PREFIX)
        return super()._open_cfg(str(CONFIGS / name) if prefix else filename)


class YacsAdapter(ConfigAdapter):
    """The adapter for a `CfgNode`."""

    OPTION_KEYS = MappingProxyType(
        {
            "output_dir": "OUTPUT_DIR",
            "weights": "MODEL.WEIGHTS",
            "train_sets": "DATASETS.TRAIN",
            "test_sets": "DATASETS.TEST",
            "max_iter": "SOLVER.MAX_ITER",
            "minutes": "SOLVER.MINUTES",
            "capped_warmup_iters": "SOLVER.CAPPED_WARMUP_ITERS",
            "checkpoint_period": "SOLVER.CHECKPOINT_PERIOD",
            "aspect_ratio_grouping": "DATALOADER.ASPECT_RATIO_GROUPING",
            "mask_format": "INPUT.MASK_FORMAT",
            "cudnn_benchmark": "CUDNN_BENCHMARK",
            "eval_period": "TEST.EVAL_PERIOD",
            "patience": "SOLVER.PATIENCE",
            "batch_size": "SOLVER.IMS_PER_BATCH",
            "num_workers": "DATALOADER.NUM_WORKERS",
            "repeat_threshold": "DATALOADER.REPEAT_THRESHOLD",
            "filter_empty": "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
            "clip_norm": "SOLVER.CLIP_NORM",
            "average_weights": "SOLVER.AVERAGE_WEIGHTS",
            "fix_norms_at": "SOLVER.FIX_NORMS_AT",
            "rounds": "SOLVER.ROUNDS",
            "seed": "SEED",
            "device": "MODEL.DEVICE",
            "amp": "SOLVER.AMP.ENABLED",
        }
    )

    def __init__(self, cfg: CfgNode, explicit_keys: Sequence[str] = ()) -> None:
        super().__init__(cfg)
        self._explicit_keys = explicit_keys
        self._read_keys: set[str] = set()

    @classmethod
    def load(cls, path: Path, overrides: Sequence[Any]) -> "YacsAdapter":
        """Read a .yaml file, and apply `overrides`, which alternate keys and values."""
        cfg = get_default_config()
        cfg.merge_from_other_cfg(CfgNode(_ZooAwareNode.load_yaml_with_base(str(path))))
        file_cfg = cfg.clone()
        if len(overrides) % 2:
            raise InputError("Overrides of a .yaml config come in pairs: KEY VALUE.")
        cfg.merge_from_list(list(overrides))
        return cls(cfg, find_explicit_keys(path, file_cfg, cfg, overrides[::2]))

    @classmethod
    def restore(cls, values: dict[str, Any]) -> "YacsAdapter":
        """Rebuild a config from the values of `serialize`."""
        defaults = get_cfg()  # `serialize` omits the values that equal Detectron2's defaults
        add_plate_config(defaults)
        cfg = defaults.clone()
        cfg.set_new_allowed(True)
        cfg.merge_from_other_cfg(CfgNode(values))
        validate_stored_keys(cfg, defaults)
        return cls(cfg)

    def _read_options(self) -> dict[str, Any]:
        values = {name: get_value(self.config, key) for name, key in self.OPTION_KEYS.items()}
        samplers = {"TrainingSampler": 0, "RepeatFactorTrainingSampler": values["repeat_threshold"]}
        repeat_threshold = _select_choice(samplers, self.config, "DATALOADER.SAMPLER_TRAIN")
        return values | {
            "repeat_threshold": repeat_threshold,
            "recompute_boxes": self.config.INPUT.CROP.ENABLED,
            # Detectron2 0.6 lacks these two keys.
            "repeat_sqrt": self.config.DATALOADER.get("REPEAT_SQRT", True),
            "float32_precision": self.config.get("FLOAT32_PRECISION", ""),
        }

    def _set_value(self, key: str, value: Any) -> None:
        parent_key, _, name = key.rpartition(".")
        parent = get_value(self.config, parent_key) if parent_key else self.config
        parent[name] = tuple(value) if isinstance(parent[name], tuple) else value

    @override
    def set_run_length(self, max_iter: int) -> None:
        solver = self.config.SOLVER
        solver.STEPS = tuple(scale_milestones(solver.STEPS, solver.MAX_ITER, max_iter))
        super().set_run_length(max_iter)

    @override
    def scale_to_world_size(self, world_size: int) -> None:
        with wrap_config_errors("SOLVER.REFERENCE_WORLD_SIZE"):
            self.config = DefaultTrainer.auto_scale_workers(self.config, world_size)

    @override
    def cap_warmup(self) -> None:
        solver = self.config.SOLVER
        if solver.WARMUP_ITERS and (solver.WARMUP_FACTOR, solver.WARMUP_METHOD) == (
            0.001,
            "linear",
        ):
            solver.CAPPED_WARMUP_ITERS, solver.WARMUP_ITERS = solver.WARMUP_ITERS, 0

    @override
    def check_supported(self) -> None:
        check_supported_keys(self.config)

    @override
    def check_model(self, model: GeneralizedRCNN) -> None:
        read_keys, node = set(self._read_keys), self.config.MODEL
        if "g2iou" not in (node.RPN.BBOX_REG_LOSS_TYPE, node.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE):
            read_keys.discard("MODEL.G2IOU.SCALE_WEIGHT")  # Our heads read it for any loss.
        check_keys_were_read(self.config, self._explicit_keys, read_keys)
        check_model_arguments(model, is_lazy=False)

    @override
    def build_model(self) -> GeneralizedRCNN:
        cfg = self.config.clone()
        cfg.defrost()
        cfg.MODEL.DEVICE = "cpu"
        with wrap_config_errors("Cannot build the model"):
            return build_model(record_reads(cfg, self._read_keys))

    @override
    def build_optimizer(self, model: GeneralizedRCNN) -> torch.optim.Optimizer:
        solver = self.config.SOLVER
        adam = {"betas": (solver.MOMENTUM, 0.999)}
        optimizers = {
            "SGD": (torch.optim.SGD, {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV}),
            "Adam": (torch.optim.Adam, adam),
            "AdamW": (torch.optim.AdamW, adam),
            "Muon": (Muon, adam),
        }
        optimizer_class, arguments = _select_choice(optimizers, self.config, "SOLVER.OPTIMIZER")
        if solver.NESTEROV and optimizer_class is not torch.optim.SGD:
            raise InputError(f"SOLVER.NESTEROV needs SOLVER.OPTIMIZER SGD, got {solver.OPTIMIZER}.")
        if solver.CLIP_GRADIENTS.ENABLED:
            optimizer_class = _add_gradient_clipping(optimizer_class, solver.CLIP_GRADIENTS)
        groups = parameter_groups(
            model,
            base_lr=solver.BASE_LR,
            backbone_lr_factor=solver.BACKBONE_LR_FACTOR,
            weight_decay_norm=solver.WEIGHT_DECAY_NORM,
            bias_lr_factor=solver.BIAS_LR_FACTOR,
            weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
        )
        return optimizer_class(
            groups, lr=solver.BASE_LR, weight_decay=solver.WEIGHT_DECAY, fused=True, **arguments
        )

    @override
    def build_lr_multiplier(self) -> Callable[[float], float]:
        cfg = self.config.clone()
        cfg.defrost()
        cfg.SOLVER.BASE_LR = cfg.SOLVER.BASE_LR or 1.0  # BASE_LR_END is divided by it.
        # Detectron2 builds the schedule only as part of a scheduler for an optimizer.
        placeholder = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        return build_lr_scheduler(cfg, placeholder)._multiplier

    @override
    def build_augmentations(self) -> list[T.Augmentation]:
        return build_augmentations(self.config, is_train=True)

    @override
    def build_test_loader(self, setup: TestSetup) -> Any:
        dataset = get_detection_dataset_dicts([setup.dataset_name], filter_empty=False)
        mapper = ThermalDatasetMapper(self.config, False, normalizer=setup.metadata.normalizer)
        return build_detection_test_loader(dataset, mapper=mapper, num_workers=setup.max_workers)

    @override
    def get_resize_spec(self) -> ResizeSpec:
        node = self.config.INPUT
        return ResizeSpec(
            short_side=node.MIN_SIZE_TEST, long_side=node.MAX_SIZE_TEST, stretch=node.STRETCH
        )

    @override
    def serialize(self) -> StoredConfig:
        cfg = self.config.clone()
        del cfg["OUTPUT_DIR"], cfg["DATASETS"], cfg.MODEL["WEIGHTS"], cfg.MODEL["DEVICE"]
        del cfg.SOLVER["CHECKPOINT_PERIOD"]  # Detectron2's own trainer fails on our 0.
        # Only what differs from stock, so that the file opens with any version of Detectron2.
        values = _remove_defaults(*(json.loads(json.dumps(node)) for node in (cfg, get_cfg())))
        return StoredConfig(style="yacs", values=values)

    @override
    def is_added_key(self, key_path: Sequence[str]) -> bool:
        # `serialize` omits only Detectron2's keys, so any other that it lacks did not exist then.
        return ".".join(key_path) not in iter_leaf_keys(get_cfg())

    @override
    def set_class_count(self, class_count: int) -> None:
        self.config.MODEL.ROI_HEADS.NUM_CLASSES = class_count

    @override
    def get_anchor_level_count(self) -> int:
        return len(self.config.MODEL.RPN.IN_FEATURES)

    @override
    def has_stock_anchors(self) -> bool:
        return self.config.MODEL.ANCHOR_GENERATOR.NAME == "DefaultAnchorGenerator"

    @override
    def set_anchors(self, anchors: FittedAnchors) -> None:
        node = self.config.MODEL.ANCHOR_GENERATOR
        if node.NAME == "ThinAnchorGenerator" and node.ORIENTATION == "auto":
            node.ORIENTATION = "tall" if anchors.is_tall else "wide"
        if node.NAME == "FittedAnchorGenerator" and not node.SHAPES:
            node.SHAPES = anchors.shapes

    @override
    def apply_input_plan(self, plan: InputPlan) -> None:
        stages = [f"res{level}" for level in plan.levels]
        values = {
            "INPUT.MIN_SIZE_TRAIN": (plan.resize_spec.short_side,),
            "INPUT.MAX_SIZE_TRAIN": plan.resize_spec.long_side,
            "INPUT.MIN_SIZE_TEST": plan.resize_spec.short_side,
            "INPUT.MAX_SIZE_TEST": plan.resize_spec.long_side,
            "INPUT.RANDOM_FLIP": "horizontal" if plan.flips[0] else "none",
            "INPUT.VERTICAL_FLIP": plan.flips[1],
            "INPUT.JITTER.WINDOW": plan.crop_size,
            "SOLVER.IMS_PER_BATCH": plan.batch_size,
            "MODEL.RESNETS.OUT_FEATURES": stages,
            "MODEL.FPN.IN_FEATURES": list(stages),
            "MODEL.RPN.IN_FEATURES": [f"p{level}" for level in plan.proposal_levels],
            "MODEL.ROI_HEADS.IN_FEATURES": [f"p{plan.levels[0]}"],
        }
        self.set_values(values)


def scale_milestones(steps: Sequence[float], old_max_iter: int, max_iter: int) -> list[float]:
    """Return SOLVER.STEPS at the same fractions of `max_iter` as they were of `old_max_iter`."""
    if max_iter == old_max_iter:
        return list(steps)
    return [step * max_iter / old_max_iter for step in steps if step < old_max_iter]


def _add_gradient_clipping(optimizer_class: Any, node: CfgNode) -> Any:
    """Clip each tensor as Detectron2 does, whose version fails on one without a gradient."""
    clippers = {
        "value": lambda param: nn.utils.clip_grad_value_(param, node.CLIP_VALUE),
        "norm": lambda param: nn.utils.clip_grad_norm_(param, node.CLIP_VALUE, node.NORM_TYPE),
    }
    clip = _select_choice(clippers, node, "CLIP_TYPE")

    def step(self: torch.optim.Optimizer, closure: Any = None) -> Any:
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    clip(param)
        return optimizer_class.step(self, closure)

    # The loss scaler must unscale the gradients first, and not leave that to a fused step.
    unscaled = property(lambda self: False, lambda self, value: None)
    attributes = {"step": step, "_step_supports_amp_scaling": unscaled}
    return type(f"{optimizer_class.__name__}WithGradientClip", (optimizer_class,), attributes)


def _select_choice(choices: dict[str, Any], cfg: CfgNode, key: str) -> Any:
    if (value := get_value(cfg, key)) not in choices:
        raise InputError(f"Expected {key} to be one of {', '.join(choices)}, got {value}.")
    return choices[value]


def _remove_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _remove_defaults(value, defaults.get(key, {})) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in defaults or value != defaults[key]
    }
