"""One optimizer step, through Detectron2's forward or through the static one."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.utils import comm
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from plate_det2.data.collate import PaddedBatch
from plate_det2.modeling.amp import mixed_precision
from plate_det2.modeling.mask_batches import pad_mask_rois
from plate_det2.modeling.static.rcnn import StaticRCNN


class TrainingStep(ABC):
    """Forward, backward, gradient clipping and the optimizer's update.

    Args:
        model: In training mode, on its device.
        optimizer: Its learning rates are read at each step.
        dtype: The autocast dtype. With float16, the loss is scaled.
        clip_norm: The greatest norm of the whole gradient, or 0 for no clipping.
    """

    def __init__(
        self,
        model: GeneralizedRCNN,
        optimizer: torch.optim.Optimizer,
        dtype: torch.dtype,
        clip_norm: float,
    ) -> None:
        self.model, self.optimizer, self.dtype, self.clip_norm = model, optimizer, dtype, clip_norm
        self.parameters = [param for group in optimizer.param_groups for param in group["params"]]
        self.scaler = torch.amp.GradScaler(model.device.type, enabled=dtype == torch.float16)

    @abstractmethod
    def run(self, batch: Any) -> dict[str, float]:
        """Train on `batch`, and return its losses.

        Raises:
            FloatingPointError: If a loss is not finite. The weights must not be saved then.
        """

    def backpropagate(self, losses: dict[str, Tensor]) -> None:
        """Replace the parameters' gradients with those of the summed `losses`."""
        self.optimizer.zero_grad()
        total: Any = sum(losses.values())
        self.scaler.scale(total).backward()

    def update_weights(self) -> None:
        """Clip the gradients and apply them."""
        self.scaler.unscale_(self.optimizer)
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.clip_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()


def read_losses(losses: dict[str, Tensor]) -> dict[str, float]:
    """Copy `losses` to the host, and raise `FloatingPointError` if one is not finite."""
    values = {name: loss.item() for name, loss in losses.items()}
    if not math.isfinite(sum(values.values())):
        raise FloatingPointError("The loss is not finite")
    return values


class DynamicStep(TrainingStep):
    """A step through the model's own forward, on a list of samples. It suits any architecture."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._forward: nn.Module = self.model
        if comm.get_world_size() > 1:
            devices = [self.model.device] if self.model.device.type == "cuda" else None
            # A config may leave a pyramid level unused.
            self._forward = DistributedDataParallel(
                self.model, devices, find_unused_parameters=True
            )

    def run(self, batch: list[dict[str, Any]]) -> dict[str, float]:
        """See `TrainingStep.run`."""
        with mixed_precision(self.model, self.dtype), pad_mask_rois(self.model):
            losses = self._forward(batch)
        # Reading the losses waits for a GPU, so it comes before the backward pass is queued.
        values = read_losses(losses)
        self.backpropagate(losses)
        self.update_weights()
        return values


class StaticStep(TrainingStep):
    """A step through `StaticRCNN`, run eagerly."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.static_model = StaticRCNN(self.model, self.dtype)
        self._norms = [part for part in self.model.modules() if isinstance(part, nn.BatchNorm2d)]
        if comm.get_world_size() > 1:
            for tensor in self.model.state_dict().values():
                _broadcast([tensor])

    def run(self, batch: PaddedBatch) -> dict[str, float]:
        """See `TrainingStep.run`."""
        losses = self.static_model.compute_losses(batch, skip_padding=not batch.images.is_cuda)
        values = read_losses(losses)
        self.backpropagate(losses)
        self.synchronize_processes()
        self.update_weights()
        return values

    def get_norm_statistics(self) -> list[Tensor]:
        """Return the running statistics that the next forward pass will update."""
        return [buffer for norm in self._norms if norm.training for buffer in norm.buffers()]

    def synchronize_processes(self) -> None:
        """Average the gradients over all processes, and take the first one's norm statistics."""
        if (process_count := comm.get_world_size()) == 1:
            return
        gradients = [param.grad for param in self.parameters if param.grad is not None]
        flat = _flatten(gradients).div_(process_count)
        distributed.all_reduce(flat)
        _copy_from_flat(gradients, flat)
        if statistics := [buffer for buffer in self.get_norm_statistics() if buffer.ndim]:
            _broadcast(statistics)


def _broadcast(tensors: list[Tensor]) -> None:
    distributed.broadcast(flat := _flatten(tensors), src=0)
    _copy_from_flat(tensors, flat)


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([_view_flat(tensor) for tensor in tensors])


def _copy_from_flat(tensors: list[Tensor], flat: Tensor) -> None:
    sizes = [tensor.numel() for tensor in tensors]
    torch._foreach_copy_([_view_flat(tensor) for tensor in tensors], flat.split(sizes))


def _view_flat(tensor: Tensor) -> Tensor:
    """View a dense tensor in its memory order, which `view(-1)` refuses for channels-last."""
    return tensor.as_strided((tensor.numel(),), (1,))
