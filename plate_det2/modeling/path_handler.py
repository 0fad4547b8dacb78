"""`plate-det2://` URIs, through which Detectron2's own checkpointer reads our weights."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from iopath.common.file_io import PathHandler

ZOO_PREFIX = "plate-det2://"
# After a ResNet's name: add the gates with which an SE-ResNet computes the same features.
IDENTITY_SE_SUFFIX = "+identity-se"


def remove_zoo_prefix(uri: str) -> str:
    """Return the name or path in a `plate-det2://` URI. Any other `uri` is returned as it is."""
    if not uri.startswith(ZOO_PREFIX):
        return uri
    return uri.removeprefix(ZOO_PREFIX).removesuffix(IDENTITY_SE_SUFFIX)


class ZooPathHandler(PathHandler):
    """Converts a zoo name or a model's path to a temporary .pth with Detectron2's tensor names."""

    @cached_property
    def _directory(self) -> tempfile.TemporaryDirectory:
        return tempfile.TemporaryDirectory(prefix="plate_det2_")

    def _get_supported_prefixes(self) -> list[str]:
        return [ZOO_PREFIX]

    def _get_local_path(self, path: str, force: bool = False, **kwargs: Any) -> str:
        from plate_det2.modeling.weights import convert_for_detectron2  # It imports this package.

        tensors = convert_for_detectron2(path, path.endswith(IDENTITY_SE_SUFFIX))
        local_path = Path(tempfile.mkdtemp(dir=self._directory.name), "model.pth")
        torch.save({"model": tensors}, local_path)
        return str(local_path)

    def _open(self, path: str, mode: str = "r", buffering: int = -1, **kwargs: Any) -> Any:
        return Path(self._get_local_path(path)).open(mode, buffering)
