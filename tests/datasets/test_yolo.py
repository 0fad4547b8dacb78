import pytest

from plate_det2.datasets import load_dataset
from plate_det2.errors import InputError
from tests.helpers.datasets import (
    BOX,
    get_objects,
    load_single_image,
    write_file,
    write_test_image,
    write_yolo_boxes,
)


@pytest.mark.parametrize("names", ["[no, 010]", "{1: '010', 0: no}"])
def test_yolo_reads_polygons_and_boxes_with_data_yaml(tmp_path, names):
    write_file(tmp_path / "data.yaml", f"train: ../train/images\nnames: {names}")
    write_test_image(tmp_path / "images/train/a.png")
    write_test_image(tmp_path / "images/val/a.png")
    write_file(tmp_path / "labels/train/a.txt", "0 0.125 0.125 0.375 0.125 0.375 0.625")
    write_file(tmp_path / "labels/val/a.txt", "\n1\t0,25\t0,375\t0,25\t0,5 \n;;;;\n\n")
    dataset = load_dataset(tmp_path)
    train_image, val_image = dataset
    assert get_objects(train_image) + get_objects(val_image) == [("no", BOX), ("010", BOX)]
    assert train_image.annotations[0].segmentation == [[8, 6, 24, 6, 24, 30]]
    assert not dataset.diagnostics.format_summary()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "5 0.5 0.5 0.1 0.1", "class 5 is not among"),
        ("a.txt", "0 20 20 10 10", "normalized coordinates"),
        ("a.txt", "0 0.5 0.5 0.1 0.1 0.93", "confidence or track id"),
        ("a.txt", "0 0.5 0.5 0.1 0.1 7", "confidence or track id"),
        ("a.txt", "0 0.5 0.5 0.1 0.1 0.93 1", "confidence and a track id"),
        ("a.txt", "0 0.5 0.5 0.1 0.1 2.0 0.93", "confidence and a track id"),
        ("classes.txt", "", "no classes.txt"),
        ("classes.txt", "a\n\nb", "empty line"),
        ("data.yaml", "names: [other]", "class 0 is 'F1' in .* but 'other'"),
    ],
)
def test_yolo_rejects_ambiguous_labels(tmp_path, name, text, cause):
    write_yolo_boxes(write_test_image(tmp_path / "a.png"), [("F1", BOX)])
    write_file(tmp_path / name, text)
    with pytest.raises(InputError, match=f"a.txt: .*{cause}"):
        load_dataset(tmp_path)


def test_yolo_reads_triangle_on_border_among_polygons(tmp_path):
    path = write_yolo_boxes(write_test_image(tmp_path / "a.png"), [])
    write_file(path, "0 0.25 0.5 0.5 0.5 0.5 1\n0 0 0 0.25 0 0.25 0.25 0 0.25")
    expected = [("F1", (16, 24, 32, 48)), ("F1", (0, 0, 16, 12))]
    assert get_objects(load_single_image(tmp_path)[0]) == expected


def test_split_lists_distinguish_same_name_images(tmp_path):
    for directory, split in (("x", "val"), ("y", "train")):
        write_yolo_boxes(write_test_image(tmp_path / directory / "a.png"), [("F1", BOX)])
        write_file(tmp_path / f"{split}.txt", f"data\\{directory}\\a.png\n")
    assert [image.path.parent.name for image in load_dataset(tmp_path)] == ["y", "x"]
