"""Frozen batch norms folded into their convolutions, with the same gradients."""

import copy

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn


class FoldedBackbone:
    """Call a backbone with `conv(x, weight * scale, shift)` in place of each `norm(conv(x))`.

    Only norms that use their running statistics are folded. The fold is recomputed in each call,
    so it follows the weights, and it saves two passes over each activation in both directions.
    """

    def __init__(self, backbone: nn.Module) -> None:
        self._convs = {
            name: module
            for name, module in backbone.named_modules()
            if type(module) is Conv2d and module.bias is None and _is_frozen(module.norm)
        }
        shared = {id(tensor): tensor for tensor in (*backbone.parameters(), *backbone.buffers())}
        self._backbone = copy.deepcopy(backbone, shared)
        for name in self._convs:
            self._backbone.get_submodule(name).norm = None  # type: ignore[assignment]

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """Return the backbone's features of (N, C, H, W) normalized images."""
        tensors: dict[str, Tensor] = {}
        # Separately, so that frozen stages do not come to need a backward pass.
        for is_trainable in (False, True):
            convs = {
                name: conv
                for name, conv in self._convs.items()
                if conv.norm.weight.requires_grad == is_trainable
            }
            tensors |= _fold_norms(convs) if convs else {}
        return torch.func.functional_call(self._backbone, tensors, (images,), tie_weights=False)


def _is_frozen(norm: nn.Module | None) -> bool:
    return type(norm) is FrozenBatchNorm2d or (type(norm) is nn.BatchNorm2d and not norm.training)


def _fold_norms(convs: dict[str, Conv2d]) -> dict[str, Tensor]:
    # All norms are concatenated, which takes a few kernels instead of a few for each.
    norms = [conv.norm for conv in convs.values()]
    variances = torch._foreach_add([norm.running_var for norm in norms], [n.eps for n in norms])
    scales = torch.cat([norm.weight for norm in norms]) * torch.cat(variances).rsqrt()
    means = torch.cat([norm.running_mean for norm in norms])
    shifts = torch.cat([norm.bias for norm in norms]) - means * scales
    sizes, tensors = [conv.out_channels for conv in convs.values()], {}
    for (name, conv), scale, shift in zip(
        convs.items(), scales.split(sizes), shifts.split(sizes), strict=True
    ):
        tensors[f"{name}.weight"] = conv.weight * scale[:, None, None, None]
        tensors[f"{name}.bias"] = shift
    return tensors
