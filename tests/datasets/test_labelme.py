import base64

import cv2
import numpy as np
import pytest

from plate_det2.datasets import decode_mask, load_dataset
from plate_det2.datasets.diagnostics import IssueType
from tests.helpers.datasets import (
    BOX,
    HEIGHT,
    WIDTH,
    import_and_load,
    load_single_image,
    make_shape,
    write_labelme,
    write_test_image,
)


def load_shapes(directory, shapes):
    write_labelme(write_test_image(directory / "a.png"), shapes)
    return load_single_image(directory)


def decode_annotation_mask(annotation):
    return decode_mask(annotation.segmentation, HEIGHT, WIDTH)


def embed_image(path):
    content = path.read_bytes()
    write_labelme(path, imageData=base64.b64encode(content).decode())
    path.unlink()
    return content


@pytest.mark.parametrize(
    "points", [[[8, 6], [24, 30]], [[24, 30], [8, 6]], [[24, 6], [8, 30]], [[8, 30], [24, 6]]]
)
def test_labelme_rectangle_accepts_any_corner_order(tmp_path, points):
    (annotation,) = load_shapes(tmp_path, [make_shape(points=points)])[0].annotations
    assert annotation.box == BOX
    assert annotation.segmentation == [[8, 6, 24, 6, 24, 30, 8, 30]]
    assert not load_dataset(tmp_path).has_masks


@pytest.mark.parametrize(("group_id", "expected_areas"), [(None, [384, 100]), (0, [484])])
def test_labelme_group_id_merges_shapes(tmp_path, group_id, expected_areas):
    shapes = [
        make_shape(group_id=group_id),
        make_shape(points=[[40, 10], [50, 20]], group_id=group_id),
    ]
    masks = map(decode_annotation_mask, load_shapes(tmp_path, shapes)[0].annotations)
    assert [mask.sum() for mask in masks] == expected_areas


def test_labelme_reads_circles_masks_and_oriented_rectangles(tmp_path):
    patch = np.tri(10, dtype=np.uint8)
    encoded = base64.b64encode(cv2.imencode(".png", patch)[1]).decode()
    shapes = [
        make_shape("F1", [[20, 20], [26, 28]], "circle"),
        make_shape("F1", [[40, 30], [49, 39]], "mask", mask=encoded),
        make_shape("F1", [[30, 10], [40, 20], [30, 30], [20, 20]], "oriented_rectangle"),
    ]
    circle, mask, rotated = load_shapes(tmp_path, shapes)[0].annotations
    assert circle.box == (10, 10, 30, 30)
    assert decode_annotation_mask(circle).sum() == pytest.approx(314, rel=0.03)
    assert mask.box == (40, 30, 50, 40)
    np.testing.assert_array_equal(decode_annotation_mask(mask)[30:40, 40:50], patch)
    assert decode_annotation_mask(rotated).sum() == pytest.approx(200, rel=0.03)
    assert load_dataset(tmp_path).has_masks


def test_labelme_counts_skipped_shapes(tmp_path):
    shapes = [make_shape(shape_type=name) for name in ("point", "line", "linestrip", "polygon")]
    shapes += [make_shape("__ignore__"), make_shape(), make_shape()]
    image, diagnostics = load_shapes(tmp_path, shapes)
    assert len(image.annotations) == 1
    issue_types = (IssueType.NO_AREA, IssueType.IGNORED_CLASS, IssueType.DUPLICATE_ANNOTATION)
    assert [len(diagnostics[issue_type]) for issue_type in issue_types] == [4, 1, 1]


def test_labelme_extracts_embedded_image_unchanged(tmp_path):
    expected = embed_image(write_test_image(tmp_path / "in/a.jpg"))
    assert load_single_image(tmp_path / "in")[0].path.read_bytes() == expected
    assert [image.path.read_bytes() for image in import_and_load(tmp_path)] == [expected]


@pytest.mark.parametrize(
    "image_path",
    [r"..\photos\a.JPG", r"D:\old\a.jpg", "/home/x/a.jpg", "a.png", "renamed.jpg", None],
)
def test_labelme_finds_image_for_any_image_path(tmp_path, image_path):
    expected = write_test_image(tmp_path / "photos/a.JPG")
    write_labelme(tmp_path / "json/a.jpg", imagePath=image_path)
    assert load_single_image(tmp_path)[0].path == expected


def test_labelme_in_copied_directory_uses_copied_image(tmp_path):
    original, copy = (write_test_image(tmp_path / name / "a.png") for name in ("old", "new"))
    write_labelme(copy, imagePath=str(original))
    assert load_single_image(tmp_path / "old/../new")[0].path == copy


def test_labelme_prefers_embedded_image_to_labeled_same_name_image(tmp_path):
    write_labelme(write_test_image(tmp_path / "x/a.png"))
    embed_image(write_test_image(tmp_path / "y/a.png"))
    assert len({image.path.read_bytes() for image in load_dataset(tmp_path)}) == 2


def test_labelme_ignores_stale_image_path(tmp_path):
    write_test_image(tmp_path / "1.png")
    write_labelme(write_test_image(tmp_path / "2.png"), imagePath="1.png")
    assert load_single_image(tmp_path)[0].path.name == "2.png"


def test_labelme_does_not_substitute_same_name_image(tmp_path):
    write_labelme(write_test_image(tmp_path / "monday/b.png"))
    write_labelme(tmp_path / "monday/a.png")
    write_test_image(tmp_path / "tuesday/a.png")
    image, diagnostics = load_single_image(tmp_path)
    assert image.path.name == "b.png" and len(diagnostics[IssueType.MISSING_IMAGE]) == 1
