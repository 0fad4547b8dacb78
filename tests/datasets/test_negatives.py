"""An image is a negative example only if its labels were read completely and are empty."""

import json
import re
import shutil

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from plate_det2.datasets import load_dataset
from plate_det2.datasets.collector import collect_dataset
from plate_det2.datasets.diagnostics import IssueType
from plate_det2.datasets.file_index import FileIndex
from plate_det2.errors import InputError
from tests.helpers.datasets import (
    BOX,
    BOX_WRITERS,
    get_objects,
    import_and_load,
    load_single_image,
    make_shape,
    write_coco_boxes,
    write_coco_file,
    write_file,
    write_labeled_images,
    write_labelme,
    write_labelme_boxes,
    write_test_image,
    write_via_boxes,
    write_voc_boxes,
    write_yolo_boxes,
)

JSON_WRITERS = [write_labelme_boxes, write_coco_boxes, write_via_boxes]
INVALID_VALUES = [None, True, -1, 0, 1e308, 10**30, float("nan"), "", "x", [], [[]], {}, [1]]
OBJECT_LIST_KEYS = ("shapes", "annotations", "regions")


def collect_with_negatives(directory):
    return collect_dataset(FileIndex(directory), unlabeled_as_negative=True)


def write_source(directory, write_boxes, object_count=1):
    """Label a.png with objects and b.png with none, and return the label file of a.png."""
    write_labelme(write_test_image(directory / "b.png"), [])
    objects = [("短路", BOX), ("F1", (30, 6, 40, 30))][:object_count]
    path = write_boxes(write_test_image(directory / "a.png"), objects)
    if write_boxes in (write_coco_boxes, write_via_boxes):  # These are not named after an image.
        return path.rename(directory / "export.json")
    return path


def assert_no_false_negative(directory, label_path):
    """Assert that a.png has valid objects, or is absent with its label file named as the cause."""
    try:
        dataset = collect_with_negatives(directory)
    except InputError as error:
        assert label_path.name in str(error)
        return
    images = [image for image in dataset if image.path.name == "a.png"]
    if not images:
        assert label_path.name in "".join(dataset.diagnostics.format_summary(None))
    for image in images:
        assert image.annotations
        for x0, y0, x1, y1 in (annotation.box for annotation in image.annotations):
            assert 0 <= x0 < x1 <= image.width and 0 <= y0 < y1 <= image.height


@pytest.mark.parametrize("write_boxes", BOX_WRITERS)
@settings(max_examples=100)
@given(st.data())
def test_damaged_bytes_never_make_a_negative(tmp_path_factory, write_boxes, data):
    directory = tmp_path_factory.mktemp("bytes")
    path = write_source(directory, write_boxes, data.draw(st.integers(1, 2)))
    content = path.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    length = data.draw(st.sampled_from([0, 1, 3, 16, len(content)]))
    replacement = data.draw(st.binary(max_size=3) | st.just(bytes(length)))
    damaged = content[:start] + replacement + content[start + length :]
    # A blank file is YOLO's way to declare a negative.
    assume(write_boxes is not write_yolo_boxes or damaged.decode(errors="replace").strip())
    path.write_bytes(damaged)
    assert_no_false_negative(directory, path)


@pytest.mark.parametrize("write_boxes", BOX_WRITERS)
def test_renamed_keys_and_tags_never_make_a_negative(tmp_path, write_boxes):
    path = write_source(tmp_path, write_boxes)
    text = path.read_text("utf-8")
    for word in sorted(set(re.findall(r"\w+", text))):
        for replacement in (word.upper() + "_", ""):
            write_file(path, re.sub(rf"\b{word}\b", replacement, text))
            assert_no_false_negative(tmp_path, path)


@pytest.mark.parametrize("write_boxes", BOX_WRITERS)
@pytest.mark.parametrize("encoding", ["gbk", "utf-16-le", "utf-16-be", "utf-32"])
def test_other_encodings_never_make_a_negative(tmp_path, write_boxes, encoding):
    path = write_source(tmp_path, write_boxes)
    write_file(path, path.read_text("utf-8"), encoding)
    assert_no_false_negative(tmp_path, path)


def iter_json_positions(content):
    for key in content if isinstance(content, dict) else range(len(content)):
        yield content, key
        if isinstance(content[key], dict | list):
            yield from iter_json_positions(content[key])


@pytest.mark.parametrize("write_boxes", JSON_WRITERS)
@settings(max_examples=150)
@given(st.data())
def test_invalid_json_values_never_make_a_negative(tmp_path_factory, write_boxes, data):
    directory = tmp_path_factory.mktemp("values")
    path = write_source(directory, write_boxes)
    content = json.loads(path.read_bytes())
    segmentations = [[[8, 6, 24, 6, 24, 30]], {"size": [48, 64], "counts": [100, 20, 2952]}]
    for annotation in content.get("annotations", []):
        annotation["segmentation"] = segmentations[data.draw(st.integers(0, 1))]
    positions = list(iter_json_positions(content))
    parent, key = positions[data.draw(st.integers(0, len(positions) - 1))]
    parent[key] = data.draw(st.sampled_from(INVALID_VALUES))
    # An empty object list is a valid declaration of a negative.
    assume(key not in OBJECT_LIST_KEYS or parent[key] not in ([], {}))
    assert_no_false_negative(directory, write_file(path, content))


