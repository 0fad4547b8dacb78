"""Behavior that is common to all label formats."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask

from plate_det2.datasets import (
    check_before_training,
    decode_mask,
    encode_mask,
    label_reader,
    load_dataset,
)
from plate_det2.datasets.diagnostics import IssueType
from plate_det2.errors import InputError
from tests.helpers.datasets import (
    BOX,
    BOX_WRITERS,
    CLASS_NAMES,
    get_objects,
    import_and_load,
    load_single_image,
    write_coco_file,
    write_file,
    write_test_image,
    write_voc_boxes,
    write_yolo_boxes,
)

half_pixel_boxes = st.tuples(
    *[st.integers(*bounds) for bounds in ((0, 60), (0, 40), (64, 128), (44, 96))]
).map(lambda box: tuple(value / 2 for value in box))
object_lists = st.lists(
    st.tuples(st.sampled_from(CLASS_NAMES), half_pixel_boxes), max_size=5, unique=True
)
image_names = st.sampled_from(["a.png", "图 é (1) [2].JPG", "v1.2.png", "100%25.png"])


@pytest.mark.parametrize("write_boxes", BOX_WRITERS)
@settings(max_examples=16)
@given(object_lists, image_names, st.booleans())
def test_import_preserves_annotations(tmp_path_factory, write_boxes, expected, name, is_windows):
    directory = tmp_path_factory.mktemp("round_trip")
    path = write_boxes(write_test_image(directory / "in" / name), expected)
    if is_windows:
        write_file(path, path.read_text("utf-8").replace("\n", "\r\n"), "utf-8-sig")
    dataset = import_and_load(directory)
    (image,) = dataset
    assert get_objects(image) == expected
    assert image.path.name == name and not dataset.diagnostics.format_summary()


@pytest.mark.parametrize("write_boxes", BOX_WRITERS)
def test_load_reads_utf16_with_byte_order_mark(tmp_path, write_boxes):
    write_boxes(write_test_image(tmp_path / "a.png"), [("短路", BOX)])
    for path in set(tmp_path.iterdir()) - {tmp_path / "a.png"}:
        write_file(path, path.read_text("utf-8"), "utf-16")
    assert get_objects(load_single_image(tmp_path)[0]) == [("短路", BOX)]


@pytest.mark.parametrize("write_boxes", BOX_WRITERS)
def test_load_rejects_legacy_encoding(tmp_path, write_boxes):
    label_path = write_boxes(write_test_image(tmp_path / "a.png"), [("短路", BOX)])
    for path in set(tmp_path.iterdir()) - {tmp_path / "a.png"}:
        write_file(path, path.read_text("utf-8"), "gbk")
    with pytest.raises(InputError, match=f"{label_path.name}.*UTF-8"):
        load_dataset(tmp_path)


@given(arrays(bool, st.tuples(st.integers(1, 40), st.integers(1, 40))))
def test_mask_encoding_round_trip(mask):
    rle = json.loads(json.dumps(encode_mask(mask)))
    np.testing.assert_array_equal(decode_mask(rle, *mask.shape), mask)
    assert coco_mask.area(rle) == mask.sum()


@pytest.mark.parametrize("write_boxes", BOX_WRITERS)
def test_import_keeps_same_name_images_distinct(tmp_path, write_boxes):
    for directory, name in zip(("x", "y", "x/images"), CLASS_NAMES, strict=True):
        write_boxes(write_test_image(tmp_path / "in" / directory / "a.png"), [(name, BOX)])
    contents = {
        image.annotations[0].label: image.path.read_bytes() for image in import_and_load(tmp_path)
    }
    assert len(set(contents.values())) == 3
    assert contents["hot spot"] == (tmp_path / "in/y/a.png").read_bytes()


def test_load_uses_one_format_per_image(tmp_path):
    for write_boxes in (write_voc_boxes, write_yolo_boxes):
        write_boxes(write_test_image(tmp_path / "a.png"), [("F1", BOX)])
    assert len(load_single_image(tmp_path)[1][IssueType.SUPERSEDED]) == 1


def test_load_rejects_conflicting_files_of_one_format(tmp_path):
    write_test_image(tmp_path / "a.png")
    write_coco_file(tmp_path / "first.json")
    write_coco_file(tmp_path / "second.json", [{"bbox": [1, 1, 9, 9]}])
    with pytest.raises(InputError, match=r"first\.json.*second\.json.*different annotations"):
        load_dataset(tmp_path)


def test_load_rejects_oversized_label_file(tmp_path, monkeypatch):
    monkeypatch.setattr(label_reader, "MAX_LABEL_BYTES", 100)
    write_file(tmp_path / "a.json", "x" * 101)
    with pytest.raises(InputError, match=r"a\.json has 101 bytes, which is over the limit"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "image_count", "annotation_count"),
    [
        ("labelimg-yolo", 138, 203),
        ("labelimg-voc", 2, 8),
        ("roboflow-yolo-polygons", 6, 7),
        ("labelme", 5, 21),
        ("labelme-ballscrew", 4, 4),
    ],
)
def test_load_reads_real_exports(external_data_directory, name, image_count, annotation_count):
    dataset = load_dataset(external_data_directory / "data/labels" / name)
    check_before_training(dataset)
    assert len(list(dataset)) == image_count and not dataset.diagnostics.has_errors
    assert sum(len(image.annotations) for image in dataset) == annotation_count


@pytest.mark.parametrize(
    ("name", "image_count", "annotation_count"),
    [("cvat-coco", 50, 1414), ("labelstudio-coco", 136, 427), ("roboflow-coco-boxes", 29, 376)],
)
def test_load_reports_missing_images_of_real_exports(
    external_data_directory, name, image_count, annotation_count
):
    expected = f"{annotation_count} annotations for {image_count} images.*are missing"
    with pytest.raises(InputError, match=expected):
        load_dataset(external_data_directory / "data/labels" / name)
