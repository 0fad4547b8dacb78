import logging
import os
from pathlib import Path

import numpy as np
import pytest

from plate_det2.errors import InputError
from plate_det2.images import ThermalImage, find_images, iter_images, write_crop_with_preview

VALUES = np.random.default_rng(0).normal(30, 5, (12, 20)).round(2)


def list_relative_paths(directory):
    return [path.relative_to(directory).as_posix() for path in find_images(directory)]


def test_find_images_logs_the_files_that_it_omits(tmp_path, caplog):
    for name in ("b/x.JPG", "a/x.png", "a/._x.png", "__MACOSX/x.png", "notes.txt", "empty.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "manifest.csv").write_text("image,view\n" + "x.png,1\n" * 40)
    (tmp_path / "a/x.txt").write_text(("0" + " 0.25" * 12 + "\n") * 6)
    write_crop_with_preview(tmp_path / "cut", "A", ThermalImage.from_celsius(VALUES), (10, 50))
    with caplog.at_level(logging.INFO, "plate_det2"):
        actual = list_relative_paths(tmp_path)
    assert actual == ["a/x.png", "b/x.JPG", "cut/images/A.tiff", "empty.csv"]
    for name in ("notes.txt", "manifest.csv", "a/x.txt", "A.tiff.preview.png"):
        assert name in caplog.text
    assert find_images([tmp_path, tmp_path / "a"]) == find_images(tmp_path)


@pytest.mark.parametrize(("name", "width"), [("a.csv", 20), ("a.csv", 4), ("a.TXT", 20)])
@pytest.mark.parametrize("delimiter", ";,\t ")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_find_images_lists_text_matrices(tmp_path, name, width, delimiter, encoding):
    np.savetxt(tmp_path / name, VALUES[:, :width], "%.2f", delimiter, encoding=encoding)
    (image,) = iter_images(find_images(tmp_path))
    np.testing.assert_allclose(image.pixels, VALUES[:, :width], atol=1e-5)


def test_unknown_files_and_unreadable_directories_become_error_records(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()
    for name in ("a.IS2", "b.csq", "no-suffix"):
        (tmp_path / name).write_bytes(b"\1\2\3\4")
    scandir = os.scandir

    def deny_locked_directory(path):  # File modes do not restrict root.
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied", os.fspath(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_locked_directory)
    messages = {record.path.name: record.message for record in iter_images(find_images(tmp_path))}
    assert "locked: cannot be read (permission denied)" in messages.pop("locked")
    assert messages.keys() == {"a.IS2", "b.csq", "no-suffix"}
    assert all(f"{name}: not an image" in message for name, message in messages.items())


def test_find_images_rejects_missing_path_and_directory_without_images(tmp_path):
    with pytest.raises(InputError, match="no such"):
        find_images([tmp_path / "missing"])
    (tmp_path / "labels.json").touch()
    with pytest.raises(InputError, match="holds no images"):
        find_images(tmp_path)
