"""Mixed precision for a model's convolutions and hidden layers, with its geometry left in float32.

Autocast around the whole model would not do: Detectron2's RoIAlign casts the boxes to the
features' type, and bfloat16 cannot tell pixel 300 from 301.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor, nn

AUTOCAST_MODULES = (
    "backbone",
    "proposal_generator.rpn_head",
    "roi_heads.box_head",
    "roi_heads.mask_head",
)


def get_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return the 16-bit dtype that `device` computes natively, or float32: emulation is slower."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def autocast_to(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context that is disabled for float32, and that a CUDA graph can hold."""
    is_enabled = dtype != torch.float32
    return torch.autocast(
        device.type, dtype if is_enabled else None, is_enabled, cache_enabled=False
    )


@contextmanager
def mixed_precision(model: GeneralizedRCNN, dtype: torch.dtype) -> Iterator[None]:
    """Within the block, the `AUTOCAST_MODULES` of `model` compute in `dtype` and return float32."""
    autocast = ExitStack()

    def enter_autocast(module: nn.Module, inputs: Any) -> None:
        autocast.enter_context(autocast_to(model.device, dtype))

    def exit_autocast(module: nn.Module, inputs: Any, output: Any) -> Any:
        autocast.close()
        return _cast_to_float32(output)

    modules = dict(model.named_modules())
    with autocast, ExitStack() as hooks:
        for name in AUTOCAST_MODULES if dtype != torch.float32 else ():
            if name in modules:
                hooks.enter_context(modules[name].register_forward_pre_hook(enter_autocast))
                hooks.enter_context(modules[name].register_forward_hook(exit_autocast))
        yield


def _cast_to_float32(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cast_to_float32(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_cast_to_float32(item) for item in value)
    return value.float() if isinstance(value, Tensor) else value
