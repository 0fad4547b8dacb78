"""The "identity" in run.json: the options, config and labels that a resumed run must keep."""

import copy
import json
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from detectron2.config import get_cfg

from plate_det2.checkpoint.metadata import StoredConfig
from plate_det2.config import ConfigAdapter, TrainOptions, restore_config
from plate_det2.config.lazy_upgrade import build_resize_node, is_legacy_config
from plate_det2.config.yacs import scale_milestones
from plate_det2.datasets.dataset import SOURCE_DIGEST_PREFIX
from plate_det2.errors import InputError
from plate_det2.modeling.recipes import to_json
from plate_det2.structures.resize import ResizeSpec

logger = logging.getLogger(__name__)

LABEL_DIGEST_KEY = "the digest of the labels"
# The machine and the paths may change.
LOCAL_OPTIONS = {
    *("output_dir", "device", "num_workers", "train_sets", "test_sets", "log_period"),
    *("checkpoint_period", "max_checkpoint_count", "cudnn_benchmark"),
}
# Only version 0.1 recorded this option.
LEGACY_OPTION = "warmup_iters"
# A longer run may also move its learning rate decay.
SCHEDULE_KEYS = ("SOLVER.STEPS", "lr_multiplier")
MAX_REPORTED_CHANGES = 3


def build_identity(adapter: ConfigAdapter, label_digest: str) -> dict[str, Any]:
    """Return a run's options, stored config and label digest as one JSON object."""
    options = adapter.options.model_dump(mode="json", exclude=LOCAL_OPTIONS)
    values = json.loads(json.dumps(adapter.serialize().values))
    return {**options, **values, LABEL_DIGEST_KEY: label_digest}


def get_recorded_config(identity: dict[str, Any]) -> StoredConfig:
    """Return the stored config in `identity`."""
    other_keys = {LABEL_DIGEST_KEY, LEGACY_OPTION, *TrainOptions.model_fields}
    values = {key: value for key, value in identity.items() if key not in other_keys}
    return StoredConfig(style="yacs" if "MODEL" in identity else "lazy", values=values)


def restore_run_config(identity: dict[str, Any]) -> ConfigAdapter:
    """Rebuild the config with which a run started."""
    adapter = restore_config(get_recorded_config(identity))
    if is_legacy_identity(identity):  # The command's options are not in its stored config.
        adapter.cap_warmup()
        adapter.set_run_length(identity["max_iter"])
        names = ("minutes", "seed", "patience", "batch_size")
        adapter.set_options(**{name: identity[name] for name in names})
    adapter.set_options(weights=identity["weights"])
    return adapter


def is_legacy_identity(identity: dict[str, Any]) -> bool:
    """Return whether version 0.1 recorded `identity`."""
    return LEGACY_OPTION in identity


def is_extension(options: TrainOptions, recorded: dict[str, Any]) -> bool:
    """Return whether `options` lengthen a run. A soup's or a time budget's length is fixed."""
    return options.max_iter > recorded["max_iter"] and options.rounds == 1 and not options.minutes


def check_identity(
    adapter: ConfigAdapter, label_digest: str, recorded: dict[str, Any], path: Path
) -> None:
    """Raise an `InputError` that names what changed since the run in `path` was `recorded`."""
    current = build_identity(adapter, _match_label_digest(label_digest, recorded))
    ignored_options, ignored_keys = [], [*adapter.OPTION_KEYS.values()]
    if is_legacy_identity(recorded):  # The shipped configs now spell these differently.
        ignored_options, ignored_keys = ["amp"], [*ignored_keys, "SOLVER.WARMUP_ITERS"]
    if is_extension(adapter.options, recorded):
        ignored_options, ignored_keys = (
            [*ignored_options, "max_iter"],
            [*ignored_keys, *SCHEDULE_KEYS],
        )
    changes = [
        f"{name} was {recorded[name]} and is now {current[name]}"
        for name in (*TrainOptions.model_fields, LABEL_DIGEST_KEY)
        if name in recorded.keys() & current.keys()
        and name not in ignored_options
        and recorded[name] != current[name]
    ]
    before, after = _get_comparable_values(recorded, get_recorded_config(current).values)
    changes += _find_changes(adapter, before, after, (), ignored_keys)
    if changes:
        raise InputError(
            f"The run in {path} cannot resume with a changed config: "
            f"{'; '.join(changes[:MAX_REPORTED_CHANGES])}."
        )


def _match_label_digest(digest: str, recorded: dict[str, Any]) -> str:
    """Return the recorded digest if older readers computed it, since it is not comparable."""
    recorded_digest = recorded.get(LABEL_DIGEST_KEY, digest)
    if not digest.startswith(SOURCE_DIGEST_PREFIX) or recorded_digest.startswith(
        SOURCE_DIGEST_PREFIX
    ):
        return digest
    if not digest.endswith(recorded_digest):
        logger.warning(
            "The labels differ from those that the run started with, which an earlier version "
            "read. The run continues with the labels as they are read now."
        )
    return recorded_digest


def _get_comparable_values(
    recorded: dict[str, Any], after: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the recorded config's values and the current ones, `after`, in one schema."""
    before = copy.deepcopy(get_recorded_config(recorded).values)
    if solver := before.get("SOLVER"):
        solver_with_defaults = {**get_cfg().SOLVER, **solver}
        steps, max_iter = solver_with_defaults["STEPS"], solver_with_defaults["MAX_ITER"]
        if max_iter != recorded["max_iter"]:
            solver["STEPS"] = scale_milestones(steps, max_iter, recorded["max_iter"])
    if is_legacy_config(before) and "dataloader" in after:
        # Its `train` holds only options, which are compared separately.
        data, _ = before.pop("data"), before.pop("train")
        resize = to_json(build_resize_node(ResizeSpec(**data["framing"])))
        before["augmentations"] = [resize, *data["augmentations"]]
        multiplier = after["lr_multiplier"]
        is_warmup = multiplier["_target_"] == "WarmupParamScheduler"
        multiplier = multiplier["scheduler"] if is_warmup else multiplier
        if multiplier == {"_target_": "LinearParamScheduler", "start_value": 1, "end_value": 1}:
            multiplier = {"_target_": "ConstantParamScheduler", "value": 1.0}
        after = {
            "model": after["model"],
            "optimizer": after["optimizer"],
            "lr_multiplier": multiplier,
            "augmentations": after["dataloader"]["train"]["mapper"].get("augmentations"),
        }
    return before, after


def _find_changes(
    adapter: ConfigAdapter,
    before: Any,
    after: Any,
    key_path: tuple[str, ...],
    ignored_keys: Collection[str],
) -> Iterator[str]:
    if ".".join(key_path) in ignored_keys:
        return
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if not (isinstance(before, dict) and isinstance(after, dict)):
        if before != after:
            yield f"{'.'.join(key_path)} was {before} and is now {after}"
        return
    for key in before | after:
        child_path = (*key_path, str(key))
        is_section = isinstance((before | after)[key], dict)
        if key in before or is_section or not adapter.is_added_key(child_path):
            default: Any = {} if is_section else "the default"
            children = before.get(key, default), after.get(key, default)
            yield from _find_changes(adapter, *children, child_path, ignored_keys)
