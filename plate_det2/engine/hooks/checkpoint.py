"""Atomic checkpoints: one by time for a resume, and Detectron2's periodic and final ones."""

import io
import time
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer, PeriodicCheckpointer
from detectron2.engine import HookBase
from torch import nn

from plate_det2.checkpoint.metadata import METADATA_KEY, ModelMetadata
from plate_det2.config import TrainOptions
from plate_det2.engine.run_directory import FINAL_CHECKPOINT_NAME, RunDirectory
from plate_det2.engine.trainer import PlateTrainer
from plate_det2.errors import InputError
from plate_det2.utils.file_io import atomic_write

MIN_INTERVAL_SECONDS = 20.0
MAX_OVERHEAD_FRACTION = 0.02
# "model" holds the weights for inference. Where they are an average, this key holds the others.
TRAINED_MODEL_KEY = "trained_model"


class RunCheckpointer(DetectionCheckpointer):
    """Writes the trainer's whole state atomically, in files that Detectron2 can load weights from.

    Args:
        trainer: Provides the state.
        model: The weights for inference: the trained model, or its average.
        directory: The run's directory.
        metadata: Stored in each file, so that it can be evaluated and exported by itself.
    """

    def __init__(
        self,
        trainer: PlateTrainer,
        model: nn.Module,
        directory: RunDirectory,
        metadata: ModelMetadata,
    ) -> None:
        super().__init__(model, str(directory.path))
        self.trainer, self.directory, self.metadata = trainer, directory, metadata

    def save(self, name: str, **kwargs: Any) -> None:
        """Write `name`.pth. Raise `FloatingPointError` instead if a weight is not finite."""
        if not all(param.isfinite().all() for param in self.trainer.trainable_params):
            raise FloatingPointError("The weights are not finite")
        state = self.trainer.state_dict() | {METADATA_KEY: self.metadata.model_dump_json()}
        if self.model is not self.trainer.unwrapped_model:
            state |= {TRAINED_MODEL_KEY: state["model"], "model": self.model.state_dict()}
        # Through memory, since torch reports a full disk as an obscure RuntimeError.
        content = io.BytesIO()
        torch.save(state, content)
        with atomic_write(path := self.directory.path / f"{name}.pth") as temp_path:
            temp_path.write_bytes(content.getbuffer())
        with atomic_write(self.directory.last_checkpoint) as temp_path:
            temp_path.write_text(path.name)


class CheckpointHook(HookBase):
    """Saves checkpoint.pth in at most 2% of the run's time, and model_*.pth by iteration."""

    def __init__(self, checkpointer: RunCheckpointer, options: TrainOptions) -> None:
        self.checkpointer = checkpointer
        self._periodic = None
        if options.checkpoint_period:
            self._periodic = PeriodicCheckpointer(
                checkpointer, options.checkpoint_period, max_to_keep=options.max_checkpoint_count
            )
        self._next_save_time = time.monotonic() + MIN_INTERVAL_SECONDS

    def after_step(self) -> None:
        """Save the checkpoints that are due."""
        is_finished = self.trainer.schedule.is_finished
        if self._periodic:
            self._periodic.step(self.trainer.iter)
            if is_finished:
                self.checkpointer.save(FINAL_CHECKPOINT_NAME)
        if time.monotonic() >= self._next_save_time and not is_finished:
            self.save()

    def save(self) -> None:
        """Save checkpoint.pth."""
        start_time = time.monotonic()
        self.checkpointer.save(self.checkpointer.directory.checkpoint.stem)
        interval = (time.monotonic() - start_time) / MAX_OVERHEAD_FRACTION
        self._next_save_time = start_time + max(MIN_INTERVAL_SECONDS, interval)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the trainer's state in a checkpoint, without executing code from it."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} is damaged. Remove it to start the run again.") from error
    state.pop(METADATA_KEY, None)
    state["model"] = state.pop(TRAINED_MODEL_KEY, state["model"])
    return state
