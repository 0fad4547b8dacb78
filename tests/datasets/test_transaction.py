import errno
import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import pytest

from plate_det2.datasets import load_dataset
from plate_det2.datasets.importer import ImportOptions, import_dataset
from plate_det2.errors import InputError
from tests.helpers.datasets import (
    import_and_load,
    read_directory_tree,
    write_file,
    write_labeled_images,
)

KILLED_IMPORT_SCRIPT = """
import os, shutil, signal
from plate_det2.cli.app import main

copyfile = shutil.copyfile

def copy_and_kill(*arguments):
    copyfile(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

shutil.copyfile = copy_and_kill
main()
"""


@pytest.fixture(params=[False, True], ids=["new", "update"])
def options(request, tmp_path):
    """Options for importing `in` into `out`. The directory `expected` holds the result."""
    write_labeled_images(tmp_path / "in", range(3))
    options = ImportOptions(ratio=(1, 1, 1), grey_range=50)
    if request.param:
        import_dataset(tmp_path / "in", tmp_path / "out", options)
        shutil.copytree(tmp_path / "out", tmp_path / "expected")
        write_labeled_images(tmp_path / "in/day2", range(3, 6), "F2")
        options = ImportOptions(ratio=(1, 1, 1), grey_range=70, update=True)
    import_dataset(tmp_path / "in", tmp_path / "expected", options)
    return options


def intercept_writes(monkeypatch, callback):
    """Call `callback` before each copy, rename and sync of a file."""

    def call_after_callback(function, *arguments):
        callback()
        return function(*arguments)

    for module, name in ((shutil, "copyfile"), (os, "replace"), (os, "fsync")):
        monkeypatch.setattr(module, name, partial(call_after_callback, getattr(module, name)))


def test_import_recovers_from_interruption_at_every_write(tmp_path, options, monkeypatch):
    initial_digest = load_dataset(tmp_path / "out").digest() if options.update else None
    # A copy of the output directory is the state that a kill at that moment leaves.
    snapshots = []
    with monkeypatch.context() as patch:
        intercept_writes(patch, lambda: snapshots.append(read_directory_tree(tmp_path / "out")))
        import_dataset(tmp_path / "in", tmp_path / "out", options)
    assert len(snapshots) > 15

    for index, snapshot in enumerate(snapshots):
        directory = tmp_path / f"interrupted{index}"
        for name, content in snapshot.items():
            path = directory / name
            (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
            if content is not None:
                path.write_bytes(content)
        try:
            assert load_dataset(directory).digest() == initial_digest
        except InputError as error:
            assert ("interrupted." if options.update else str(directory)) in str(error)
        import_dataset(tmp_path / "in", directory, options)
        assert read_directory_tree(directory) == read_directory_tree(tmp_path / "expected")


def test_import_recovers_from_full_disk_at_every_write(tmp_path, options, monkeypatch):
    for write_limit in itertools.count():
        directory = tmp_path / f"full{write_limit}"
        if options.update:
            shutil.copytree(tmp_path / "out", directory)
        write_counter = itertools.count()

        def fail_past_limit(write_counter=write_counter, write_limit=write_limit):
            if next(write_counter) >= write_limit:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            intercept_writes(patch, fail_past_limit)
            try:
                import_dataset(tmp_path / "in", directory, options)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        if write_limit == 0:
            assert directory.exists() == options.update
            assert read_directory_tree(directory) == read_directory_tree(tmp_path / "out")
        import_dataset(tmp_path / "in", directory, options)
        assert read_directory_tree(directory) == read_directory_tree(tmp_path / "expected")
    assert write_limit > 15


def test_import_recovers_from_sigkill(tmp_path):
    write_labeled_images(tmp_path / "in", range(3))
    command = [sys.executable, "-c", KILLED_IMPORT_SCRIPT, "import"]
    process = subprocess.run([*command, tmp_path / "in", tmp_path / "out"])
    assert process.returncode == -9
    assert len(list(import_and_load(tmp_path))) == 3
    assert not list(tmp_path.rglob(".*"))


def test_concurrent_updates_keep_all_batches(tmp_path):
    write_labeled_images(tmp_path / "in", range(3))
    import_and_load(tmp_path)
    barrier = Barrier(3)

    def import_batch(number):
        write_labeled_images(tmp_path / f"batch{number}", range(10 * number, 10 * number + 5))
        barrier.wait()
        import_dataset(tmp_path / f"batch{number}", tmp_path / "out", ImportOptions(update=True))

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(import_batch, (1, 2, 3)))
    dataset = load_dataset(tmp_path / "out")
    assert len(list(dataset)) == 18 and not dataset.diagnostics.format_summary()


def test_import_does_not_modify_non_empty_directory(tmp_path):
    write_labeled_images(tmp_path / "in", [0])
    write_file(tmp_path / "out/train/notes.txt", "text")
    with pytest.raises(InputError, match="not empty"):
        import_and_load(tmp_path)
    assert read_directory_tree(tmp_path / "out") == {"train": None, "train/notes.txt": b"text"}
