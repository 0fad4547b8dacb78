import numpy as np
import pytest

from plate_det2.datasets import decode_mask, load_dataset
from plate_det2.simulate import simulate_substation
from plate_det2.simulate.substation.background import Canvas
from plate_det2.simulate.substation.dataset import sample_substation_scene


@pytest.fixture(scope="module")
def scenes():
    return [sample_substation_scene(np.random.default_rng([5, index])) for index in range(40)]


def decode_masks(scene):
    return [
        decode_mask(annotation.segmentation, *scene.celsius.shape) > 0
        for annotation in scene.annotations
    ]


def test_simulate_substation_writes_classes_splits_and_masks(tmp_path):
    simulate_substation(tmp_path, 12, image_type="radiometric")
    dataset = load_dataset(tmp_path)
    assert dataset.simulated and dataset.has_masks
    assert dataset.class_names == ["circuit_breaker", "disconnecting_switch"]
    assert [len(dataset.splits[split]) for split in ("train", "val", "test")] == [10, 1, 1]
    image = dataset.splits["train"][0]
    assert abs(np.median(dataset.read(image).celsius) - image.extra["ambient"]) < 25


def test_scene_masks_are_disjoint_and_above_ambient(scenes):
    labels = [annotation.label for scene in scenes for annotation in scene.annotations]
    assert min(labels.count("circuit_breaker"), labels.count("disconnecting_switch")) > 40
    for scene in filter(lambda scene: scene.annotations, scenes):
        masks = decode_masks(scene)
        assert (np.sum(masks, axis=0) > 1).sum() < 0.02 * np.sum(masks)
        for mask in masks:
            assert np.median(scene.celsius[mask]) > scene.extra["ambient"]


def test_scene_hot_spots_are_hot_and_inside_masks(scenes):
    checked_count = 0
    for scene in scenes:
        for spot in scene.extra["hot_spots"]:
            x, y = int(spot["x"]), int(spot["y"])
            assert scene.celsius[y, x] > scene.extra["ambient"] + 0.5 * spot["rise"]
            if spot["label"]:
                neighborhood = np.any(decode_masks(scene), axis=0)[
                    max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2
                ]
                assert neighborhood.any()
                checked_count += 1
    assert checked_count > 10


def test_canvas_splits_occluded_polygons():
    canvas = Canvas(np.zeros((40, 60), np.float32))
    canvas.fill_polygon(np.array([[5, 10], [55, 10], [55, 20], [5, 20]]), 5, instance_id=1)
    canvas.fill_polygon(np.array([[25, 0], [35, 0], [35, 40], [25, 40]]), 5)
    spans = sorted((part[:, 0].min(), part[:, 0].max()) for part in canvas.extract_polygons(1))
    assert np.array(spans) == pytest.approx(np.array([[5, 25], [35, 55]]), abs=0.8)
