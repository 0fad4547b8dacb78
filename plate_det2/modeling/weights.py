"""Loading pretrained weights, and rejecting those that would compute the wrong features."""

import logging
import re
from collections.abc import Sequence

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.modeling import GeneralizedRCNN, ResNet
from detectron2.modeling.backbone import BasicStem
from torch import Tensor

from plate_det2.checkpoint.metadata import ModelMetadata
from plate_det2.errors import InputError
from plate_det2.modeling.conventions import check_convention
from plate_det2.modeling.se_resnet import add_squeeze_excitation, init_identity_se_weights
from plate_det2.modeling.weight_readers import WeightFile, read_weights

logger = logging.getLogger(__name__)

# Layers with rows for each class, and how many.
CLASS_ROWS = {"cls_score": 1, "bbox_pred": 4, "mask_head.predictor": 1}


def load_weights(
    model: GeneralizedRCNN, address: str, class_names: Sequence[str] = (), strict: bool = False
) -> ModelMetadata | None:
    """Load ImageNet, Detectron2 or our own weights. The backbone must fit in full.

    Heads load where they fit, and classes that keep their name keep what they have learned.

    Args:
        model: Receives the weights.
        address: A path, a zoo name or a URI.
        class_names: The model's classes, to match them with those of the file.
        strict: Require every layer to match, as evaluation does.

    Returns:
        The file's metadata, if plate_det2 wrote it.
    """
    file = read_weights(address)
    model_state = model.state_dict()
    prefix, resnet = next(
        ((name, module) for name, module in model.named_modules() if isinstance(module, ResNet)),
        ("backbone", None),
    )
    tensors = _rename_keys(file, model_state, prefix)
    tensors |= init_identity_se_weights(model, tensors)
    if (
        file.metadata
        and class_names
        and list(class_names) != file.metadata.class_names
        and not strict
    ):
        tensors |= _remap_class_rows(tensors, model_state, file.metadata.class_names, class_names)

    matching = {
        key: tensors[key]
        for key in model_state
        if _has_same_shape(tensors.get(key), model_state[key])
    }
    required_keys = [key for key in model_state if strict or key.startswith(prefix)]
    missing_keys = [
        key for key in required_keys if key not in matching and "num_batches" not in key
    ]
    stages = tuple(f"{prefix}.{stage}." for stage in (resnet.stage_names if resnet else ()))
    unexpected_keys = [key for key in tensors if key.startswith(stages) and key not in model_state]
    unexpected_keys = [key for key in unexpected_keys if "num_batches" not in key]
    if mismatched_keys := missing_keys + unexpected_keys:
        raise InputError(
            f"The weights {address} do not fit this model: {len(mismatched_keys)} tensors are "
            f"missing, extra or of another shape, such as {mismatched_keys[0]}. "
            "Use the config they were made for."
        )
    check_convention(model, file, address)
    if skipped_keys := [key for key in model_state if key in tensors and key not in matching]:
        logger.warning("Not loaded from %s, for their shapes: %s", address, ", ".join(skipped_keys))
    model.load_state_dict(matching, strict=False)
    return file.metadata


def convert_for_detectron2(uri: str, adds_identity_se: bool) -> dict[str, Tensor]:
    """Return a model's tensors, or a torchvision ResNet's under the names that it has in an FPN.

    Args:
        uri: As `load_weights` accepts it.
        adds_identity_se: Add the gates with which an SE-ResNet computes the same features.
    """
    file = read_weights(uri)
    if not file.has_torchvision_names:
        return {key: tensor.float() for key, tensor in file.tensors.items()}
    tensors = {
        _convert_torchvision_key(key): tensor
        for key, tensor in file.tensors.items()
        if not key.startswith("fc.") and "num_batches" not in key
    }
    if adds_identity_se:
        is_bottleneck = "res2.0.conv3.weight" in tensors
        block_count = sum(key.endswith("conv2.weight") for key in tensors)
        stages = ResNet.make_default_stages((3 if is_bottleneck else 2) * block_count + 2)
        tensors |= init_identity_se_weights(
            add_squeeze_excitation(ResNet(BasicStem(), stages)), tensors
        )
    return {f"backbone.bottom_up.{key}": tensor for key, tensor in tensors.items()}


def _has_same_shape(tensor: Tensor | None, model_tensor: Tensor) -> bool:
    return tensor is not None and tensor.shape == model_tensor.shape


def _rename_keys(
    file: WeightFile, model_state: dict[str, Tensor], prefix: str
) -> dict[str, Tensor]:
    if file.has_torchvision_names:
        return {
            f"{prefix}.{_convert_torchvision_key(key)}": tensor
            for key, tensor in file.tensors.items()
        }
    if file.author == "Caffe2":
        # ImageNet ResNets from Caffe2 have the statistics of their norms folded in.
        identity = {
            key: torch.zeros_like(model_state[key])
            for key in model_state
            if key.endswith("running_mean")
        }
        identity |= {
            key: torch.ones_like(model_state[key])
            for key in model_state
            if key.endswith("running_var")
        }
        return identity | align_and_update_state_dicts(
            model_state, file.tensors, c2_conversion=True
        )
    if "stem.conv1.weight" in file.tensors:
        return {f"{prefix}.{key}": tensor for key, tensor in file.tensors.items()}
    return dict(file.tensors)


def _convert_torchvision_key(key: str) -> str:
    key = re.sub(r"^layer(\d)", lambda stage: f"res{int(stage[1]) + 1}", key)
    key = re.sub(r"^(?=conv1|bn1)", "stem.", key)
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    return key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")


def _remap_class_rows(
    tensors: dict[str, Tensor],
    model_state: dict[str, Tensor],
    old_names: Sequence[str],
    new_names: Sequence[str],
) -> dict[str, Tensor]:
    row_pairs = [
        (new_names.index(name), old_names.index(name)) for name in new_names if name in old_names
    ]
    remapped = {}
    for key in model_state.keys() & tensors.keys():
        layer = next((name for name in CLASS_ROWS if f".{name}." in key), None)
        if layer is None or model_state[key].shape[1:] != tensors[key].shape[1:]:
            continue
        initial = model_state[key].clone().unflatten(0, (-1, CLASS_ROWS[layer]))
        trained = tensors[key].unflatten(0, (-1, CLASS_ROWS[layer]))
        is_per_class = len(initial) - len(new_names) == len(trained) - len(old_names) >= 0
        if is_per_class:
            background = [(-1, -1)] if layer == "cls_score" else []
            for row, source in row_pairs + background:
                initial[row] = trained[source]
            remapped[key] = initial.flatten(0, 1)
    return remapped
