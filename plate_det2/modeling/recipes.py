"""LazyConfigs as JSON. Reading one back can reach only the targets on an allow-list."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from detectron2 import data as stock_data
from detectron2 import layers, solver
from detectron2 import modeling as stock
from detectron2.data import transforms
from detectron2.modeling import anchor_generator, backbone, proposal_generator, roi_heads
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.utils.registry import locate
from fvcore.common import param_scheduler
from omegaconf import OmegaConf

from plate_det2 import data, modeling
from plate_det2.data.augmentation import RandomJitter
from plate_det2.errors import InputError

_ALLOWED: dict[str, Any] = {
    target.__name__: target
    for target in (
        *(getattr(modeling, name) for name in modeling.__all__),
        *(stock.GeneralizedRCNN, stock.FPN, LastLevelMaxPool, layers.ShapeSpec),
        *(stock.ResNet, stock.ResNet.make_default_stages, backbone.BasicStem),
        *(proposal_generator.RPN, proposal_generator.StandardRPNHead),
        *(anchor_generator.DefaultAnchorGenerator, Box2BoxTransform, Matcher, ROIPooler),
        *(stock.StandardROIHeads, roi_heads.FastRCNNConvFCHead, roi_heads.FastRCNNOutputLayers),
        roi_heads.MaskRCNNConvUpsampleHead,
        *(torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW),
        *(param_scheduler.ConstantParamScheduler, param_scheduler.CosineParamScheduler),
        *(param_scheduler.MultiStepParamScheduler, param_scheduler.LinearParamScheduler),
        *(transforms.RandomFlip, transforms.RandomCrop, transforms.ResizeShortestEdge),
        *(RandomJitter, data.ResizeStretch, data.ThermalDatasetMapper, data.fit_normalizer),
        *(
            data.build_train_sampler,
            stock_data.DatasetMapper,
            stock_data.get_detection_dataset_dicts,
        ),
        *(stock_data.build_detection_train_loader, stock_data.build_detection_test_loader),
        *(solver.WarmupParamScheduler, solver.get_default_optimizer_params),
        *(roi_heads.CascadeROIHeads, stock.ResNet.make_stage, backbone.resnet.BottleneckBlock),
        roi_heads.Res5ROIHeads,
    )
}


def allow_target[Target](target: Target) -> Target:
    """Let model files name one of your own classes or functions. Usable as a decorator."""
    _ALLOWED[_get_stored_name(target)] = target
    return target


def to_json(node: Any) -> Any:
    """Convert a config node to JSON values, with interpolations resolved and targets as names."""
    if OmegaConf.is_config(node) and is_dataclass(OmegaConf.get_type(node)):
        node = OmegaConf.to_object(node)
    if isinstance(node, layers.ShapeSpec):
        fields = ("channels", "height", "width", "stride")
        return {"_target_": "ShapeSpec", **{name: getattr(node, name) for name in fields}}
    if isinstance(node, Mapping):
        values = {key: to_json(value) for key, value in node.items() if key != "_target_"}
        if target := node.get("_target_"):
            values["_target_"] = _get_stored_name(
                locate(target) if isinstance(target, str) else target
            )
        return values
    if node is None or isinstance(node, str | int | float):
        return node
    if isinstance(node, Sequence):
        return [to_json(value) for value in node]
    return {"_symbol_": _get_stored_name(node)}


def restore(values: Any) -> Any:
    """Convert the result of `to_json` back. A target off the allow-list raises `InputError`."""
    return OmegaConf.create(_resolve_targets(values), flags={"allow_objects": True})


def expand_import_paths(values: Any) -> Any:
    """Replace the stored target names by import paths, which `LazyConfig.load` needs."""
    if isinstance(values, list):
        return [expand_import_paths(item) for item in values]
    if not isinstance(values, dict):
        return values
    paths = {key: expand_import_paths(item) for key, item in values.items()}
    if (name := values.get("_target_")) in _ALLOWED:
        paths["_target_"] = _get_import_path(_ALLOWED[name])
    return paths


def _get_import_path(target: Any) -> str:
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}.{named.__qualname__}"


def _get_stored_name(target: Any) -> str:
    names = (name for name, allowed in _ALLOWED.items() if allowed is target)
    return next(names, _get_import_path(target))


def _resolve_targets(value: Any) -> Any:
    if isinstance(value, list):
        return [_resolve_targets(item) for item in value]
    if isinstance(value, str) and "${" in value:
        raise InputError("The model's config holds an interpolation, which is never resolved.")
    if not isinstance(value, dict):
        return value
    if "_symbol_" in value:
        return _get_allowed_target(value["_symbol_"])
    arguments = {key: _resolve_targets(item) for key, item in value.items() if key != "_target_"}
    if "_target_" not in value:
        return arguments
    # OmegaConf takes a dataclass for a config, and ShapeSpec is one on Detectron2's main branch.
    target = _get_allowed_target(value["_target_"])
    return {**arguments, "_target_": _get_import_path(target) if is_dataclass(target) else target}


def _get_allowed_target(name: Any) -> Any:
    if not isinstance(name, str) or name not in _ALLOWED:
        raise InputError(
            f"The model names {name}, which is not on the allow-list. If you trust it, "
            "pass it to plate_det2.modeling.recipes.allow_target before loading."
        )
    return _ALLOWED[name]
