"""Detectron2's trainer, on a schedule that may be a time budget."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from detectron2.engine import HookBase, SimpleTrainer
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import nn

from plate_det2.engine.model_soup import ModelSoupSchedule
from plate_det2.engine.schedule import TrainingSchedule
from plate_det2.engine.steps import TrainingStep
from plate_det2.utils.stored_keys import reject_unknown_keys

# BatchNorm's running statistics need about this many iterations to lose their initial values.
MIN_ITERATIONS_BEFORE_NORM_FREEZE = 50


class PlateTrainer(SimpleTrainer):
    """A `SimpleTrainer` whose length and learning rate follow a `TrainingSchedule`.

    With several processes, all take their progress from the main process.

    Args:
        step: Holds the model and the optimizer, whose initial learning rates are the base rates.
        data_loader: An infinite iterator of this process's batches, in the format of `step`.
        schedule: Decides when training ends.
        lr_multiplier: Maps a soup member's progress, in [0, 1), to a learning rate factor.
        norm_freeze_fraction: From this progress on, BatchNorm uses its running statistics.
        soup_member_count: The number of model soup members. 1 is ordinary training.
        seed: Seeds the sampling of anchors and RoIs.

    Attributes:
        unwrapped_model: The model without a DDP wrapper.
        stop_requested: Set it in any process to stop after the current iteration.
    """

    def __init__(
        self,
        step: TrainingStep,
        data_loader: Iterator[Any],
        *,
        schedule: TrainingSchedule,
        lr_multiplier: Callable[[float], float],
        norm_freeze_fraction: float,
        soup_member_count: int,
        seed: int,
    ) -> None:
        super().__init__(step.model, data_loader, step.optimizer)
        self.step, self.unwrapped_model = step, step.model
        self.schedule, self.lr_multiplier = schedule, lr_multiplier
        self.dtype, self.scaler, self.seed = step.dtype, step.scaler, seed
        self.base_lrs = [group["lr"] for group in step.optimizer.param_groups]
        self.trainable_params = step.parameters
        self.norm_freeze_fraction = norm_freeze_fraction
        self._norms = [
            module for module in step.model.modules() if isinstance(module, nn.BatchNorm2d)
        ]
        self.soup = ModelSoupSchedule(step.model, soup_member_count)
        self.stop_requested = False

    def train(self) -> None:
        """Train until the schedule is finished or a stop is requested."""
        self.iter = self.start_iter = self.schedule.step_count
        self.max_iter = self.schedule.max_iter
        with EventStorage(self.start_iter) as self.storage:
            try:
                self.before_train()
                while self._should_continue():
                    self.iter = self.schedule.step_count
                    self.before_step()
                    self.run_step()
                    # Detectron2's hooks recognize the last iteration by `max_iter`.
                    self.max_iter = self.schedule.estimate_max_iter()
                    self.after_step()
                self.max_iter = self.schedule.estimate_max_iter()
            finally:
                self.after_train()

    def run_step(self) -> None:
        """Train on one batch, and advance the schedule."""
        start_time = time.monotonic()
        batch = next(self._data_loader_iter)
        data_time = time.monotonic() - start_time
        # With a seed per iteration, a resumed run samples the same RoIs as an uninterrupted one.
        seed = hash((self.seed, comm.get_rank(), self.iter)) % 2**32
        torch.default_generator.manual_seed(seed)
        if self.unwrapped_model.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self.soup.update(self.schedule.progress)
        self._update_lrs()
        self._freeze_norms_if_due()

        losses = self.step.run(batch)
        self.storage.put_scalars(**losses, total_loss=sum(losses.values()), data_time=data_time)
        self.schedule.advance(time.monotonic() - start_time)

    def _update_lrs(self) -> None:
        factor = self.schedule.get_warmup_factor() * self.lr_multiplier(self.soup.member_progress)
        for group, base_lr in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = base_lr * factor
        self.storage.put_scalar("lr", max(self.base_lrs) * factor, smoothing_hint=False)

    def _freeze_norms_if_due(self) -> None:
        """Switch to running statistics, which inference uses and a few crops estimate badly."""
        is_due = self.soup.member_progress >= self.norm_freeze_fraction
        if is_due and self.iter >= MIN_ITERATIONS_BEFORE_NORM_FREEZE:
            for norm in self._norms:
                norm.eval()

    def _should_continue(self) -> bool:
        states = comm.all_gather((self.schedule.progress, self.stop_requested))
        self.schedule.progress = states[0][0]
        return not (self.schedule.is_finished or any(requested for _, requested in states))

    def _get_stateful_hooks(self) -> dict[str, HookBase]:
        """Return the hooks that have a state, by `checkpoint_key` or else by class name."""
        return {
            getattr(hook, "checkpoint_key", type(hook).__qualname__): hook
            for hook in self._hooks
            if hook.state_dict()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return everything that an exact resume needs."""
        return {
            "iteration": self.iter,
            "hooks": {key: hook.state_dict() for key, hook in self._get_stateful_hooks().items()},
            "optimizer": self.optimizer.state_dict(),
            "model": self.unwrapped_model.state_dict(),
            "schedule": self.schedule.state_dict(),
            "rounds": self.soup.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`. An unknown key raises `InputError`."""
        reject_unknown_keys(state, self.state_dict(), "The checkpoint")
        self.iter = state["iteration"]
        hooks = self._get_stateful_hooks()
        if comm.is_main_process():  # The other processes have only the user's hooks.
            reject_unknown_keys(state["hooks"], hooks, "The checkpoint's hook state")
        for key in hooks.keys() & state["hooks"].keys():
            hooks[key].load_state_dict(state["hooks"][key])
        self.optimizer.load_state_dict(state["optimizer"])
        self.unwrapped_model.load_state_dict(state["model"])
        self.schedule.load_state_dict(state["schedule"])
        self.soup.load_state_dict(state["rounds"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
