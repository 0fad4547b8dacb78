import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from plate_det2.datasets import check_before_training, decode_mask, encode_mask, load_dataset
from plate_det2.datasets.diagnostics import IssueType
from plate_det2.errors import InputError
from plate_det2.images import read_image
from plate_det2.images.readers.flir_registration import find_preview_box
from tests.helpers.datasets import (
    BOX,
    BOX_WRITERS,
    get_objects,
    import_and_load,
    load_single_image,
    make_shape,
    make_texture,
    write_coco_file,
    write_labelme,
    write_labelme_boxes,
    write_test_image,
    write_voc_boxes,
)
from tests.helpers.flir_files import make_scene, render_false_color, write_flir


@pytest.mark.parametrize("write_boxes", BOX_WRITERS)
def test_load_clips_partial_boxes_and_reports_invalid_ones(tmp_path, write_boxes):
    boxes = [(-8, 6, 24, 60), (70, 6, 80, 30), (8, float("nan"), 24, 30)]
    path = write_boxes(write_test_image(tmp_path / "a.png"), [("F1", box) for box in boxes])
    image, diagnostics = load_single_image(tmp_path)
    assert get_objects(image) == [("F1", (0, 6, 24, 48))]
    assert len(diagnostics[IssueType.CLIPPED]) == 1
    details = diagnostics[IssueType.INVALID_ANNOTATION]
    assert [path.name in detail for detail in details] == [True, True]


# VOC's corners are inclusive, so its smallest box is one pixel.
@pytest.mark.parametrize(
    "write_boxes", [writer for writer in BOX_WRITERS if writer is not write_voc_boxes]
)
def test_load_reports_box_without_area(tmp_path, write_boxes):
    path = write_boxes(write_test_image(tmp_path / "a.png"), [("F1", BOX), ("F1", (8, 6, 8, 30))])
    image, diagnostics = load_single_image(tmp_path)
    (detail,) = diagnostics[IssueType.INVALID_ANNOTATION]
    assert get_objects(image) == [("F1", BOX)]
    assert path.name in detail and "no area" in detail


def test_clipping_preserves_polygon_slopes(tmp_path):
    shape = make_shape(points=[[-20, 0], [20, 20], [-20, 40]], shape_type=None)
    write_labelme(write_test_image(tmp_path / "a.png"), [shape])
    assert get_objects(load_single_image(tmp_path)[0]) == [("F1", (0, 10, 20, 30))]


def test_load_merges_class_spellings(tmp_path):
    labels = ["f1", "f1", "F1 \u200b", "Hot  spot", "hot spot", "hot spot"]
    labels += ["de\u0301faut", "d\xe9faut"]
    objects = [(label, (index, 0, 20, 9)) for index, label in enumerate(labels)]
    write_labelme_boxes(write_test_image(tmp_path / "a.png"), objects)
    dataset = load_dataset(tmp_path)
    assert dataset.class_names == ["défaut", "F1", "hot spot"]
    assert len(dataset.diagnostics[IssueType.CLASS_MERGED]) == 5


def test_load_rescales_annotations_of_resized_image(tmp_path):
    mask = np.zeros((48, 64), bool)
    mask[6:30, 8:24] = True
    write_test_image(tmp_path / "a.png", make_texture(0, (128, 96)))
    write_coco_file(tmp_path / "labels.json", [{"segmentation": encode_mask(mask)}])
    image, diagnostics = load_single_image(tmp_path)
    assert get_objects(image) == [("F1", (16, 12, 48, 60))]
    assert diagnostics[IssueType.RESCALED]
    actual = decode_mask(image.annotations[0].segmentation, 96, 128)
    np.testing.assert_array_equal(actual, mask.repeat(2, 0).repeat(2, 1))


def test_check_before_training_rejects_changed_aspect_ratio(tmp_path):
    write_labelme(write_test_image(tmp_path / "good.png"))
    write_labelme(write_test_image(tmp_path / "cropped.png", make_texture(0, (50, 48))))
    with pytest.raises(InputError, match=r"cropped\.json.*64x48, but it is 50x48"):
        check_before_training(load_dataset(tmp_path))


def test_load_applies_exif_orientation(tmp_path):
    displayed = np.zeros((48, 64), np.uint8)
    displayed[6:30, 8:24] = 255
    stored = Image.fromarray(np.rot90(displayed))
    stored.getexif()[274] = 6
    stored.save(path := tmp_path / "a.jpg", exif=stored.getexif())
    write_labelme(path)
    assert get_objects(load_single_image(tmp_path)[0]) == [("F1", BOX)]
    assert read_image(path).pixels[6:30, 8:24].min() > 200
    write_labelme(path, imageWidth=48, imageHeight=64)
    with pytest.raises(InputError, match="EXIF"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("displayed_celsius", "size", "points"),
    [
        (make_scene(), (400, 300), [[150, 100], [200, 130]]),
        (make_scene()[15:45, 20:60], (400, 300), [[100, 50], [200, 110]]),
        (make_scene()[15:45, 20:60], (80, 60), [[20, 10], [40, 22]]),
    ],
)
def test_import_maps_flir_annotations_to_matrix_once(tmp_path, displayed_celsius, size, points):
    (tmp_path / "in").mkdir()
    preview = cv2.resize(render_false_color(displayed_celsius), size, interpolation=cv2.INTER_AREA)
    path = write_flir(tmp_path / "in/a.jpg", make_scene(), preview)
    write_labelme(path, [make_shape(points=points)], imageWidth=size[0], imageHeight=size[1])
    (image,) = import_and_load(tmp_path)
    assert (image.width, image.height) == (80, 60)
    assert image.annotations[0].box == pytest.approx((30, 20, 40, 26), abs=0.5)


@pytest.mark.parametrize("view", ["other scene", "shifted", "inset", "side bar"])
def test_load_rejects_misaligned_flir_preview(tmp_path, view):
    inset = render_false_color(make_scene(1))
    inset[75:225, 100:300] = render_false_color(make_scene(), (200, 150))
    preview = {
        "other scene": render_false_color(make_scene(1)),
        "shifted": np.roll(render_false_color(make_scene()), 15, axis=1),
        "inset": inset,
        "side bar": np.pad(render_false_color(make_scene()), ((0, 0), (0, 40), (0, 0))),
    }[view]
    path = write_flir(tmp_path / "a.jpg", make_scene(), preview)
    write_labelme(path, imageWidth=preview.shape[1], imageHeight=300)
    with pytest.raises(InputError, match=r"a\.jpg.*thermal matrix"):
        load_dataset(tmp_path)


def test_load_maps_annotations_of_real_flir_files(external_data_directory, tmp_path):
    shutil.copytree(external_data_directory / "data/cameras/flir", tmp_path / "in")
    for path in (tmp_path / "in").glob("*.jpg"):
        assert find_preview_box(path) == (0, 0, *read_image(path).size)
    path = tmp_path / "in/Thermographie_photovoltaique.jpg"
    shapes = [make_shape(points=[[100, 50], [300, 250]])]
    write_labelme(path, shapes, imageWidth=800, imageHeight=600)
    assert get_objects(load_single_image(tmp_path)[0]) == [("F1", (20, 10, 60, 50))]
