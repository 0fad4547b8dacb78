"""Find faults in infrared images. Names are imported on first use, so that torch is optional."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# These libraries send telemetry unless the variable is set before they are imported.
for _name in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ.setdefault(_name, "1")

_MODULE_BY_NAME = {
    "Detector": "plate_det2.inference.detector",
    "InputError": "plate_det2.errors",
    "add_plate_config": "plate_det2.modeling",
    "read_image": "plate_det2.images",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
