import json

import numpy as np
import pytest

from plate_det2.datasets import decode_mask, load_dataset, write_prelabels
from plate_det2.datasets.importer import import_dataset
from plate_det2.errors import InputError
from plate_det2.images import (
    ThermalImage,
    find_images,
    read_image,
    read_image_size,
    write_crop_with_preview,
)
from plate_det2.structures.detections import Detections
from tests.helpers.datasets import (
    BOX,
    get_objects,
    import_and_load,
    load_single_image,
    make_texture,
    write_file,
    write_labelme,
    write_test_image,
)
from tests.helpers.flir_files import make_scene, write_flir, write_seq


def make_detections(masks=None):
    boxes = np.array([BOX], np.float32)
    return Detections(boxes, np.array([0.9]), np.array(["F2"]), np.ones((1, 1)), masks)


def update_json(path, **changes):
    write_file(path, json.loads(path.read_bytes()) | changes)


def test_prelabels_are_used_only_after_review(tmp_path):
    image = read_image(write_test_image(tmp_path / "a.png"))
    label_path = write_prelabels(tmp_path / "in", image, make_detections())
    with pytest.raises(InputError, match="Pre-labels skipped"):
        import_and_load(tmp_path, unlabeled_as_negative=True)
    update_json(label_path, flags={"reviewed": True})
    assert get_objects(load_single_image(tmp_path / "in")[0]) == [("F2", BOX)]
    update_json(label_path, flags={"reviewed": False}, shapes=[])
    assert load_single_image(tmp_path / "in")[0].annotations == []


def test_write_prelabels_never_overwrites_labels(tmp_path):
    path = write_test_image(tmp_path / "x/a.png")
    expected = write_labelme(path).read_bytes()
    assert write_prelabels(path.parent, read_image(path), make_detections()) is None
    other_image = read_image(write_test_image(tmp_path / "y/a.png"))
    assert write_prelabels(path.parent, other_image, make_detections()).name == "a-2.json"
    assert path.with_suffix(".json").read_bytes() == expected


def test_prelabels_preserve_mask_with_two_components(tmp_path):
    mask = np.zeros((48, 64), bool)
    mask[6:30, 8:10] = mask[6:30, 20:24] = True
    image = read_image(write_test_image(tmp_path / "a.png"))
    label_path = write_prelabels(tmp_path / "out", image, make_detections(mask[None]))
    update_json(label_path, flags={"reviewed": True})
    (annotation,) = load_single_image(tmp_path / "out")[0].annotations
    np.testing.assert_array_equal(decode_mask(annotation.segmentation, 48, 64), mask)


def test_prelabels_of_thermal_file_use_preview(tmp_path):
    misaligned_preview = np.zeros((60, 80, 3), np.uint8)
    path = write_flir(tmp_path / "a.jpg", make_scene(), misaligned_preview)
    label_path = write_prelabels(tmp_path / "out", read_image(path), make_detections())
    preview_path = label_path.with_name(json.loads(label_path.read_bytes())["imagePath"])
    assert read_image_size(preview_path) == (80, 60)
    update_json(label_path, flags={"reviewed": True})
    image, diagnostics = load_single_image(tmp_path / "out")
    assert image.path.read_bytes() == path.read_bytes()
    assert get_objects(image) == [("F2", BOX)] and not diagnostics.format_summary()


def test_prelabels_of_recording_frame_are_imported_with_temperatures(tmp_path):
    frame = read_image(
        find_images(write_seq(tmp_path / "run.seq", [make_scene(0), make_scene(1)]))[1]
    )
    label_path = write_prelabels(tmp_path / "in", frame, make_detections())
    assert write_prelabels(tmp_path / "in", frame, make_detections()) is None
    update_json(label_path, flags={"reviewed": True})
    (image,) = import_and_load(tmp_path)
    assert image.path.name == "run_000002.tiff" and get_objects(image) == [("F2", BOX)]
    np.testing.assert_array_equal(read_image(image.path).celsius, frame.celsius)


@pytest.mark.parametrize("source_name", ["cut", "cut/previews"])
def test_import_applies_preview_labels_to_crop(tmp_path, source_name):
    celsius = make_texture(0) / np.float32(7)
    crop_path = write_crop_with_preview(tmp_path / "cut", "A.1", ThermalImage.from_celsius(celsius))
    write_labelme(*(tmp_path / "cut/previews").iterdir())
    import_dataset(tmp_path / source_name, tmp_path / "data")
    image, _ = load_single_image(tmp_path / "data")
    np.testing.assert_array_equal(read_image(image.path).celsius, celsius)
    crop_path.unlink()
    with pytest.raises(InputError, match="preview of"):
        load_dataset(tmp_path / source_name)
