"""Which keys of a yacs config take effect in our trainer. Any other that is set is rejected."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg

from plate_det2.config.yacs_keys import get_value, has_third_party_component, iter_leaf_keys
from plate_det2.errors import InputError
from plate_det2.modeling.config import get_default_config

# Outside MODEL, a key of Detectron2's that is not listed here must keep its default.
SUPPORTED_KEYS = frozenset(
    """
    VERSION OUTPUT_DIR SEED CUDNN_BENCHMARK FLOAT32_PRECISION VIS_PERIOD DATASETS.TRAIN
    DATASETS.TEST INPUT.MIN_SIZE_TRAIN INPUT.MIN_SIZE_TRAIN_SAMPLING INPUT.MAX_SIZE_TRAIN
    INPUT.MIN_SIZE_TEST INPUT.MAX_SIZE_TEST INPUT.RANDOM_FLIP INPUT.CROP.ENABLED INPUT.CROP.TYPE
    INPUT.CROP.SIZE INPUT.FORMAT INPUT.MASK_FORMAT DATALOADER.NUM_WORKERS
    DATALOADER.ASPECT_RATIO_GROUPING DATALOADER.SAMPLER_TRAIN DATALOADER.REPEAT_THRESHOLD
    DATALOADER.REPEAT_SQRT DATALOADER.FILTER_EMPTY_ANNOTATIONS SOLVER.LR_SCHEDULER_NAME
    SOLVER.MAX_ITER SOLVER.BASE_LR SOLVER.BASE_LR_END SOLVER.MOMENTUM SOLVER.NESTEROV
    SOLVER.WEIGHT_DECAY SOLVER.WEIGHT_DECAY_NORM SOLVER.WEIGHT_DECAY_BIAS SOLVER.BIAS_LR_FACTOR
    SOLVER.GAMMA SOLVER.STEPS SOLVER.NUM_DECAYS SOLVER.WARMUP_FACTOR SOLVER.WARMUP_ITERS
    SOLVER.WARMUP_METHOD SOLVER.RESCALE_INTERVAL SOLVER.CHECKPOINT_PERIOD SOLVER.IMS_PER_BATCH
    SOLVER.REFERENCE_WORLD_SIZE SOLVER.CLIP_GRADIENTS.ENABLED SOLVER.CLIP_GRADIENTS.CLIP_TYPE
    SOLVER.CLIP_GRADIENTS.CLIP_VALUE SOLVER.CLIP_GRADIENTS.NORM_TYPE SOLVER.AMP.ENABLED
    TEST.EXPECTED_RESULTS TEST.EVAL_PERIOD TEST.DETECTIONS_PER_IMAGE
    """.split()  # noqa: SIM905
)
# Within MODEL, these select architectures and inputs that the trainer does not support.
UNSUPPORTED_MODEL_KEYS = (
    *("MODEL.LOAD_PROPOSALS", "MODEL.KEYPOINT_ON", "MODEL.ROI_KEYPOINT_HEAD."),
    *("MODEL.RETINANET.", "MODEL.SEM_SEG_HEAD.", "MODEL.PANOPTIC_FPN."),
    "MODEL.ANCHOR_GENERATOR.ANGLES",
)
UNSUPPORTED_VALUES = {
    "MODEL.META_ARCHITECTURE": ("RetinaNet", "ProposalNetwork", "SemanticSegmentor", "PanopticFPN"),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("PrecomputedProposals", "RRPN"),
    "MODEL.ROI_HEADS.NAME": ("RROIHeads",),
}
NMS_SWITCHES = ("MODEL.GAUSSIAN_NMS.PROPOSALS", "MODEL.GAUSSIAN_NMS.DETECTIONS")
# The trainer reads these, not the model.
TRAINER_MODEL_KEYS = ("MODEL.WEIGHTS", "MODEL.DEVICE")
# Only a dump of a whole config, such as config.yaml, has both of these.
DUMP_MARKER_KEYS = {"SOLVER.PATIENCE", "MODEL.RESNETS.SE_REDUCTION"}


def check_supported_keys(cfg: CfgNode) -> None:
    """Raise an `InputError` that names each of Detectron2's keys that is set and unsupported."""
    defaults = get_cfg()
    keys = [key for key, values in UNSUPPORTED_VALUES.items() if get_value(cfg, key) in values]
    keys += ["INPUT.FORMAT"] if cfg.INPUT.FORMAT not in ("RGB", "BGR") else []
    keys += [
        key
        for key in iter_leaf_keys(defaults)
        if (key.startswith(UNSUPPORTED_MODEL_KEYS) or not key.startswith("MODEL."))
        and key not in SUPPORTED_KEYS
        and _differs(cfg, defaults, key)
    ]
    if keys:
        raise InputError(
            f"This trainer does not support {_format_settings(cfg, keys)}. Remove the setting, or "
            "use a trainer of Detectron2's, such as plate_det2.engine.defaults.PlateDefaultTrainer."
        )


