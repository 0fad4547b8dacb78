import json

import numpy as np
import pytest

from plate_det2.datasets import decode_mask, encode_mask, load_dataset
from plate_det2.datasets.diagnostics import IssueType
from plate_det2.errors import InputError
from tests.helpers.datasets import (
    BOX,
    get_objects,
    import_and_load,
    load_single_image,
    write_coco_file,
    write_file,
    write_test_image,
)


def test_coco_matches_classes_by_name(tmp_path):
    categories = {
        "train": [(0, "plates"), (1, "F2"), (7, "F1"), (9, "F1")],
        "valid": [(0, "F1"), (7, "F2")],
    }
    for split, category_ids in (("train", (7, 9, 1)), ("valid", (0, 0, "7"))):
        write_test_image(tmp_path / split / "a.png")
        annotations = [
            {"category_id": category_id, "bbox": [x, 0, 9, 9]}
            for x, category_id in enumerate(category_ids)
        ]
        write_coco_file(tmp_path / split / "_annotations.coco.json", annotations, categories[split])
    dataset = load_dataset(tmp_path)
    assert dataset.class_names == ["F1", "F2"] and list(dataset.splits) == ["train", "val"]
    for image in dataset:
        assert [annotation.label for annotation in image.annotations] == ["F1", "F1", "F2"]


def test_coco_reads_all_segmentation_forms(tmp_path):
    mask = np.zeros((48, 64), bool)
    mask[4:24, 2] = True
    annotations = [
        {"segmentation": encode_mask(mask), "bbox": None},
        {"segmentation": {"size": [48, 64], "counts": [100, 20, 2952]}, "iscrowd": 1},
        {"segmentation": [], "plate": 7},
        {"segmentation": [8, 6, 24, 6, 24, 30]},
        {"attributes": {"rotation": 30}},
        {"segmentation": {"size": [48, 64], "counts": "abc"}},
    ]
    write_test_image(tmp_path / "images/a.png")
    write_coco_file(tmp_path / "result.json", annotations, image_names=["images\\a.png"])
    image, diagnostics = load_single_image(tmp_path)
    compressed, crowd, box_only, flat_polygon, rotated = image.annotations
    for annotation in (compressed, crowd):
        np.testing.assert_array_equal(decode_mask(annotation.segmentation, 48, 64), mask)
    assert compressed.box == (2, 4, 3, 24) and crowd.is_crowd
    assert box_only.plate == 7 and decode_mask(box_only.segmentation, 48, 64).sum() == 384
    assert flat_polygon.segmentation == [[8, 6, 24, 6, 24, 30]]
    assert rotated.segmentation[0][:2] == pytest.approx([15.07, 3.61], abs=0.01)
    assert "annotation 6" in diagnostics[IssueType.INVALID_ANNOTATION][0]


def test_import_uses_single_object_cvat_masks_and_reports_crowds(tmp_path, run_cli):
    masks = np.zeros((2, 48, 64), bool)
    masks[0, 6:30, 8:24] = masks[0, 40, 40] = True
    masks[1, 6:30, 30:34] = masks[1, 6:30, 50:54] = True
    cvat_keys = {"bbox": None, "iscrowd": 1, "attributes": {"occluded": False}}
    annotations = [{"segmentation": encode_mask(mask), **cvat_keys} for mask in masks]
    write_test_image(tmp_path / "in/images/default/a.png")
    write_coco_file(tmp_path / "in/annotations/instances_default.json", annotations)
    status, stdout, _ = run_cli("import", tmp_path / "in", tmp_path / "out")
    assert status == 0 and "used as single objects: 1" in stdout and "not trained on: 1" in stdout
    image, _ = load_single_image(tmp_path / "out")
    assert [annotation.is_crowd for annotation in image.annotations] == [False, True]


@pytest.mark.parametrize("image_directory", ["{}2017", "images/{}"])
def test_coco_finds_images_of_its_split(tmp_path, image_directory):
    expected = {}
    for split in ("train", "val"):
        expected[split] = write_test_image(tmp_path / image_directory.format(split) / "a.png")
        write_coco_file(tmp_path / f"annotations/instances_{split}2017.json")
    splits = load_dataset(tmp_path).splits
    assert {split: images[0].path for split, images in splits.items()} == expected


def test_coco_finds_images_in_subdirectory(tmp_path):
    expected = [write_test_image(tmp_path / name) for name in ("valid/a.png", "valid/images/b.png")]
    write_test_image(tmp_path / "other/b.png")
    annotations = [{"image_id": 0}, {"image_id": 1}]
    write_coco_file(tmp_path / "valid/labels.json", annotations, image_names=["a.png", "b.png"])
    assert sorted(image.path for image in load_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    "declared_name",
    [
        "/data/local-files/?d=day%201/cell%20%E5%9B%BE.png",
        "/data/local-files/?d=cell%20%E5%9B%BE.png",
        "https://storage.example/images/cell%20%E5%9B%BE.png?signature=a/b",
        "/data/upload/3/0a1b2c3d-cell 图.png",
    ],
)
def test_coco_matches_url_image_names(tmp_path, declared_name):
    write_test_image(tmp_path / "in/images/cell 图.png")
    write_coco_file(tmp_path / "in/result.json", image_names=[declared_name])
    (image,) = import_and_load(tmp_path, unlabeled_as_negative=True)
    assert get_objects(image) == [("F1", BOX)]


@pytest.mark.parametrize(
    ("sibling_name", "sibling_annotations"),
    [
        ("image_info_default.json", []),
        ("all_images.json", []),
        ("labels_default.json", [{"bbox": None}]),
    ],
)
def test_coco_sibling_without_objects_is_not_used(tmp_path, sibling_name, sibling_annotations):
    write_test_image(tmp_path / "images/a.png")
    write_coco_file(tmp_path / "annotations/instances_default.json")
    write_coco_file(tmp_path / "annotations" / sibling_name, sibling_annotations)
    image, diagnostics = load_single_image(tmp_path)
    assert get_objects(image) == [("F1", BOX)] and not diagnostics.has_errors
    assert sibling_name in "".join(diagnostics.format_summary())


def test_coco_rejects_ambiguous_image_name(tmp_path):
    for directory in "xy":
        write_test_image(tmp_path / directory / "a.png")
    write_coco_file(tmp_path / "labels.json")
    with pytest.raises(InputError, match="could be"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "renames",
    [
        {"annotations": "annotation", "file_name": "filename"},
        {"images": "Images", "annotations": "Annotations"},
        {"images": "frames", "annotations": "boxes"},
        {"category_id": "class_id"},
        {"bbox": "box"},
    ],
)
def test_coco_with_other_keys_names_expected_and_actual_keys(tmp_path, renames):
    write_test_image(tmp_path / "a.png")
    text = write_coco_file(tmp_path / "labels.json").read_text()
    for key, replacement in renames.items():
        text = text.replace(json.dumps(key), json.dumps(replacement))
    write_file(tmp_path / "labels.json", text)
    with pytest.raises(InputError, match=r"labels\.json") as error:
        load_dataset(tmp_path)
    for key in (*renames, *renames.values()):
        assert repr(key) in str(error.value)
