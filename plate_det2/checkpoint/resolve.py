"""Resolve a path, a zoo name or a Hugging Face URI to a verified local file."""

from pathlib import Path

from plate_det2.errors import InputError

MODEL_FILE = "model.safetensors"
_PACKAGED_CONFIGS = Path(__file__).parents[1] / "model_zoo/configs"
CONFIGS = _PACKAGED_CONFIGS if _PACKAGED_CONFIGS.is_dir() else Path(__file__).parents[2] / "configs"

# The trained models in the package, and their configs.
MODELS = {
    "simulated-cells": "lean/faster_rcnn_R_18",
    "simulated-substation": "lean/mask_rcnn_R_18",
}

# The packaged weights from which the default model starts.
STARTER = "starter"

# ImageNet backbones: the repository and the SHA-256 of its file.
BACKBONES = {
    "resnet18": (
        "timm/resnet18.tv_in1k",
        "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
    ),
    "resnet34": (
        "timm/resnet34.tv_in1k",
        "0bb82595a564991a9d424708b33f5d843f5aaed7f6c0886ff10849ff97022235",
    ),
    "resnet50": (
        "timm/resnet50.tv_in1k",
        "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
    ),
    "seresnet50": ("timm/seresnet50.a1_in1k", None),
}


def get_zoo_path(name: str) -> Path:
    """Return the .safetensors file of the zoo model `name`."""
    return Path(__file__).parents[1] / "model_zoo/models" / f"{name}.safetensors"


def resolve_model_path(model: str | Path) -> Path:
    """Return the local file of a model, and download it if necessary.

    Args:
        model: A file, a run directory, a zoo name, a key of `BACKBONES`, or a Hugging Face URI.
    """
    path, uri = Path(model), str(model)
    for candidate in (path, path / MODEL_FILE):
        if candidate.is_file():
            return candidate
    if uri in (*MODELS, STARTER):
        return get_zoo_path(uri)
    if uri.removesuffix(".onnx") in MODELS:
        return get_zoo_path(path.stem).with_suffix(".onnx")
    if uri == "rules":
        raise InputError(
            "The rules detector has no weights. Only evaluate, predict and inspect accept it."
        )
    # Importing huggingface_hub is slow, and local models do not need it.
    from plate_det2.checkpoint.hub import download_file, parse_hub_uri

    hub_uri, pinned_sha256 = uri, None
    if uri in BACKBONES:
        repository, pinned_sha256 = BACKBONES[uri]
        hub_uri = f"hf://{repository}"
    if parsed_uri := parse_hub_uri(hub_uri):
        return download_file(parsed_uri, MODEL_FILE, pinned_sha256)
    raise InputError(
        f"There is no model file {uri}. Give a path, a Hugging Face URI such as "
        f"hf://owner/repository, or one of: {', '.join([*MODELS, STARTER, *BACKBONES])}."
    )