@pytest.mark.parametrize("write_boxes", BOX_WRITERS)
def test_empty_labels_make_a_negative(tmp_path, write_boxes):
    write_boxes(write_test_image(tmp_path / "a.png"), [])
    assert load_single_image(tmp_path)[0].annotations == []


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": {"shapes": [make_shape(shape_type="line")]}},
        {"a.json": {"shapes": [make_shape("__ignore__")]}},
        {"a.json": {"shapes": [make_shape(points=[[70, 6], [80, 30]])]}},
        {"a.xml": "<annotation><fault class='F1' x='8' y='6'/></annotation>"},
        {"a.png.json": {"objects": [{"classTitle": "F1"}]}},
        {"a.json": "{", "a.txt": ""},
        {"a.json": {"shapes": []}, "a.xml": "<annotation><object/></annotation>"},
        {"a.json": {"shapes": []}, "a.txt": "0 0.5 0.5 0.1 0.1", "classes.txt": "F1"},
    ],
)
def test_image_with_unread_labels_is_skipped(tmp_path, files):
    write_labelme(write_test_image(tmp_path / "b.png"))
    write_test_image(tmp_path / "a.png")
    for name, content in files.items():
        write_file(tmp_path / name, content)
    dataset = collect_with_negatives(tmp_path)
    assert [image.path.name for image in dataset] == ["b.png"]
    diagnostics = dataset.diagnostics
    assert len(diagnostics[IssueType.UNVERIFIED_NEGATIVE] + diagnostics.unusable_files) >= 1


def test_unmatched_coco_annotation_invalidates_negatives_of_its_file(tmp_path):
    names = [write_test_image(tmp_path / name).name for name in ("a.png", "b.png")]
    write_coco_file(tmp_path / "labels.json", [{}, {"image_id": 99}], image_names=names)
    image, diagnostics = load_single_image(tmp_path)
    assert image.path.name == "a.png" and "b.png" in diagnostics[IssueType.UNVERIFIED_NEGATIVE][0]


def test_image_list_is_not_negative_beside_damaged_file(tmp_path):
    write_test_image(tmp_path / "a.png")
    write_coco_file(tmp_path / "all_images.json", annotations=[])
    write_file(tmp_path / "instances.json", '{"images": [')
    with pytest.raises(InputError, match="no usable labels"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("annotations.json", '{"images": ['),
        ("b.json", '{"images": ['),
        ("annotations.xml", "<annotations><image name='a.png'><box/></image></annotations>"),
        ("_annotations.csv", "filename,class,xmin,ymin,xmax,ymax\na.png,F1,8,6,24,30"),
        ("tasks.json", [{"data": {"image": "a.png"}, "annotations": []}]),
        ("renamed.json", {"shapes": [make_shape()], "imagePath": "renamed.png"}),
    ],
)
def test_unlabeled_as_negative_is_rejected_with_unmatched_labels(tmp_path, name, content):
    write_test_image(tmp_path / "a.png")
    write_voc_boxes(write_test_image(tmp_path / "b.png"), [("F1", BOX)])
    write_file(tmp_path / name, content)
    with pytest.raises(InputError, match=f"--unlabelled-as-negative cannot be applied.*{name}"):
        collect_with_negatives(tmp_path)


def test_unlabeled_copy_of_labeled_image_is_not_negative(tmp_path):
    write_labelme(path := write_test_image(tmp_path / "a.png"))
    shutil.copyfile(path, tmp_path / "a - Copy.png")
    write_test_image(tmp_path / "healthy.png")
    names = [image.path.name for image in collect_with_negatives(tmp_path)]
    assert names == ["a.png", "healthy.png"]


def test_label_file_inside_dataset_prevents_negative(tmp_path):
    write_labeled_images(tmp_path / "in", [0])
    import_and_load(tmp_path)
    write_labelme(write_test_image(tmp_path / "out/train/new.png"))
    assert [image.path.name for image in collect_with_negatives(tmp_path / "out")] == ["0.png"]


def test_update_keeps_annotations_of_image_without_label_file(tmp_path):
    write_labeled_images(tmp_path / "in", [0, 1])
    import_and_load(tmp_path)
    (tmp_path / "in/0.json").unlink()
    dataset = import_and_load(tmp_path, update=True, unlabeled_as_negative=True)
    assert [get_objects(image) for image in dataset] == [[("F1", BOX)]] * 2
