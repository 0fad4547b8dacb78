"""The static step, replayed as CUDA graphs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor

from plate_det2.data.collate import PADDING_BOX, PaddedBatch
from plate_det2.engine.cuda_graph import capture_graph
from plate_det2.engine.steps import DynamicStep, StaticStep, TrainingStep, read_losses
from plate_det2.layers.triton_support import supports_triton
from plate_det2.modeling import Muon
from plate_det2.modeling.static.rcnn import find_unsupported_part

logger = logging.getLogger(__name__)

# A graph also serves smaller batches, up to these multiples of their pixels and object count.
MAX_PIXEL_RATIO, MAX_OBJECT_RATIO = 1.4, 4
MIN_OBJECT_CAPACITY = 16
# Past this many graphs, a batch takes any graph that holds it, or else runs eagerly.
MAX_GRAPH_COUNT = 24
# Their fused forms take a tensor as the learning rate. Any other optimizer runs eagerly.
CAPTURABLE_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, Muon)


class BatchShape(NamedTuple):
    """The dimensions of a `PaddedBatch` that vary during a run."""

    height: int
    width: int
    object_count: int

    @classmethod
    def measure(cls, batch: PaddedBatch, multiple: int) -> "BatchShape":
        """Return the shape of `batch`, with its sides rounded up to `multiple`."""
        height, width = (side + -side % multiple for side in batch.images.shape[2:])
        return cls(height, width, batch.gt_classes.shape[1])

    def holds(self, other: "BatchShape") -> bool:
        """Return whether no dimension of `other` is greater."""
        return all(capacity >= size for capacity, size in zip(self, other, strict=True))


def select_bucket(shape: BatchShape, buckets: list[BatchShape]) -> BatchShape | None:
    """Choose the padded shape for a batch: one of `buckets`, a new one, or None to run eagerly."""
    candidates = sorted(
        (bucket for bucket in buckets if bucket.holds(shape)),
        key=lambda bucket: (bucket.height * bucket.width, bucket.object_count),
    )
    capacity = max(MIN_OBJECT_CAPACITY, 1 << (shape.object_count - 1).bit_length())
    for bucket in candidates:
        is_tight = bucket.height * bucket.width <= MAX_PIXEL_RATIO * shape.height * shape.width
        if is_tight and bucket.object_count <= MAX_OBJECT_RATIO * capacity:
            return bucket
    if len(buckets) < MAX_GRAPH_COUNT:
        return shape._replace(object_count=capacity)
    return candidates[0] if candidates else None


def allocate_batch(batch: PaddedBatch, shape: BatchShape) -> PaddedBatch:
    """Allocate input buffers for batches like `batch`, up to `shape`."""
    rows = (len(batch.images), shape.object_count)
    return PaddedBatch(
        batch.images.new_zeros(*batch.images.shape[:2], shape.height, shape.width),
        torch.zeros_like(batch.box_limits),
        batch.gt_boxes.new_tensor(PADDING_BOX).repeat(*rows, 1),
        batch.gt_classes.new_full(rows, -1),
        batch.gt_masks.new_zeros(*rows, *batch.gt_masks.shape[2:]),
    )


def copy_batch(batch: PaddedBatch, buffers: PaddedBatch) -> None:
    """Copy `batch` into `buffers`. The limits and classes mask what earlier batches left."""
    buffers.gt_classes.fill_(-1)
    for field, buffer in zip(batch, buffers, strict=True):
        buffer[tuple(map(slice, field.shape))].copy_(field)


class CudaGraphStep(StaticStep):
    """One graph for the forward and backward passes of each bucket, and one for the update.

    Between the two, processes average their gradients and the losses start their way to the
    host. So the host reads them, and runs the hooks, while the GPU updates the weights.
    If a capture fails or its replay differs from an eager call, training continues eagerly.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.uses_graphs = True
        self._graphs: dict[BatchShape, tuple[torch.cuda.CUDAGraph, PaddedBatch]] = {}
        self._graph_key: tuple = ()
        self._update_graph: torch.cuda.CUDAGraph | None = None
        self._optimizer_settings: list[dict[str, Any]] = []
        self._memory_pool: Any = None
        self._loss_names: list[str] = []
        self._gradients: dict[Tensor, Tensor] = {}
        self._lrs = [self.model.pixel_mean.new_zeros(()) for _ in self.optimizer.param_groups]

    def run(self, batch: PaddedBatch) -> dict[str, float]:
        """See `TrainingStep.run`."""
        if not self.uses_graphs:
            return super().run(batch)
        if not self._loss_names:
            return self._run_first_step(batch)
        self._get_gradient_function(batch)()
        self._host_losses.copy_(self._losses, non_blocking=True)
        losses_copied = torch.cuda.current_stream().record_event()
        self._attach_gradients()
        self.synchronize_processes()
        self._get_update_function()()
        losses_copied.synchronize()
        return read_losses(dict(zip(self._loss_names, self._host_losses, strict=True)))

    def _run_first_step(self, batch: PaddedBatch) -> dict[str, float]:
        """Run eagerly, which compiles the kernels and creates the optimizer's state."""
        losses = self.static_model.compute_losses(batch)
        values = read_losses(losses)
        self.backpropagate(losses)
        used = [param for param in self.parameters if param.grad is not None]
        # Padded, since the multi-tensor kernels are vectorized only for aligned addresses.
        sizes = [param.numel() + -param.numel() % 4 for param in used]
        self._flat_gradient = used[0].new_zeros(sum(sizes))
        self._gradients = {
            param: part.as_strided(param.shape, param.stride())
            for param, part in zip(used, self._flat_gradient.split(sizes), strict=True)
        }
        self._loss_names = list(losses)
        self._losses = batch.gt_boxes.new_zeros(len(losses))
        self._host_losses = self._losses.cpu().pin_memory()
        self.synchronize_processes()
        self.update_weights()
        return values

    def _get_gradient_function(self, batch: PaddedBatch) -> Callable[[], None]:
        key = (self.static_model.get_norm_modes(), batch.images.dtype, batch.images.shape[:2])
        if key != self._graph_key:
            self._graph_key, self._graphs = key, {}
            self._memory_pool = torch.cuda.graph_pool_handle()
        shape = BatchShape.measure(batch, max(self.model.backbone.size_divisibility, 1))
        eager_function = partial(self._compute_gradients, batch)
        if (bucket := select_bucket(shape, list(self._graphs))) is None:
            return eager_function
        if bucket not in self._graphs:
            copy_batch(batch, buffers := allocate_batch(batch, bucket))
            outputs = [self._losses.zero_(), self._flat_gradient.zero_()]
            outputs += self.get_norm_statistics()
            function = partial(self._compute_gradients, buffers)
            if not (graph := self._capture(function, outputs, self._memory_pool)):
                return eager_function
            self._graphs[bucket] = (graph, buffers)
        graph, buffers = self._graphs[bucket]
        copy_batch(batch, buffers)
        return graph.replay

    def _compute_gradients(self, batch: PaddedBatch) -> None:
        losses = self.static_model.compute_losses(batch)
        self.backpropagate(losses)
        self._losses.copy_(torch.stack([losses[name].detach() for name in self._loss_names]))
        gradients: Any = [param.grad for param in self._gradients]
        torch._foreach_copy_(list(self._gradients.values()), gradients)
        self.optimizer.zero_grad()

    def _attach_gradients(self) -> None:
        for param, gradient in self._gradients.items():
            param.grad = gradient

    def _get_update_function(self) -> Callable[[], None]:
        groups = self.optimizer.param_groups
        is_capturable = type(self.optimizer) in CAPTURABLE_OPTIMIZERS and groups[0].get("fused")
        # The loss scaler decides on the host whether to skip a step.
        if not (self.uses_graphs and is_capturable) or self.scaler.is_enabled():
            return self.update_weights
        # The graph holds the other settings as constants, and a hook may change them.
        settings = [{**group, "params": None, "lr": None} for group in groups]
        self._optimizer_settings = self._optimizer_settings or settings
        if settings != self._optimizer_settings:
            return self.update_weights
        for lr, group in zip(self._lrs, groups, strict=True):
            lr.fill_(group["lr"])
        if self._update_graph is None:
            self._update_graph = self._capture(
                self._update_from_buffers, self._get_update_outputs()
            )
            self._attach_gradients()
        return self._update_graph.replay if self._update_graph else self.update_weights

    def _update_from_buffers(self) -> None:
        self._attach_gradients()
        with use_tensor_lrs(self.optimizer, self._lrs):
            self.update_weights()

    def _get_update_outputs(self) -> list[Tensor]:
        states = [value for state in self.optimizer.state.values() for value in state.values()]
        on_device = [value for value in states if isinstance(value, Tensor) and value.is_cuda]
        return [*self._gradients, self._flat_gradient, *on_device]

    def _capture(self, *arguments: Any) -> torch.cuda.CUDAGraph | None:
        try:
            return capture_graph(*arguments)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0]
            logger.warning("Training continues without CUDA graphs, and more slowly: %s", cause)
            self.uses_graphs, self._graphs, self._update_graph = False, {}, None
            return None


