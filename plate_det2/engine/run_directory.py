"""A run's output directory: its files, its state and its lock."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from plate_det2.checkpoint.metadata import ModelMetadata
from plate_det2.checkpoint.resolve import MODEL_FILE
from plate_det2.errors import InputError
from plate_det2.utils.file_io import atomic_write

FINAL_CHECKPOINT_NAME = "model_final"
# What tee, a job scheduler or an evaluation leaves does not make a directory unavailable.
IGNORED_PATTERNS = (".*", "log.txt*", "*.log", "*.out", "*.err", "config.yaml*", "inference")


class RunDirectory:
    """The paths in a run's directory, and its run.json.

    Attributes:
        model: The path of the best model.
        checkpoint: The path of the checkpoint that is written by time and on a stop.
        last_checkpoint: The path of the file that names the newest checkpoint, as in Detectron2.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / MODEL_FILE
        self.checkpoint = path / "checkpoint.pth"
        self.last_checkpoint = path / "last_checkpoint"
        self._state_path = path / "run.json"
        self._lock_path = path / ".lock"

    def read_state(self) -> dict[str, Any]:
        """Return run.json's "request", "identity", "metadata" and "finished", or {} if absent."""
        return json.loads(self._state_path.read_bytes()) if self._state_path.is_file() else {}

    def update_state(self, **values: Any) -> None:
        """Replace some keys of run.json, atomically."""
        text = json.dumps(self.read_state() | values, indent=1)
        with atomic_write(self._state_path) as temp_path:
            temp_path.write_text(text)

    def is_finished(self) -> bool:
        """Return whether the run has ended normally."""
        return self.read_state().get("finished", False)

    def find_checkpoint(self) -> Path | None:
        """Return the newest checkpoint, if there is one."""
        paths = [self.checkpoint]
        if self.last_checkpoint.is_file():
            paths.insert(0, self.path / self.last_checkpoint.read_text().strip())
        return next(filter(Path.is_file, paths), None)

    def has_results(self) -> bool:
        """Return whether a run has saved any weights. One that has not may start again."""
        return self.has_weights() or self.model.is_file()

    def has_weights(self) -> bool:
        """Return whether the run has a checkpoint or has finished, and needs no other weights."""
        return self.find_checkpoint() is not None or self.is_finished()

    def write_metadata(self, metadata: ModelMetadata) -> None:
        """Record the fields of `metadata` that a resumed run must not compute again."""
        fields = metadata.model_dump(mode="json", include={"normalizer", "simulated_only"})
        self.update_state(metadata=fields)

    def check_available(self, resume: bool) -> None:
        """Make the checks of `acquire_lock` without creating anything."""
        with self._lock() if self._lock_path.exists() else nullcontext():
            self._check_content(resume)

    @contextmanager
    def acquire_lock(self, resume: bool) -> Iterator[None]:
        """Hold the directory for one run. The operating system releases a killed process's lock."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock():
            self._check_content(resume)
            for temp_path in self.path.glob(".*.partial"):
                temp_path.unlink()
            yield

    def mark_finished(self, iteration_count: int) -> None:
        """Record the end of the run, and delete checkpoint.pth."""
        self.update_state(finished=True, iterations=iteration_count)
        self.checkpoint.unlink(missing_ok=True)
        if self.find_checkpoint() is None:
            self.last_checkpoint.unlink(missing_ok=True)

    def _lock(self) -> AbstractContextManager:
        try:
            return FileLock(self._lock_path).acquire(timeout=0)
        except Timeout as error:
            raise InputError(f"Another run is using {self.path}.") from error

    def _check_content(self, resume: bool) -> None:
        if state := self.read_state():
            if resume or not self.has_results():
                return
            content = "a finished run" if state["finished"] else "a run that --resume can continue"
            raise InputError(f"{self.path} holds {content}. Choose another output, or remove it.")
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Choose another output.")
        for path in self.path.glob("*"):
            if not any(map(path.match, IGNORED_PATTERNS)):
                raise InputError(f"{self.path} already holds {path.name}. Choose another output.")
