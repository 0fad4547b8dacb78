"""Atomic writes, unique file names and directory traversal."""

import hashlib
import itertools
import os
import shutil
import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from plate_det2.errors import InputError

_SYSTEM_DIRECTORY_NAMES = ("__MACOSX", "@eaDir")


def normalize_name(name: str) -> str:
    """Return the form in which file names are compared, across case and Unicode composition."""
    return unicodedata.normalize("NFKC", name).casefold()


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, except hidden and system files.

    A directory that cannot be listed is yielded after them, so that the caller can report it.
    """
    visited = set()
    errors: list[OSError] = []
    for parent, directory_names, file_names in os.walk(
        directory, onerror=errors.append, followlinks=True
    ):
        if (real_path := os.path.realpath(parent)) in visited:
            directory_names.clear()
            continue
        visited.add(real_path)
        directory_names[:] = sorted(filter(_is_visible, directory_names))
        parent_path = Path(parent)
        yield from (parent_path / name for name in sorted(filter(_is_visible, file_names)))
    yield from (Path(error.filename) for error in errors)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_DIRECTORY_NAMES


def _make_temp_path(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def check_output_is_empty(path: Path) -> None:
    """Raise InputError if `path` is a file or a directory with entries."""
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise InputError(f"{path} already holds something. Choose another output, or remove it.")


def iter_numbered_names(name: str) -> Iterator[str]:
    """Yield "a.png", "a-2.png", "a-3.png" and so on for the name "a.png"."""
    yield name
    path = Path(name)
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}").as_posix()


class NameAllocator:
    """Allocates file names that are unique even on a case-insensitive file system."""

    def __init__(self, used_names: Iterable[str] = ()) -> None:
        self._used_names = set(map(normalize_name, used_names))

    def allocate(self, name: str) -> str:
        """Reserve and return `name`, or the first unused one of its numbered names."""
        names = iter_numbered_names(name)
        name = next(option for option in names if normalize_name(option) not in self._used_names)
        self._used_names.add(normalize_name(name))
        return name


def find_unused_path(path: Path) -> Path:
    """Return `path`, or the first of its numbered names that does not exist."""
    candidates = map(path.with_name, iter_numbered_names(path.name))
    return next(candidate for candidate in candidates if not candidate.exists())


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` after it is written and synced to disk."""
    temp_path = _make_temp_path(path)
    try:
        yield temp_path
        with temp_path.open("rb+") as file:
            os.fsync(file.fileno())
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a staging directory, which becomes `path` on success. `path` must be empty."""
    check_output_is_empty(path)
    path = path.resolve()
    staging_directory = _make_temp_path(path)
    staging_directory.mkdir()
    try:
        yield staging_directory
        if path.is_dir():  # A mount point or a working directory cannot be replaced.
            for entry in staging_directory.iterdir():
                shutil.move(entry, path)
        else:
            staging_directory.rename(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
