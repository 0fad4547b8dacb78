"""Locked writes to a dataset directory that survive a killed process or a full disk.

New files are staged in a hidden subdirectory. Writing the manifest, which lists them, starts the
commit, and the files are then renamed into the dataset. So the next writer can discard staged
files that have no manifest, and can complete or undo a commit that has one.
"""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from plate_det2.errors import InputError
from plate_det2.utils.file_io import atomic_write

logger = logging.getLogger(__name__)

LOCK_NAME = ".import.lock"
_TRANSACTION_NAME = ".import.partial"
_MANIFEST_NAME = "manifest.json"


class _Manifest(BaseModel):
    is_update: bool
    file_names: list[str]  # Relative to the dataset directory, in commit order.


class DatasetTransaction:
    """A set of files that is added to a dataset directory completely or not at all.

    Attributes:
        staging_directory: Mirrors the dataset directory. Write the new files here.
        temp_directory: For files that are needed only until the transaction ends.
    """

    def __init__(self, directory: Path, is_update: bool) -> None:
        self._directory = directory
        self._is_update = is_update
        self._root = directory / _TRANSACTION_NAME
        self._manifest_path = self._root / _MANIFEST_NAME
        self.staging_directory = self._root / "staged"
        self.temp_directory = self._root / "temp"

    def commit(self) -> None:
        """Move the staged files into the dataset directory, replacing files of the same name."""
        paths = [path for path in self.staging_directory.rglob("*") if path.is_file()]
        # The label files are at the top level. They go last, after the images that they list.
        paths.sort(key=lambda path: (path.parent == self.staging_directory, path))
        file_names = [path.relative_to(self.staging_directory).as_posix() for path in paths]
        manifest = _Manifest(is_update=self._is_update, file_names=file_names)
        with atomic_write(self._manifest_path) as temp_path:
            temp_path.write_text(json.dumps(manifest.model_dump()), encoding="ascii")
        self._roll_forward(manifest)

    def recover(self) -> None:
        """Complete or undo an interrupted commit, and remove all staged files."""
        if self._manifest_path.exists():
            manifest = _Manifest(**json.loads(self._manifest_path.read_bytes()))
            # A first import that is repeated needs an empty directory again.
            if self._is_update or manifest.is_update or not self._list_pending(manifest):
                self._roll_forward(manifest)
            else:
                self._roll_back(manifest)
        shutil.rmtree(self._root, ignore_errors=True)

    def _list_pending(self, manifest: _Manifest) -> list[str]:
        return [name for name in manifest.file_names if (self.staging_directory / name).exists()]

    def _roll_forward(self, manifest: _Manifest) -> None:
        for name in self._list_pending(manifest):
            (self._directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging_directory / name).replace(self._directory / name)
        self._manifest_path.unlink()

    def _roll_back(self, manifest: _Manifest) -> None:
        # Files return to the staging directory, so the manifest stays valid if this is interrupted.
        for name in reversed(manifest.file_names):
            if not (staged_path := self.staging_directory / name).exists():
                with suppress(FileNotFoundError):
                    (self._directory / name).replace(staged_path)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self._directory / parent).rmdir()
        self._manifest_path.unlink()


@contextmanager
def open_transaction(directory: Path, is_update: bool) -> Iterator[DatasetTransaction]:
    """Lock `directory`, waiting for another writer, and recover from an interrupted one.

    Args:
        directory: The dataset directory. If this call creates it, it is removed again unless the
            transaction is committed.
        is_update: Whether the transaction adds to an existing dataset.
    """
    is_new_directory = not directory.exists()
    try:
        with _lock_directory(directory):
            transaction = DatasetTransaction(directory, is_update)
            transaction.recover()
            try:
                yield transaction
            finally:
                transaction.recover()
    finally:
        if is_new_directory:
            with suppress(OSError):
                directory.rmdir()


def check_no_pending_commit(directory: Path) -> None:
    """Raise InputError if the files of `directory` are only partly those of its last import."""
    if (directory / _TRANSACTION_NAME / _MANIFEST_NAME).exists():
        raise InputError(
            f"An import into {directory} is running or was interrupted. Wait for it to finish, or "
            "run the same `plate-det2 import` command again."
        )


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    lock = FileLock(directory / LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("Waiting for another import into %s to finish.", directory)
        lock.acquire()
    try:
        yield
    finally:
        # Unlinking before the release is safe: filelock retries if it locked an unlinked file.
        with suppress(OSError):
            (directory / LOCK_NAME).unlink()
        lock.release()
