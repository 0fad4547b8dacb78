"""Reading weights from .safetensors, .pth and .pkl files, without running code from them."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from detectron2.utils.file_io import PathManager
from torch import Tensor

from plate_det2.checkpoint.metadata import (
    METADATA_KEY,
    ModelMetadata,
    find_metadata,
    parse_metadata,
)
from plate_det2.checkpoint.resolve import resolve_model_path
from plate_det2.errors import InputError
from plate_det2.modeling.path_handler import remove_zoo_prefix


@dataclass
class WeightFile:
    """The content of a weights file.

    Attributes:
        author: The "__author__" of a Detectron2 .pkl file.
        metadata: Present if plate_det2 wrote the file.
    """

    tensors: dict[str, Tensor]
    author: str = ""
    metadata: ModelMetadata | None = None
    path: Path | None = None

    @property
    def has_torchvision_names(self) -> bool:
        """Whether it is a ResNet from torchvision or timm."""
        return "layer1.0.conv1.weight" in self.tensors


def resolve_weights_path(uri: str) -> Path:
    """Resolve as `resolve_model_path` does, and also the URIs of Detectron2's model zoo."""
    uri = remove_zoo_prefix(uri)
    if not uri.startswith(("detectron2://", "https://dl.fbaipublicfiles.com/")):
        return resolve_model_path(uri)
    try:
        return Path(PathManager.get_local_path(uri))
    except OSError as error:
        raise InputError(f"Cannot download {uri}: {error}") from error


def read_weights(uri: str) -> WeightFile:
    """Read the tensors of any file that `resolve_weights_path` finds, on the CPU."""
    path = resolve_weights_path(uri)
    if path.suffix.lower() not in (".pth", ".pt", ".bin", ".pkl"):
        metadata = find_metadata(path)
        return WeightFile(safetensors.torch.load_file(path), metadata=metadata, path=path)
    try:
        if path.suffix.lower() == ".pkl":
            with path.open("rb") as stream:
                content = _ArrayUnpickler(stream, encoding="latin1").load()
            author = content.get("__author__", "Caffe2")
        else:
            content, author = torch.load(path, map_location="cpu", weights_only=True), ""
        arrays = next((content[key] for key in ("model", "blobs") if key in content), content)
        tensors = {
            key.removeprefix("module."): torch.as_tensor(value)
            for key, value in arrays.items()
            if hasattr(value, "shape") and not key.endswith("_momentum")
        }
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"Cannot read {path}: it is damaged, or holds more than plain weights."
        ) from error
    metadata_json = content.get(METADATA_KEY)
    metadata = parse_metadata(metadata_json, path) if metadata_json else None
    return WeightFile(tensors, author, metadata, path)


class _ArrayUnpickler(pickle.Unpickler):
    ALLOWED = frozenset(
        {
            ("collections", "OrderedDict"),
            ("_codecs", "encode"),
            ("numpy", "dtype"),
            ("numpy", "ndarray"),
            ("numpy.multiarray", "_reconstruct"),
            ("numpy.multiarray", "scalar"),
            ("numpy.numeric", "_frombuffer"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        # NumPy 2 renamed numpy.core to numpy._core.
        if (module.replace("._core", "").replace(".core", ""), name) not in self.ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not an array")
        return super().find_class(module, name)
