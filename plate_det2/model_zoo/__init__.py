"""The shipped configs and models, with the functions of `detectron2.model_zoo`."""

from pathlib import Path
from typing import Any

from plate_det2.checkpoint.resolve import CONFIGS, MODELS, get_zoo_path
from plate_det2.errors import InputError

__all__ = ["CONFIGS", "get", "get_checkpoint_url", "get_config", "get_config_file"]


def get_config_file(config_path: str) -> str:
    """Return the full path of a shipped config, such as "electrolyzer/improved_R_50_FPN.yaml"."""
    if not (CONFIGS / config_path).is_file():
        raise InputError(f"There is no config {config_path} in {CONFIGS}.")
    return str(CONFIGS / config_path)


def get_checkpoint_url(config_path: str) -> str:
    """Return the path of the model that was trained with a shipped config."""
    for name, config in MODELS.items():
        if Path(config_path).with_suffix("") == Path(config):
            return str(get_zoo_path(name))
    raise InputError(
        f"No trained model comes with {config_path}; one does with {', '.join(MODELS.values())}."
    )


def get_config(config_path: str, trained: bool = False) -> Any:
    """Load a shipped config: a `CfgNode` for .yaml, a LazyConfig for .py.

    Args:
        config_path: Relative to the shipped configs directory.
        trained: Set its weights to the trained model, instead of the pretrained backbone.
    """
    return _load_adapter(config_path, trained).config


def get(config_path: str, trained: bool = False, device: str | None = None) -> Any:
    """Build the model of a shipped config, with its trained weights or pretrained backbone."""
    from plate_det2.modeling.weights import load_weights

    adapter = _load_adapter(config_path, trained)
    model = adapter.build_model()
    load_weights(model, adapter.options.weights, strict=trained)
    return model.to(device or adapter.options.get_device())


def _load_adapter(config_path: str, trained: bool) -> Any:
    from plate_det2.checkpoint.metadata import read_metadata
    from plate_det2.config import load_config
    from plate_det2.modeling.path_handler import ZOO_PREFIX

    adapter = load_config(Path(get_config_file(config_path)))
    if trained:
        checkpoint = get_checkpoint_url(config_path)
        # Detectron2's checkpointer reads this URI, but not a .safetensors path.
        uri = ZOO_PREFIX + Path(checkpoint).stem
        adapter.use_trained_model(read_metadata(Path(checkpoint)), uri)
    return adapter
