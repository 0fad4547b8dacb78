"""The model families that `plate-det2 train --config NAME` fits to a dataset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plate_det2.checkpoint.metadata import StoredConfig
from plate_det2.model_zoo import CONFIGS


@dataclass(frozen=True)
class Preset:
    """A pair of shipped configs, and the rules by which the planner adapts them.

    Attributes:
        config_pattern: The config's path, with {} for "faster" or "mask".
        scales_with_budget: Whether the input size, the augmentation, the learning rate and the
            soup follow the budget and the data. Otherwise latency stays constant.
        batch_factor: Multiplies the pixels in a batch.
        fixed_levels: The FPN's levels, or empty to choose them from the data.
    """

    config_pattern: str
    scales_with_budget: bool = True
    batch_factor: float = 1.0
    fixed_levels: tuple[int, ...] = ()

    def get_config_path(self, has_masks: bool) -> Path:
        """Return the path of the mask config or of the box config."""
        return CONFIGS / self.config_pattern.format("mask" if has_masks else "faster")


DEFAULT_PRESET_NAME = "auto"
PRESETS = {
    "auto": Preset("auto/{}_rcnn_R_18.yaml"),
    # Its iterations are mostly overhead, so larger batches cost little.
    "fast": Preset(
        "fast/{}_rcnn_slim.yaml", scales_with_budget=False, batch_factor=2.5, fixed_levels=(3, 4, 5)
    ),
}
# The stored keys that name the proposal generator and the backbone.
_COMPONENT_KEYS = {
    "yacs": ("MODEL.PROPOSAL_GENERATOR.NAME", "MODEL.BACKBONE.NAME"),
    "lazy": ("model.proposal_generator._target_", "model.backbone.bottom_up._target_"),
}
_SLIM_BACKBONE_NAMES = ("build_slim_fpn_backbone", "slim_resnet")


def find_preset(config: StoredConfig) -> Preset | None:
    """Return the preset of a stored model's family, or None for any other architecture."""
    proposal_generator, backbone = (
        _get_nested_value(config.values, key) for key in _COMPONENT_KEYS[config.style]
    )
    if proposal_generator != "DenseRPN":
        return None
    return PRESETS["fast" if backbone in _SLIM_BACKBONE_NAMES else "auto"]


def _get_nested_value(node: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        node = node.get(key) if isinstance(node, dict) else None
    return node
