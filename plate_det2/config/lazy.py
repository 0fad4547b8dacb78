"""The adapter for LazyConfigs in Detectron2's schema."""

import copy
import symtable
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, override

import torch
from detectron2.config import LazyConfig, instantiate
from detectron2.data.transforms import Augmentation, ResizeShortestEdge
from detectron2.engine import HookBase
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.solver import WarmupParamScheduler
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from plate_det2.checkpoint.metadata import FittedAnchors, StoredConfig
from plate_det2.config import lazy_dataloader
from plate_det2.config.adapter import ConfigAdapter, InputPlan, TestSetup, wrap_config_errors
from plate_det2.config.lazy_nodes import (
    apply_override,
    find_nodes,
    get_signatures,
    get_target,
    iter_nodes,
)
from plate_det2.config.lazy_upgrade import is_legacy_config, upgrade_config
from plate_det2.config.model_checks import check_model_arguments
from plate_det2.data.augmentation import split_fixed_resize
from plate_det2.errors import InputError
from plate_det2.images import IntensityNormalizer
from plate_det2.modeling import recipes
from plate_det2.structures.resize import ResizeSpec

SECTIONS = ("model", "dataloader", "optimizer", "lr_multiplier", "train")
_TRAIN_OPTIONS = (
    *("output_dir", "max_iter", "eval_period", "log_period", "device", "seed", "minutes"),
    *("cudnn_benchmark", "float32_precision", "capped_warmup_iters", "patience", "clip_norm"),
    *("average_weights", "fix_norms_at", "rounds"),
)
# DDP's buffers and unused parameters are handled whatever these say.
_OTHER_TRAIN_KEYS = (
    *("train.hooks", "train.ddp.broadcast_buffers", "train.ddp.find_unused_parameters"),
    "train.ddp.fp16_compression",
)
_LOCAL_OPTIONS = {
    "output_dir": "output",
    "weights": "",
    "device": "auto",
    "train_sets": [],
    "test_sets": [],
}