@contextmanager
def use_tensor_lrs(optimizer: torch.optim.Optimizer, lrs: list[Tensor]) -> Iterator[None]:
    """Make `optimizer` capturable within the block. Schedulers and checkpoints keep floats."""
    originals = [dict(group) for group in optimizer.param_groups]
    for group, lr in zip(optimizer.param_groups, lrs, strict=True):
        group["lr"] = lr
        if "capturable" in group:
            group["capturable"] = lr.is_cuda
    try:
        yield
    finally:
        for group, original in zip(optimizer.param_groups, originals, strict=True):
            group.update(original)


def build_training_step(
    model: GeneralizedRCNN,
    optimizer: torch.optim.Optimizer,
    dtype: torch.dtype,
    clip_norm: float,
    has_custom_loader: bool = False,
) -> TrainingStep:
    """Build the fastest step that supports `model` and the loader, and log the choice."""
    step_type: type[TrainingStep] = StaticStep
    if reason := "the loader is custom" if has_custom_loader else find_unsupported_part(model):
        step_type, description = DynamicStep, f"Detectron2's ordinary forward, since {reason}"
    elif supports_triton(model.device):
        step_type, description = CudaGraphStep, "static shapes, replayed as CUDA graphs"
    elif model.device.type == "cuda":
        description = "static shapes without CUDA graphs, which need a working Triton"
    else:
        description = "static shapes, run eagerly"
    logger.info("Training step: %s.", description)
    return step_type(model, optimizer, dtype, clip_norm)
