"""Parameter groups for the optimizer."""

from typing import Any

from detectron2.modeling import GeneralizedRCNN
from detectron2.solver import get_default_optimizer_params
from torch import nn


def parameter_groups(
    model: GeneralizedRCNN, base_lr: float, backbone_lr_factor: float = 1.0, **options: Any
) -> list[dict[str, Any]]:
    """Build Detectron2's parameter groups, with a separate learning rate for the backbone.

    Args:
        model: Its `backbone.bottom_up`, or else its `backbone`, counts as pretrained.
        base_lr: The learning rate of the other parameters.
        backbone_lr_factor: The pretrained part's learning rate, as a multiple of `base_lr`.
        **options: For `get_default_optimizer_params`.
    """
    pretrained = set(getattr(model.backbone, "bottom_up", model.backbone).parameters())
    # Groups with equal settings are merged, since a fused optimizer makes one call for each.
    params_by_settings: dict[tuple, list[nn.Parameter]] = {}
    for group in get_default_optimizer_params(model, base_lr=base_lr, **options):
        for parameter in group.pop("params"):
            factor = backbone_lr_factor if parameter in pretrained else 1.0
            settings = {**group, "lr": group["lr"] * factor}
            params_by_settings.setdefault(tuple(settings.items()), []).append(parameter)
    return [{**dict(settings), "params": params} for settings, params in params_by_settings.items()]
