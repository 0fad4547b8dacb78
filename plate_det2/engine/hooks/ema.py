"""An exponential moving average (EMA) of the weights."""

import copy
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.modeling import GeneralizedRCNN

from plate_det2.utils.stored_keys import reject_unknown_keys

UPDATE_PERIOD = 4
# The average covers about this fraction of the iterations so far, whatever the run's length.
AVERAGING_WINDOW_FRACTION = 0.1


class EMAHook(HookBase):
    """Averages the weights. Each later soup member adds its last iterations, with equal weight.

    Attributes:
        model: A copy of the trained model that holds the average.
    """

    checkpoint_key = "WeightAverage"

    def __init__(self, model: GeneralizedRCNN) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)
        self._averaged_tensors, self._trained_tensors = (
            [tensor for tensor in source.state_dict().values() if tensor.is_floating_point()]
            for source in (self.model, model)
        )
        self._window_length = 0.0

    def after_step(self) -> None:
        """Update the average."""
        soup = self.trainer.soup
        self.update(self.trainer.schedule.step_count, soup.member_index, soup.member_progress)

    def update(self, step_count: int, member_index: int = 0, member_progress: float = 0.0) -> None:
        """Add the current weights, after `step_count` iterations of the whole run."""
        if member_index == 0:
            self._window_length = AVERAGING_WINDOW_FRACTION * step_count
        elif member_progress >= 1 - AVERAGING_WINDOW_FRACTION:
            self._window_length += 1
        else:
            return
        if self._window_length <= UPDATE_PERIOD:
            torch._foreach_copy_(self._averaged_tensors, self._trained_tensors)
        elif step_count % UPDATE_PERIOD == 0:
            weight = UPDATE_PERIOD / self._window_length
            torch._foreach_lerp_(self._averaged_tensors, self._trained_tensors, weight)

    def state_dict(self) -> dict[str, Any]:
        """Return the state under its checkpoint keys."""
        return {"model": self.model.state_dict(), "steps": self._window_length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        reject_unknown_keys(state, self.state_dict(), "The checkpoint's EMA state")
        self.model.load_state_dict(state["model"])
        self._window_length = state["steps"]