class LazyAdapter(ConfigAdapter):
    """The adapter for a LazyConfig. One in the schema of version 0.1 is upgraded."""

    OPTION_KEYS = MappingProxyType(
        {name: f"train.{name}" for name in _TRAIN_OPTIONS}
        | {
            "weights": "train.init_checkpoint",
            "amp": "train.amp.enabled",
            "checkpoint_period": "train.checkpointer.period",
            "max_checkpoint_count": "train.checkpointer.max_to_keep",
            "train_sets": "dataloader.train.dataset.names",
            "test_sets": "dataloader.test.dataset.names",
            "filter_empty": "dataloader.train.dataset.filter_empty",
            "batch_size": "dataloader.train.total_batch_size",
            "num_workers": "dataloader.train.num_workers",
            "aspect_ratio_grouping": "dataloader.train.aspect_ratio_grouping",
            "repeat_threshold": "dataloader.train.sampler.repeat_threshold",
            "repeat_sqrt": "dataloader.train.sampler.sqrt",
            "mask_format": "dataloader.train.mapper.instance_mask_format",
            "recompute_boxes": "dataloader.train.mapper.recompute_boxes",
        }
    )

    def __init__(self, cfg: DictConfig) -> None:
        if is_legacy_config(cfg):
            upgrade_config(cfg)
        if missing := [name for name in SECTIONS if name not in cfg]:
            raise InputError(f"The config lacks {', '.join(missing)}. See configs/common/.")
        if unknown_keys := self._find_unknown_keys(cfg):
            raise InputError(f"The config has keys that nothing reads: {', '.join(unknown_keys)}.")
        super().__init__(cfg)

    @classmethod
    def load(cls, path: Path, overrides: Sequence[str]) -> "LazyAdapter":
        """Execute a .py config, and apply `overrides` of the form "key=value"."""
        cfg = LazyConfig.load(str(path))
        # `load` keeps only mappings and OmegaConf's lists, unless it is asked for a name.
        names = symtable.symtable(path.read_text("utf-8"), str(path), "exec").get_identifiers()
        if "hooks" in names and "train" in cfg:
            hooks = cfg.pop("hooks") if "hooks" in cfg else LazyConfig.load(str(path), "hooks")
            if isinstance(hooks, Sequence):
                cfg.train.hooks = [*cfg.train.get("hooks", []), *hooks]
            elif isinstance(hooks, DictConfig):
                raise InputError("Expected the config's hooks to be a list, got a mapping.")
        for name in set(cfg) - {*SECTIONS, "data"}:
            try:
                list(iter_nodes(cfg[name]))
            except InterpolationResolutionError:  # A fragment to merge, which cannot be saved.
                del cfg[name]
        optional_keys = [key for key in cls.OPTION_KEYS.values() if key.startswith("train.")]
        for assignment in overrides:
            apply_override(cfg, assignment, optional_keys)
        return cls(cfg)

    @staticmethod
    def instantiate_model(config: DictConfig) -> GeneralizedRCNN:
        """Build the model that the `model` section of a LazyConfig describes."""
        with wrap_config_errors("Cannot build the model"):
            return instantiate(config)

    @classmethod
    def _find_unknown_keys(cls, cfg: DictConfig) -> list[str]:
        keys = [f"data.{key}" for key in cfg.get("data", ())]
        keys += [
            f"dataloader.{key}" for key in cfg.dataloader if key not in lazy_dataloader.SECTIONS
        ]
        for name, value in cfg.train.items():
            suffixes = [f".{key!s}" for key in value] if isinstance(value, DictConfig) else [""]
            keys += [f"train.{name!s}{suffix}" for suffix in suffixes]
        return [key for key in keys if key not in (*cls.OPTION_KEYS.values(), *_OTHER_TRAIN_KEYS)]

    def _read_options(self) -> dict[str, Any]:
        values = {
            name: OmegaConf.select(self.config, key) for name, key in self.OPTION_KEYS.items()
        }
        for name, key in (("train_sets", "train"), ("test_sets", "test")):
            values[name] = lazy_dataloader.get_dataset_names(self.config.dataloader.get(key))
        return {name: value for name, value in values.items() if value is not None}

    def _set_value(self, key: str, value: Any) -> None:
        if key.endswith(".dataset.names"):
            loader = OmegaConf.select(self.config, key.removesuffix(".dataset.names"))
            lazy_dataloader.set_dataset_names(loader, value)
        else:
            OmegaConf.update(self.config, key, value, merge=False)

    @override
    def check_supported(self) -> None:
        cfg, model = self.config, self.config.model
        is_unsupported = {
            "model.roi_heads.keypoint_head": OmegaConf.select(model, "roi_heads.keypoint_head"),
            "model.sem_seg_head": model.get("sem_seg_head"),
            "a model without roi_heads": not model.get("roi_heads"),
            "a model without proposal_generator": not model.get("proposal_generator"),
            "model.input_format": model.get("input_format") not in (None, "RGB", "BGR"),
            "train.ddp.fp16_compression": OmegaConf.select(cfg, "train.ddp.fp16_compression"),
        }
        if settings := [name for name, value in is_unsupported.items() if value]:
            raise InputError(f"This trainer does not support {', '.join(settings)} as it is set.")
        lazy_dataloader.check_image_formats(cfg.dataloader, model.get("input_format") or "BGR")

    @override
    def check_model(self, model: GeneralizedRCNN) -> None:
        check_model_arguments(model, is_lazy=True)
        for node in iter_nodes(self.config.model):
            if node.get("scale_weight", 1) != 1 and node.get("box_reg_loss_type") != "g2iou":
                raise InputError("scale_weight cannot take effect without box_reg_loss_type g2iou.")

    @override
    def cap_warmup(self) -> None:
        node = self.config.lr_multiplier
        if get_target(node) is WarmupParamScheduler and (
            (node.warmup_factor, node.get("warmup_method", "linear")) == (0.001, "linear")
        ):
            self.set_options(capped_warmup_iters=round(node.warmup_length * self.options.max_iter))
            self.config.lr_multiplier = node.scheduler

    @override
    def build_model(self) -> GeneralizedRCNN:
        return self.instantiate_model(self.config.model)

    @override
    def build_optimizer(self, model: GeneralizedRCNN) -> torch.optim.Optimizer:
        cfg = copy.deepcopy(self.config)
        cfg.optimizer.params.model = model
        return instantiate(cfg.optimizer)

    @override
    def build_lr_multiplier(self) -> Callable[[float], float]:
        return instantiate(self.config.lr_multiplier)

    @override
    def build_augmentations(self) -> list[Augmentation]:
        mapper = self.config.dataloader.train.get("mapper")
        if not lazy_dataloader.is_standard_mapper(mapper):
            return []
        return list(instantiate(mapper.augmentations))

    @override
    def build_hooks(self) -> list[HookBase]:
        hooks = list(instantiate(self.config.train.get("hooks", [])))
        for hook in hooks:
            if not isinstance(hook, HookBase):
                raise InputError(f"Expected each of the hooks to be a HookBase, got {hook!r}.")
            if getattr(type(hook), "after_backward", None) is not getattr(
                HookBase, "after_backward", None
            ):
                raise InputError(
                    f"The hook {type(hook).__name__} has after_backward, which this trainer does "
                    "not call. Use Detectron2's lazyconfig_train_net.py."
                )
        return hooks

    @override
    def build_custom_data(self, normalizer: IntensityNormalizer) -> Any:
        return lazy_dataloader.build_custom_data(self.config, normalizer)

    @override
    def has_custom_data(self) -> bool:
        return lazy_dataloader.has_custom_data(self.config.dataloader.train)

    @override
    def has_custom_evaluator(self) -> bool:
        return lazy_dataloader.has_custom_evaluator(self.config.dataloader)

    @override
    def build_test_loader(self, setup: TestSetup) -> Any:
        return lazy_dataloader.build_test_loader(self.config, setup)

    @override
    def build_evaluator(self, setup: TestSetup) -> Any:
        return lazy_dataloader.build_evaluator(self.config, setup) or super().build_evaluator(setup)

    @override
    def get_resize_spec(self) -> ResizeSpec:
        loaders = self.config.dataloader
        nodes = find_nodes(loaders.get("test", loaders.train), ResizeShortestEdge)
        return split_fixed_resize([instantiate(node) for node in nodes[:1]])[0]

    @override
    def serialize(self) -> StoredConfig:
        adapter = copy.deepcopy(self)
        adapter.set_options(**_LOCAL_OPTIONS)
        # They do not affect the weights, and may hold paths.
        adapter.config.train.pop("hooks", None)
        adapter.config.dataloader.pop("evaluator", None)
        values = {name: recipes.to_json(adapter.config[name]) for name in SECTIONS}
        return StoredConfig(style="lazy", values=values)

    @override
    def is_added_key(self, key_path: Sequence[str]) -> bool:
        *parent_path, name = key_path
        parent = OmegaConf.select(self.config, ".".join(parent_path))
        return isinstance(parent, DictConfig) and any(
            name in parameters
            and recipes.to_json(parameters[name].default) == recipes.to_json(parent[name])
            for parameters in get_signatures(parent)
        )

    @override
    def set_class_count(self, class_count: int) -> None:
        heads = self.config.model.roi_heads
        mask_head = heads.get("mask_head")
        # A mask head with one output is class-agnostic.
        is_agnostic = mask_head and mask_head.num_classes == 1 != heads.num_classes
        for node in iter_nodes(heads):
            if "num_classes" in node and not (is_agnostic and node is mask_head):
                node.num_classes = class_count

    @override
    def get_anchor_level_count(self) -> int:
        return len(self.config.model.proposal_generator.in_features)

    @override
    def has_stock_anchors(self) -> bool:
        generator = self.config.model.proposal_generator.anchor_generator
        return get_target(generator) is DefaultAnchorGenerator

    @override
    def set_anchors(self, anchors: FittedAnchors) -> None:
        node = self.config.model.proposal_generator.anchor_generator
        if node.get("orientation") == "auto":
            node.orientation = "tall" if anchors.is_tall else "wide"
        if "shapes" in node and not node.shapes:
            node.shapes = anchors.shapes

    @override
    def apply_input_plan(self, plan: InputPlan) -> None:
        rpn, heads = "model.proposal_generator", "model.roi_heads"
        train, test = (f"dataloader.{name}.mapper.augmentations" for name in ("train", "test"))
        values = {
            f"{train}.0.short_edge_length": plan.resize_spec.short_side,
            f"{train}.0.max_size": plan.resize_spec.long_side,
            f"{test}.0.short_edge_length": plan.resize_spec.short_side,
            f"{test}.0.max_size": plan.resize_spec.long_side,
            f"{train}.1.prob": 0.5 * plan.flips[0],
            f"{train}.2.prob": 0.5 * plan.flips[1],
            f"{train}.3.window": plan.crop_size,
            "dataloader.train.total_batch_size": plan.batch_size,
            "model.backbone.in_features": [f"res{level}" for level in plan.levels],
            f"{rpn}.in_features": [f"p{level}" for level in plan.proposal_levels],
            f"{rpn}.anchor_generator.strides": [2**level for level in plan.proposal_levels],
            f"{heads}.box_in_features": [f"p{plan.levels[0]}"],
            f"{heads}.box_pooler.scales": [0.5 ** plan.levels[0]],
        }
        self.set_values(values)
