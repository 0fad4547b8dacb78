"""One interface over yacs configs and LazyConfigs, so that one trainer serves both."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.modeling import GeneralizedRCNN

from plate_det2.checkpoint.metadata import StoredConfig
from plate_det2.checkpoint.resolve import CONFIGS
from plate_det2.config.adapter import ConfigAdapter, TrainOptions, wrap_config_errors
from plate_det2.config.lazy import SECTIONS, LazyAdapter
from plate_det2.config.yacs import YacsAdapter
from plate_det2.errors import InputError
from plate_det2.modeling import recipes
from plate_det2.utils.stored_keys import reject_unknown_keys

__all__ = [
    "ConfigAdapter",
    "LazyAdapter",
    "TrainOptions",
    "YacsAdapter",
    "build_stored_model",
    "load_config",
    "resolve_config_path",
    "restore_config",
]


# Version 0.1 stored "data" in place of "dataloader".
_STORED_SECTIONS = (*SECTIONS, "data")


def resolve_config_path(name: str) -> Path:
    """Return `name` as a path or, if no such file exists, the shipped config of that name."""
    return CONFIGS / name if (CONFIGS / name).is_file() and not Path(name).exists() else Path(name)


def load_config(path: Path, overrides: Sequence[str] = ()) -> ConfigAdapter:
    """Read a .yaml config with "KEY VALUE" overrides, or a .py one with "key=value"."""
    if not path.is_file():
        raise InputError(f"There is no config file {path}.")
    with wrap_config_errors(path.name):
        return (LazyAdapter if path.suffix == ".py" else YacsAdapter).load(path, overrides)


def restore_config(stored: StoredConfig) -> ConfigAdapter:
    """Rebuild a stored config. It can name only targets on the allow-list."""
    with wrap_config_errors("The model's config"):
        if stored.style == "yacs":
            return YacsAdapter.restore(stored.values)
        reject_unknown_keys(stored.values, _STORED_SECTIONS, "The stored config")
        return LazyAdapter(recipes.restore(stored.values))


def build_stored_model(stored: StoredConfig) -> GeneralizedRCNN:
    """Build the model of a stored config, with initial weights, on the CPU."""
    if stored.style == "yacs":
        return restore_config(stored).build_model()
    reject_unknown_keys(stored.values, _STORED_SECTIONS, "The stored config")
    # Only the model's targets have to be on the allow-list, not those of its training.
    with wrap_config_errors("The model's config"):
        return LazyAdapter.instantiate_model(recipes.restore(stored.values["model"]))