def find_explicit_keys(
    path: Path, file_cfg: CfgNode, cfg: CfgNode, override_keys: Sequence[str]
) -> list[str]:
    """Return the MODEL keys that the user set, as opposed to inherited.

    Args:
        path: The config file.
        file_cfg: Its values, before the overrides.
        cfg: The values after the overrides.
        override_keys: The keys on the command line.
    """
    keys = [key for key in override_keys if key in NMS_SWITCHES or _differs(cfg, file_cfg, key)]
    # An override that replaces a component leaves the file's keys for the old one unused.
    if not any(key.endswith(("NAME", "MASK_ON")) or key in NMS_SWITCHES for key in keys):
        file_keys = list(iter_leaf_keys(yaml.safe_load(path.read_bytes()) or {}))
        defaults, stock_keys = get_default_config(), set(iter_leaf_keys(get_cfg()))
        is_dump = set(file_keys) >= DUMP_MARKER_KEYS
        for key in file_keys:
            if key in NMS_SWITCHES:
                keys += [key] if get_value(cfg, key) and not is_dump else []
            elif key.startswith("MODEL.") and _differs(cfg, defaults, key):
                keys += [key] if "_BASE_" in file_keys or key not in stock_keys else []
    return [key for key in keys if key.startswith("MODEL.") and key not in TRAINER_MODEL_KEYS]


def check_keys_were_read(
    cfg: CfgNode, explicit_keys: Sequence[str], read_keys: Collection[str]
) -> None:
    """Raise an `InputError` that names each of `explicit_keys` that building the model ignored."""
    if has_third_party_component(cfg.MODEL):  # It may keep the config, and read it later.
        return
    keys = [
        key
        for key in dict.fromkeys(explicit_keys)
        if key not in read_keys and (cfg.MODEL.MASK_ON or not key.startswith("MODEL.ROI_MASK_HEAD"))
    ]
    if keys:
        model = cfg.MODEL
        components = (model.BACKBONE, model.ANCHOR_GENERATOR, model.PROPOSAL_GENERATOR)
        names = ", ".join(node.NAME for node in (*components, model.ROI_HEADS))
        raise InputError(
            f"{_format_settings(cfg, keys)} would have no effect: no component of this model "
            f"({names}) reads it. Remove the setting, or select a component that does."
        )


def record_reads(cfg: CfgNode, read_keys: set[str], prefix: str = "") -> CfgNode:
    """Return a copy of `cfg` that adds each dotted key that is read to `read_keys`."""
    node = _RecordingNode()
    node.__dict__.update(read_keys=read_keys, prefix=prefix)
    for key, value in cfg.items():
        is_node = isinstance(value, CfgNode)
        node[key] = record_reads(value, read_keys, f"{prefix}{key}.") if is_node else value
    return node


class _RecordingNode(CfgNode):
    def __getitem__(self, key: str) -> Any:
        self.read_keys.add(self.prefix + key)
        return super().__getitem__(key)


def _differs(cfg: CfgNode, other: CfgNode, key: str) -> bool:
    values = (get_value(node, key) for node in (cfg, other))
    first, second = (list(value) if isinstance(value, tuple) else value for value in values)
    return first != second


def _format_settings(cfg: CfgNode, keys: Sequence[str]) -> str:
    return ", ".join(f"{key} {get_value(cfg, key)}" for key in keys)
