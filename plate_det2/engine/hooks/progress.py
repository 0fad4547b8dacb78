"""A run's progress as a bar or as log lines, and its metrics.json and TensorBoard events."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path

from detectron2.engine import HookBase
from detectron2.utils.events import JSONWriter, TensorboardXWriter

from plate_det2.utils.logger import has_progress_bars, open_progress_bar

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30
ITERATIONS_BEFORE_ESTIMATE = 5
METRIC_TITLES = {"val/AP": "val AP", "val/mask_AP": "mask AP"}


class ProgressHook(HookBase):
    """Shows the progress, and writes the metrics every `write_period` iterations."""

    def __init__(self, output_directory: Path, write_period: int = 20) -> None:
        self.write_period = write_period
        self._writers = [
            JSONWriter(str(output_directory / "metrics.json")),
            TensorboardXWriter(str(output_directory / "tensorboard")),
        ]
        self._exit_stack = ExitStack()
        self._next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS / 3

    def before_train(self) -> None:
        """Open the progress bar."""
        self._update_bar = self._exit_stack.enter_context(open_progress_bar())

    def after_step(self) -> None:
        """Write the metrics if they are due, and update the status."""
        schedule, storage = self.trainer.schedule, self.trainer.storage
        latest = storage.latest()
        has_validated = latest.get("val/AP", (0, -1))[1] == storage.iter
        if has_validated or schedule.is_finished or schedule.step_count % self.write_period == 0:
            for writer in self._writers:
                writer.write()
        remaining = format_duration(schedule.remaining_seconds)
        estimate_step = self.trainer.start_iter + ITERATIONS_BEFORE_ESTIMATE
        if not schedule.budget_seconds and schedule.step_count == estimate_step:
            logger.info("The run will take about %s.", remaining)

        loss = storage.history("total_loss").median(20)
        metrics = [
            f"{title} {latest[key][0]:.1f}" for key, title in METRIC_TITLES.items() if key in latest
        ]
        parts = [f"step {schedule.step_count}", f"loss {loss:.3f}", *metrics, f"{remaining} left"]
        self._update_bar(schedule.progress, status := ", ".join(parts))
        if not has_progress_bars() and (has_validated or time.monotonic() >= self._next_log_time):
            self._next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
            logger.info("%3.0f%% %s", 100 * schedule.progress, status)

    def after_train(self) -> None:
        """Close the progress bar and the writers."""
        self._exit_stack.close()
        for writer in self._writers:
            writer.close()


def format_duration(seconds: float) -> str:
    """Format a duration in its two largest units, such as "2 min 5 s"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
