import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from pycocotools.coco import COCO

from plate_det2.datasets import check_before_training, load_dataset
from plate_det2.errors import InputError
from plate_det2.images import ImageKind, read_image_size
from tests.helpers.datasets import (
    import_and_load,
    make_shape,
    make_texture,
    read_directory_tree,
    write_file,
    write_labelme,
    write_test_image,
)
from tests.helpers.flir_files import make_scene, write_dji_rjpeg, write_irg, write_seq


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(12):
        write_labelme(write_test_image(tmp_path / f"in/{index}.jpg"), [make_shape("[red]短路")])
    return tmp_path / "in"


def test_import_copies_images_and_check_accepts_them(source_directory, run_cli, tmp_path):
    source_files = read_directory_tree(source_directory)
    status, stdout, _ = run_cli("import", "in", "out")
    assert status == 0 and "[red]短路 10 1 1 12" in " ".join(stdout.split())
    assert read_directory_tree(source_directory) == source_files
    for image in load_dataset("out"):
        assert image.path.read_bytes() == source_files[image.path.name]
    assert len(COCO("out/train.json").anns) == 10

    for sheet_name in ("out-contact-sheet.jpg", "out-contact-sheet-2.jpg"):
        status, stdout, _ = run_cli("check", "out")
        assert status == 0 and "anchors cover: 100.0%" in stdout and "Fit to train on." in stdout
        assert read_image_size(tmp_path / sheet_name)[0] > 1000


def test_import_names_and_skips_unusable_files(source_directory, run_cli):
    (source_directory / "0.jpg").write_bytes((source_directory / "0.jpg").read_bytes()[:-200])
    (source_directory / "1.jpg").write_bytes(b"")
    write_file(source_directory / "2.json", "{")
    status, stdout, _ = run_cli("import", "in", "out", "--unlabelled-as-negative")
    assert status == 3 and all(name in stdout for name in ("0.jpg", "1.jpg", "2.json"))
    assert len(list(load_dataset("out"))) == 9
    assert run_cli("check", "in")[0] == 2


def test_import_keeps_unlabeled_images_only_on_request(source_directory, run_cli):
    write_test_image(source_directory / "new.png")
    assert "no label file skipped" in run_cli("import", "in", "out")[1]
    run_cli("import", "in", "negatives", "--unlabelled-as-negative")
    assert [len(list(load_dataset(name))) for name in ("out", "negatives")] == [12, 13]


@pytest.mark.parametrize("arguments", [["import", "in", "out"], ["check", "in"]])
def test_summary_names_every_unused_file(source_directory, run_cli, arguments):
    write_test_image(source_directory / "unlabeled.png")
    write_test_image(source_directory / "3.png")
    write_test_image(source_directory / "old-contact-sheet.jpg")
    texts = {"README": "", "notes.txt": "Day 1", "tool.json": "{}", "tool.xml": "<a/>"}
    texts |= {"rows.csv": "cell,ambient\nA,20", "labels.txt": "__ignore__\nF1"}
    for name, text in texts.items():
        write_file(source_directory / name, text)
    status, stdout, _ = run_cli(*arguments, "--list-all")
    assert status == 0
    for name in (*texts, "unlabeled.png", "3.png", "old-contact-sheet.jpg"):
        assert f"in/{name}" in stdout


@pytest.mark.parametrize("arguments", [["import", "in", "out"], ["check", "in"]])
def test_summary_names_recordings_and_unknown_camera_files(source_directory, run_cli, arguments):
    write_seq(source_directory / "run.seq", [make_scene(0), make_scene(1)])
    (source_directory / "run.csq").write_bytes(b"\x89" * 500)
    status, stdout, _ = run_cli(*arguments)
    assert status == 3
    assert "run.seq: it is a recording of 2 frames" in stdout and "run.csq: not an image" in stdout
    check_before_training(load_dataset("in"))


def test_import_names_unreadable_subdirectory(source_directory, run_cli, monkeypatch):
    write_test_image(source_directory / "unlabeled.png")
    (source_directory / "private").mkdir()
    scandir = os.scandir

    def deny_private_directory(path):
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_private_directory)
    status, stdout, _ = run_cli("import", "in", "out")
    assert status == 3 and "private: cannot be read" in stdout
    status, _, stderr = run_cli("import", "in", "negatives", "--unlabelled-as-negative")
    assert status == 2 and "private" in stderr


def test_summary_names_radiometric_file_used_without_temperatures(source_directory, run_cli):
    write_labelme(write_dji_rjpeg(source_directory / "drone.jpg", make_texture(0)))
    for arguments in (["import", "in", "out"], ["check", "out"]):
        status, stdout, _ = run_cli(*arguments)
        assert status == 0
        assert "without their temperatures: 1" in stdout and "drone.jpg (DJI" in stdout


def test_import_reads_labeled_irg_file(tmp_path):
    (tmp_path / "in").mkdir()
    write_irg(path := tmp_path / "in/a.irg", make_scene(), make_texture(0))
    write_labelme(path, imageWidth=80, imageHeight=60)
    dataset = import_and_load(tmp_path)
    np.testing.assert_allclose(dataset.read(*dataset).celsius, make_scene(), atol=0.1)


def test_check_reports_leaks_invalid_annotations_and_mixed_kinds(source_directory, run_cli):
    write_labelme(source_directory / "3.jpg", [make_shape(), make_shape(points=[[5, 5], [5, 9]])])
    for split in ("train", "test"):
        write_labelme(write_test_image(source_directory / split / "copy.png", make_texture(0)))
    status, stdout, _ = run_cli("check", "in")
    assert status == 3 and "3.json" in stdout and "copy.png (train) = " in stdout
    counts = make_texture(1).astype(np.uint16)
    write_labelme(write_test_image(source_directory / "16bit.png", counts))
    status, _, stderr = run_cli("check", "in")
    assert status == 2 and "mixed kinds" in stderr and "16bit.png" in stderr


def test_import_stores_temperature_scale(source_directory, run_cli):
    shutil.rmtree(source_directory)
    counts = make_texture(0).astype(np.uint16) + 7500
    write_labelme(write_test_image(source_directory / "a.png", counts))
    assert run_cli("import", "in", "out", "--gain", "0.04", "--offset", "-273.15")[0] == 0
    dataset = load_dataset("out")
    assert dataset.read(*dataset).kind is ImageKind.CELSIUS


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["import", "in", "in/out"], "must not contain each other"),
        (["import", "absent", "out"], "does not exist"),
        (["import", "in", "out", "--update"], "no dataset to update"),
        (["import", "in", "out", "--gain", "2"], "--offset"),
        (["import", "in", "out", "--class-attribute", "type"], "no VIA"),
        (["check", "in", "--sheet", "in/0.jpg"], "0.jpg"),
    ],
)
def test_invalid_arguments_give_one_line_error(source_directory, run_cli, arguments, cause):
    status, _, stderr = run_cli(*arguments)
    assert status == 2 and cause in stderr and len(stderr.splitlines()) == 1
    assert list(source_directory.parent.iterdir()) == [source_directory]


def test_check_before_training_requires_an_object(tmp_path):
    write_labelme(write_test_image(tmp_path / "a.png"), [])
    with pytest.raises(InputError, match="No training image has"):
        check_before_training(load_dataset(tmp_path))


def test_import_and_check_run_without_torch_or_unicode_terminal(source_directory, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    script = (
        "import sys; sys.modules.update(torch=None, detectron2=None);"
        "from plate_det2.cli.app import main; main()"
    )
    for arguments in (["import", "in", "out"], ["check", "out"]):
        process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
        assert process.returncode == 0, process.stderr
