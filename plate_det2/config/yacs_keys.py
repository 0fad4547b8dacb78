"""Which keys a stored yacs config may contain."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

from detectron2 import modeling
from detectron2.config import CfgNode

from plate_det2.utils.stored_keys import reject_unknown_keys

# Detectron2's main branch has these and 0.6 does not. None changes a trained model's outputs.
# MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE does, so 0.6 rejects a model that sets it.
MAIN_BRANCH_KEYS = (
    "DATALOADER.REPEAT_SQRT",
    "FLOAT32_PRECISION",
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER",
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES",
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS",
    "SOLVER.BASE_LR_END",
    "SOLVER.NUM_DECAYS",
    "SOLVER.RESCALE_INTERVAL",
)


def get_value(node: Mapping[str, Any], dotted_key: str) -> Any:
    """Return the value of a key such as "SOLVER.BASE_LR"."""
    return reduce(getitem, dotted_key.split("."), node)


def iter_leaf_keys(node: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each value that is not a mapping."""
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from iter_leaf_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def validate_stored_keys(cfg: CfgNode, defaults: CfgNode) -> None:
    """Reject keys of `cfg` that are not in `defaults`, unless a third-party class may read them."""
    if not has_third_party_component(cfg.MODEL):
        known_keys = {*iter_leaf_keys(defaults), *MAIN_BRANCH_KEYS}
        reject_unknown_keys(iter_leaf_keys(cfg), known_keys, "The stored config")


def has_third_party_component(model: CfgNode) -> bool:
    """Return whether `model`, the MODEL node, names a class that is not Detectron2's or ours."""
    selections = (
        (modeling.META_ARCH_REGISTRY, model.META_ARCHITECTURE),
        (modeling.BACKBONE_REGISTRY, model.BACKBONE.NAME),
        (modeling.ANCHOR_GENERATOR_REGISTRY, model.ANCHOR_GENERATOR.NAME),
        (modeling.PROPOSAL_GENERATOR_REGISTRY, model.PROPOSAL_GENERATOR.NAME),
        (modeling.RPN_HEAD_REGISTRY, model.RPN.HEAD_NAME),
        (modeling.ROI_HEADS_REGISTRY, model.ROI_HEADS.NAME),
        (modeling.ROI_BOX_HEAD_REGISTRY, model.ROI_BOX_HEAD.NAME),
        (modeling.ROI_MASK_HEAD_REGISTRY, model.ROI_MASK_HEAD.NAME),
        (modeling.ROI_KEYPOINT_HEAD_REGISTRY, model.ROI_KEYPOINT_HEAD.NAME),
    )
    return any(
        name not in registry
        or registry.get(name).__module__.partition(".")[0] not in ("detectron2", "plate_det2")
        for registry, name in selections
        if name
    )
