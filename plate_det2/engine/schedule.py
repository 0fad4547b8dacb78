"""The progress of a run, measured in iterations or in wall-clock time."""

import statistics
import time
from collections import deque
from typing import Any

from plate_det2.utils.stored_keys import reject_unknown_keys

MAX_WARMUP_FRACTION = 0.1
MIN_WARMUP_FACTOR = 0.001


class TrainingSchedule:
    """Tracks `progress` from 0 to 1 over `max_iter` iterations, or over a time budget.

    Args:
        max_iter: The number of iterations, unless there is a time budget.
        budget_seconds: The time budget, or 0 for none.
        warmup_iters: The length of the capped linear warm-up, or 0 for none.
        start_time: The `time.monotonic()` from which the budget counts.

    Attributes:
        step_count: The number of completed iterations.
        reserved_seconds: The part of the budget that the last validation and the outputs need.
    """

    def __init__(
        self, max_iter: int, budget_seconds: float, warmup_iters: int, start_time: float
    ) -> None:
        self.max_iter, self.warmup_iters = max_iter, warmup_iters
        self._start_time = start_time
        # Training gets at least half of the budget, however long the setup took.
        min_budget_seconds = self.elapsed_seconds + budget_seconds / 2
        self.budget_seconds = budget_seconds and max(budget_seconds, min_budget_seconds)
        self.step_count = 0
        self.progress = 0.0
        self.reserved_seconds = 0.0
        self._step_durations: deque[float] = deque(maxlen=25)

    @property
    def elapsed_seconds(self) -> float:
        """The run's duration so far, without the time between a stop and its resume."""
        return time.monotonic() - self._start_time

    @property
    def is_finished(self) -> bool:
        """Whether no iteration remains."""
        return self.progress >= 1

    @property
    def step_seconds(self) -> float:
        """The recent iterations' median duration: the first ones also compile kernels."""
        return statistics.median(self._step_durations or [0.0])

    @property
    def remaining_seconds(self) -> float:
        """The rest of the time budget, or else an estimate for the remaining iterations."""
        if self.budget_seconds:
            return max(0.0, self.budget_seconds - self.elapsed_seconds)
        return (self.max_iter - self.step_count) * self.step_seconds

    def get_warmup_factor(self) -> float:
        """Return the learning rate factor. Warm-up ends by `MAX_WARMUP_FRACTION` of the run."""
        by_iteration = (self.step_count + 1) / max(self.warmup_iters, 1)
        return min(1.0, max(by_iteration, self.progress / MAX_WARMUP_FRACTION, MIN_WARMUP_FACTOR))

    def advance(self, step_seconds: float) -> None:
        """Record one completed iteration that took `step_seconds`."""
        self.step_count += 1
        self._step_durations.append(step_seconds)
        if not self.budget_seconds:
            self.progress = self.step_count / self.max_iter
            return
        # The remaining progress is spread over the remaining time, so that the learning rate
        # stays continuous after a long validation.
        reserved_seconds = min(self.reserved_seconds, self.budget_seconds / 4)
        training_seconds = self.budget_seconds - reserved_seconds - self.elapsed_seconds
        if training_seconds < step_seconds:
            self.progress = 1.0
        else:
            self.progress += (1 - self.progress) * step_seconds / (step_seconds + training_seconds)

    def estimate_max_iter(self) -> int:
        """Return the number of iterations that the run will have, as far as it is known."""
        if self.is_finished:
            return self.step_count
        if not (self.budget_seconds and self.progress):
            return max(self.max_iter, self.step_count + 1)
        return max(round(self.step_count / self.progress), self.step_count + 1)

    def finish(self) -> None:
        """End the run after the current iteration."""
        self.progress = 1.0

    def state_dict(self) -> dict[str, Any]:
        """Return the state under its checkpoint keys."""
        return {
            "steps": self.step_count,
            "progress": self.progress,
            "seconds": self.budget_seconds,
            "reserve": self.reserved_seconds,
            "elapsed": self.elapsed_seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        reject_unknown_keys(state, self.state_dict(), "The checkpoint's schedule state")
        self.step_count, self.progress = state["steps"], state["progress"]
        if not state["seconds"]:  # `max_iter` may have grown.
            self.progress = self.step_count / self.max_iter
        self.budget_seconds, self.reserved_seconds = state["seconds"], state["reserve"]
        self._start_time = time.monotonic() - state["elapsed"]
