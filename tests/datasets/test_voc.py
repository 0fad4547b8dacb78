import math

import pytest

from plate_det2.datasets import load_dataset
from plate_det2.datasets.diagnostics import IssueType
from tests.helpers.datasets import (
    BOX,
    VOC_BOX_TEMPLATE,
    get_objects,
    get_splits_by_name,
    load_single_image,
    write_file,
    write_test_image,
    write_voc_boxes,
)


def load_voc_body(directory, body):
    write_test_image(directory / "a.png")
    write_file(directory / "a.xml", f"<annotation><filename>a</filename>{body}</annotation>")
    return load_single_image(directory)


def make_object(geometry):
    return f"<object><name>F1</name>{geometry}</object>"


@pytest.mark.parametrize(
    ("corners", "expected"),
    [
        ((1, 1, 64, 48), (0, 0, 64, 48)),
        ((9, 7, 24, 30), BOX),
        ((24, 30, 9, 7), BOX),
        ((9, 7, 9, 7), (8, 6, 9, 7)),
        ((0, 0, 24, 30), (0, 0, 24, 30)),
    ],
)
def test_voc_corners_are_one_based_and_inclusive(tmp_path, corners, expected):
    body = make_object("<difficult>1</difficult>" + VOC_BOX_TEMPLATE.format(*corners))
    image, _ = load_voc_body(tmp_path, body)
    assert get_objects(image) == [("F1", expected)] and not image.annotations[0].is_crowd


@pytest.mark.parametrize(
    "geometry",
    [
        "<robndbox><cx>16</cx><cy>18</cy><w>16</w><h>24</h>"
        f"<angle>{math.radians(30)}</angle></robndbox>",
        VOC_BOX_TEMPLATE.format(9, 7, 24, 30)
        + "<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes>",
    ],
)
def test_voc_rotated_box_becomes_clockwise_polygon(tmp_path, geometry):
    (annotation,) = load_voc_body(tmp_path, make_object(geometry))[0].annotations
    assert annotation.segmentation[0][:4] == pytest.approx([15.07, 3.61, 28.93, 11.61], abs=0.01)
    assert annotation.box == pytest.approx((3.07, 3.61, 28.93, 32.39), abs=0.01)


def test_voc_reads_nested_objects_and_reports_unknown_elements(tmp_path):
    geometry = VOC_BOX_TEMPLATE.format(9, 7, 24, 30)
    body = f"<objects>{make_object(geometry)}</objects><item><name>F2</name>{geometry}</item>"
    image, diagnostics = load_voc_body(tmp_path, body)
    assert get_objects(image) == [("F1", BOX)]
    (detail,) = diagnostics[IssueType.INVALID_ANNOTATION]
    assert "<item>" in detail


def test_voc_image_sets_define_splits(tmp_path):
    for name, split in (("a", "train"), ("b", "test")):
        write_test_image(tmp_path / f"JPEGImages/{name}.jpg")
        write_voc_boxes(tmp_path / f"Annotations/{name}.jpg", [("F1", BOX)])
        write_file(tmp_path / f"ImageSets/Main/{split}.txt", f"{name}\r\n")
    dataset = load_dataset(tmp_path)
    assert get_splits_by_name(dataset) == {"a.jpg": "train", "b.jpg": "test"}
    assert not dataset.diagnostics.format_summary()
