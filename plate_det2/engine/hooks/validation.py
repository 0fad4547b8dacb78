"""When to validate during training, and the history of the results."""

import time
from typing import Any

import numpy as np
from detectron2.engine import HookBase

from plate_det2.engine.validator import Validator
from plate_det2.evaluation.metrics import get_selection_metric
from plate_det2.utils.stored_keys import reject_unknown_keys

# On a time budget, validation takes at most this fraction of it.
MAX_OVERHEAD_FRACTION = 0.04
# It does not wait for the end of a period that is longer than this fraction of the budget.
MAX_INTERVAL_FRACTION = 0.25
OUTPUT_WRITING_SECONDS = 2.0
# A last validation with a longer estimate is first timed on a few images.
MAX_UNMEASURED_SECONDS = 5.0


class ValidationHook(HookBase):
    """Runs a `Validator` periodically and at the end, and reserves the time for the last run.

    Args:
        validator: Evaluates the model, and saves it if it is the best so far.
        period: The number of iterations between validations.

    Attributes:
        history: The "step", "seconds", losses and summary metrics of each validation.
    """

    checkpoint_key = "Validation"

    def __init__(self, validator: Validator, period: int) -> None:
        self.validator, self.period = validator, period
        self.history: list[dict[str, float]] = []
        self._measured_seconds: float | None = None

    def after_step(self) -> None:
        """Validate if it is due."""
        schedule = self.trainer.schedule
        if schedule.is_finished or self._is_due():
            start_time = time.monotonic()
            self._record_metrics(self.validator.validate(schedule, self.trainer.dtype))
            self._measured_seconds = time.monotonic() - start_time
        elif self._should_measure_duration():
            self._measured_seconds = self.validator.measure_seconds()
        schedule.reserved_seconds = 1.2 * self._estimate_seconds() + OUTPUT_WRITING_SECONDS

    def _record_metrics(self, metrics: dict[str, float]) -> None:
        schedule, storage = self.trainer.schedule, self.trainer.storage
        storage.put_scalars(**{f"val/{key}": metrics[key] for key in metrics}, smoothing_hint=False)
        position = {"step": schedule.step_count, "seconds": schedule.elapsed_seconds}
        training_loss = float(storage.history("total_loss").avg(min(self.period, 100)))
        self.history.append({**position, **metrics, "training_loss": training_loss})

    def _estimate_seconds(self) -> float:
        if self._measured_seconds is not None:
            return self._measured_seconds
        return len(self.validator.samples) * self.trainer.schedule.step_seconds / 2

    def _should_measure_duration(self) -> bool:
        """Return whether a long, unmeasured estimate is about to end training early."""
        schedule, estimate = self.trainer.schedule, self._estimate_seconds()
        if self._measured_seconds is not None or not schedule.budget_seconds:
            return False
        return estimate > MAX_UNMEASURED_SECONDS and schedule.remaining_seconds < 2 * estimate

    def _is_due(self) -> bool:
        schedule = self.trainer.schedule
        if not schedule.budget_seconds:
            return schedule.step_count % self.period == 0
        previous = self.history[-1] if self.history else {"step": 0, "seconds": 0}
        interval = schedule.elapsed_seconds - previous["seconds"]
        min_interval = self._estimate_seconds() / MAX_OVERHEAD_FRACTION
        if interval < min_interval or schedule.remaining_seconds < min_interval / 2:
            return False
        is_new_period = schedule.step_count // self.period > previous["step"] // self.period
        return is_new_period or interval > MAX_INTERVAL_FRACTION * schedule.budget_seconds

    def state_dict(self) -> dict[str, Any]:
        """Return the state under its checkpoint keys."""
        return {"history": self.history, "seconds": self._measured_seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        reject_unknown_keys(state, self.state_dict(), "The checkpoint's validation state")
        self.history, self._measured_seconds = state["history"], state["seconds"]


class EarlyStoppingHook(HookBase):
    """Ends the run after `patience` validations without a better selection metric."""

    def __init__(self, validation: ValidationHook, patience: int) -> None:
        self.validation, self.patience = validation, patience

    def after_step(self) -> None:
        """Check the history if this iteration added to it."""
        history, schedule = self.validation.history, self.trainer.schedule
        if history and history[-1]["step"] == schedule.step_count:
            best_index = np.argmax([get_selection_metric(row) for row in history])
            if len(history) - 1 - best_index >= self.patience:
                schedule.finish()
