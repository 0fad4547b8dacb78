"""What pretrained weights assume about their input and their ResNet that no tensor shape shows."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from detectron2.modeling import GeneralizedRCNN
from torch import nn

from plate_det2.checkpoint.resolve import BACKBONES
from plate_det2.config import build_stored_model
from plate_det2.errors import InputError
from plate_det2.modeling.path_handler import remove_zoo_prefix
from plate_det2.modeling.weight_readers import WeightFile

logger = logging.getLogger(__name__)


class Convention(NamedTuple):
    """The fields are config keys. None is unknown, or not applicable."""

    FORMAT: str | None = None
    PIXEL_MEAN: list[float] | None = None
    PIXEL_STD: list[float] | None = None
    STRIDE_IN_1X1: bool | None = None


TORCHVISION = Convention("RGB", [123.675, 116.28, 103.53], [58.395, 57.12, 57.375], False)
CAFFE = Convention("BGR", [103.53, 116.28, 123.675], [1.0, 1.0, 1.0], True)
# timm's anti-aliased ResNets have a plain ResNet's tensors, and blur before each stride.
ANTI_ALIASED_PATTERN = re.compile(r"resne(?:xt|t)(?:aa|blur)\d+")


def check_convention(model: GeneralizedRCNN, file: WeightFile, uri: str) -> None:
    """Raise `InputError` if the weights in `file` would compute the wrong features in `model`."""
    if (expected := _find_file_convention(model, file, uri)) is None:
        logger.warning(
            "%s does not record its input format, and has no config.yaml beside it. It is assumed "
            "to match the config's FORMAT, PIXEL_MEAN, PIXEL_STD and STRIDE_IN_1X1.",
            uri,
        )
        return
    pairs = zip(expected, _get_model_convention(model), strict=True)
    changes = [
        f"{key} {np.round(value, 3).tolist() if isinstance(value, list) else value}"
        for key, (value, actual) in zip(Convention._fields, pairs, strict=True)
        if value is not None and actual is not None and not _is_close(value, actual)
    ]
    if changes:
        raise InputError(
            f"The weights {uri} would load but compute the wrong features. "
            f"They need a config with {', '.join(changes)}."
        )


def _is_close(first: Any, second: Any) -> bool:
    if not isinstance(first, list):
        return first == second
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=0.01)


def _get_model_convention(model: GeneralizedRCNN) -> Convention:
    block = next((block for name, block in model.named_modules() if name.endswith("res3.0")), None)
    is_bottleneck = block is not None and hasattr(block, "conv3")
    return Convention(
        model.input_format,
        model.pixel_mean.flatten().tolist(),
        model.pixel_std.flatten().tolist(),
        block.conv1.stride[0] == 2 if block is not None and is_bottleneck else None,
    )


def _find_file_convention(model: GeneralizedRCNN, file: WeightFile, uri: str) -> Convention | None:
    if file.metadata:
        with suppress(InputError):  # A class that is not on the allow-list cannot be built.
            return _get_model_convention(build_stored_model(file.metadata.config))
    if file.has_torchvision_names:
        return _read_timm_convention(file, remove_zoo_prefix(uri))
    if file.author in ("Caffe2", "Detectron2 Model Zoo"):
        return _get_zoo_convention(model, file)
    if file.author == "torchvision":
        return TORCHVISION
    return _read_config_convention(file.path.with_name("config.yaml")) if file.path else None


def _get_zoo_convention(model: GeneralizedRCNN, file: WeightFile) -> Convention:
    """Detectron2's GN, ResNeXt and from-scratch models differ from Caffe's in std and stride."""
    modules = list(getattr(model.backbone, "bottom_up", model.backbone).modules())
    has_group_norm = any(isinstance(module, nn.GroupNorm) for module in modules)
    is_resnext = any(isinstance(module, nn.Conv2d) and module.groups > 1 for module in modules)
    if has_group_norm or is_resnext:
        return CAFFE._replace(PIXEL_STD=None, STRIDE_IN_1X1=False)
    if any("num_batches_tracked" in key for key in file.tensors):
        return CAFFE._replace(PIXEL_STD=None, STRIDE_IN_1X1=None)
    return CAFFE


def _read_timm_convention(file: WeightFile, uri: str) -> Convention:
    config = {} if uri in BACKBONES else _read_timm_config(file, uri)
    if match := ANTI_ALIASED_PATTERN.search(config.get("architecture", uri)):
        raise InputError(
            f"The weights {uri} are a {match[0]}, whose anti-aliased downsampling Detectron2's "
            "ResNet lacks, so they would compute the wrong features. Use a plain ResNet's weights."
        )
    statistics = config.get("pretrained_cfg", {})
    if not {"mean", "std"} <= statistics.keys():
        return TORCHVISION
    mean, std = ([255 * value for value in statistics[key]] for key in ("mean", "std"))
    return TORCHVISION._replace(PIXEL_MEAN=mean, PIXEL_STD=std)


def _read_timm_config(file: WeightFile, uri: str) -> dict[str, Any]:
    """Return the config.json beside the weights, or in their Hugging Face repository, or {}."""
    assert file.path is not None
    path = file.path.with_name("config.json")
    if not path.is_file() and not Path(uri).exists():
        from plate_det2.checkpoint.hub import download_sibling_file  # It is slow to import.

        path = download_sibling_file(uri, path.name) or path
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"Expected a JSON object in {path}, beside the weights.") from error


class _TagIgnoringLoader(yaml.SafeLoader):
    """Reads each Python object of a saved LazyConfig as None, and executes nothing."""


_TagIgnoringLoader.add_multi_constructor("", lambda loader, suffix, node: None)


def _read_config_convention(path: Path) -> Convention | None:
    """Read the config.yaml that Detectron2's `default_setup` writes, in either config style."""
    if not path.is_file():
        return None
    try:
        config = yaml.load(path.read_bytes(), _TagIgnoringLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path}, beside the weights, is not valid YAML.") from error

    def select(*dotted_keys: str, value_type: type) -> Any:
        for dotted_key in dotted_keys:
            node = config
            for key in dotted_key.split("."):
                node = node.get(key) if isinstance(node, dict) else None
            if isinstance(node, value_type) and "${" not in str(node):
                return node
        return None

    stages = "model.backbone.bottom_up.stages"
    convention = Convention(
        select("INPUT.FORMAT", "model.input_format", value_type=str),
        select("MODEL.PIXEL_MEAN", "model.pixel_mean", value_type=list),
        select("MODEL.PIXEL_STD", "model.pixel_std", value_type=list),
        select("MODEL.RESNETS.STRIDE_IN_1X1", f"{stages}.stride_in_1x1", value_type=bool),
    )
    return None if convention == Convention() else convention
