"""An optimizer that learns much more than AdamW from a short run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from plate_det2.modeling.amp import get_autocast_dtype

# Smaller layers, such as the predictors, are left to AdamW.
MIN_MATRIX_SIDE = 32
# About the size of an AdamW update, so that both share one learning rate.
UPDATE_RMS = 0.3
BLOCK_ROWS = 64
NEWTON_SCHULZ_STEPS = 4


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for convolutions and matrices, and AdamW for the rest.

    A layer moves along its orthogonalized momentum, so rare directions advance as fast as common
    ones. torch's own Muon takes no convolutions, and whole matrices cost half a step on a CPU:
    here blocks of rows are orthogonalized separately.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Otherwise a GradScaler relies on the fused AdamW to skip a step that overflowed.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the parameters. The gradients of matrices are consumed."""
        layers_by_row_count = defaultdict(list)
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None and _is_matrix(param):
                    blocks = _split_into_blocks(self._apply_momentum(param, group["betas"][0]))
                    layers_by_row_count[blocks.shape[1]].append((param, group, blocks))
        for layers in layers_by_row_count.values():
            updates = _orthogonalize([blocks for _, _, blocks in layers])
            for (param, group, _), update in zip(layers, updates, strict=True):
                lr = group["lr"]  # a tensor in a CUDA graph
                lr = lr if isinstance(lr, Tensor) else param.new_full((), lr)
                kernel = param.movedim(1, -1).mul_(1 - lr * group["weight_decay"])
                update_scale = UPDATE_RMS * max(update.shape[1:]) ** 0.5
                kernel.addcmul_(update.view(kernel.shape), lr, value=-update_scale)
        super().step()

    def _apply_momentum(self, param: Tensor, beta: float) -> Tensor:
        """Return the Nesterov update, and clear the gradient so that AdamW skips `param`."""
        gradient, param.grad = param.grad, None
        assert gradient is not None
        if not (state := self.state[param]):
            state["momentum"] = torch.zeros_like(param)
            state["step"] = torch.zeros(())  # AdamW expects one in every state
        return gradient.lerp_(state["momentum"].lerp_(gradient, 1 - beta), beta)


def _is_matrix(param: Tensor) -> bool:
    return param.ndim > 1 and min(len(param), param.numel() // len(param)) >= MIN_MATRIX_SIDE


def _split_into_blocks(update: Tensor) -> Tensor:
    rows = len(update) if len(update) % BLOCK_ROWS else BLOCK_ROWS
    # In this order, a channels-last kernel needs no copy.
    return update.movedim(1, -1).reshape(len(update) // rows, rows, -1)


def _orthogonalize(layers: list[Tensor]) -> Iterator[Tensor]:
    """Map the singular values of each (blocks, rows, columns) tensor to about 1.

    Newton-Schulz multiplies X by polynomials in X X^T. Gathering those in one small matrix
    touches the wide X twice, not twice a step, and batches all layers in each step.
    """
    gram = torch.cat([x @ x.mT for x in layers])
    trace = gram.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-24
    identity = torch.eye(gram.shape[1], device=gram.device)
    gram, product = gram / trace, identity * trace.rsqrt()
    for step in range(NEWTON_SCHULZ_STEPS):
        # The authors' quintic.
        factor = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315).add_(identity, alpha=3.4445)
        product = factor @ product
        if step < NEWTON_SCHULZ_STEPS - 1:
            gram = factor @ gram @ factor
    products = product.to(get_autocast_dtype(gram.device)).split([len(x) for x in layers])
    return (product @ x.to(product.dtype) for product, x in zip(products, layers, strict=True))
