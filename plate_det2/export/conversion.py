"""Conversion between a model file and Detectron2's pair of a .pth and a config."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import get_cfg, instantiate
from detectron2.modeling import BACKBONE_REGISTRY

from plate_det2.checkpoint.metadata import METADATA_KEY, ModelMetadata, read_metadata
from plate_det2.checkpoint.resolve import resolve_model_path
from plate_det2.config import ConfigAdapter, load_config
from plate_det2.errors import InputError
from plate_det2.images import ImageKind, IntensityNormalizer
from plate_det2.modeling.recipes import expand_import_paths, restore, to_json
from plate_det2.modeling.torch_backend import load_model, save_model
from plate_det2.modeling.weight_readers import WeightFile, read_weights
from plate_det2.modeling.weights import load_weights
from plate_det2.utils.file_io import atomic_write, check_output_is_empty


def to_pth(model: str, output: Path) -> Path:
    """Write the weights to `output`, and return the path of the .yaml config beside them."""
    path, config_path = resolve_model_path(model), output.with_suffix(".yaml")
    metadata = read_metadata(path)
    check_output_is_empty(config_path)
    torch_model = load_model(path, metadata)
    weights = torch_model.state_dict()
    config = json.loads(json.dumps(metadata.config.values))
    if metadata.config.style == "yacs":
        config = {"VERSION": 2, **config}
        if _is_stock_model(torch_model, config):
            config = _select_keys(config, get_cfg())
        config["MODEL"]["WEIGHTS"] = output.name
    else:
        config["model"] = _evaluate_anchor_helpers(config["model"])
        config = expand_import_paths(config)
        config["train"]["init_checkpoint"] = output.name
    with atomic_write(output) as temp_path:
        torch.save({"model": weights, METADATA_KEY: metadata.model_dump_json()}, temp_path)
    header = f"# Classes: {json.dumps(metadata.class_names)}\n"
    config_path.write_text(header + yaml.safe_dump(config, default_flow_style=None))
    return config_path


def _is_stock_model(model: torch.nn.Module, config: dict[str, Any]) -> bool:
    """Return whether Detectron2 alone builds the same model from a stored yacs `config`."""
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    backbone_name = config["MODEL"].get("BACKBONE", {}).get("NAME", "build_resnet_backbone")
    packages.add(BACKBONE_REGISTRY.get(backbone_name).__module__.partition(".")[0])
    return packages <= {"detectron2", "torch"} and not config.get("INPUT", {}).get("STRETCH")


def _select_keys(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _select_keys(value, defaults[key]) if isinstance(value, dict) else value
        for key, value in values.items()
        if key in defaults
    }


def _evaluate_anchor_helpers(node: Any) -> Any:
    """Replace our two functions that only compute numbers by their results."""
    if not isinstance(node, dict):
        return node
    if node.get("_target_") in ("anchors_per_location", "sizes_for_strides"):
        return to_json(instantiate(restore(node)))
    return {key: _evaluate_anchor_helpers(value) for key, value in node.items()}


def to_safetensors(
    weights: str, output: Path, config: Path | None, class_names: Sequence[str], half: bool = False
) -> None:
    """Make a model file. Weights that do not describe themselves need a config and class names."""
    file = read_weights(weights)
    if config is not None:
        file = _attach_metadata(weights, file.metadata, load_config(config), class_names)
    if file.metadata is None:
        raise InputError(f"{weights} does not describe itself. Give its --config and --classes.")
    # Norms keep their precision: a variance can be too small for float16.
    tensors = {
        key: tensor.half() if half and tensor.ndim > 1 else tensor
        for key, tensor in file.tensors.items()
    }
    save_model(output, tensors, file.metadata)


def _attach_metadata(
    weights: str,
    stored_metadata: ModelMetadata | None,
    adapter: ConfigAdapter,
    class_names: Sequence[str],
) -> WeightFile:
    if stored_metadata:
        adapter.use_trained_model(stored_metadata, weights)
    model = adapter.build_model()
    load_weights(model, weights, strict=True)
    names = list(class_names) or (stored_metadata.class_names if stored_metadata else [])
    if not len(names) == len(set(names)) == (class_count := model.roi_heads.num_classes):
        raise InputError(
            f"Give --classes with {class_count} different names, in the model's order."
        )
    fields = {
        # Detectron2 reads every image as 8-bit color.
        "normalizer": IntensityNormalizer(kind=ImageKind.COLOR, accepts_gray=True),
        "framing": adapter.get_resize_spec(),
        **dict(stored_metadata or {}),
        "config": adapter.serialize(),
        "class_names": names,
        "has_masks": getattr(model.roi_heads, "mask_on", False),
    }
    return WeightFile(model.state_dict(), metadata=ModelMetadata.model_validate(fields))
