import numpy as np
import pytest
import torch
from detectron2.layers import paste_masks_in_image
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms as torchvision_nms

from plate_det2.autoconfig.anchors import fit_level_anchors
from plate_det2.structures.boxes import nms
from plate_det2.structures.masks import paste_masks
from plate_det2.structures.resize import ResizeSpec

seeds, sides = st.integers(0, 10**6), st.integers(1, 900)


def make_random_boxes(random, count):
    corners = random.uniform(0, 30, (count, 2))
    return np.hstack([corners, corners + random.uniform(2, 30, (count, 2))]).astype(np.float32)


@given(seeds, st.integers(0, 40))
def test_nms_matches_torchvision(seed, count):
    boxes = make_random_boxes(np.random.default_rng(seed), count)
    expected = torchvision_nms(torch.from_numpy(boxes), -torch.arange(count).float(), 0.3)
    assert nms(boxes, 0.3).tolist() == expected.tolist()


@given(sides, sides, st.booleans(), st.sampled_from([None, "lying", "standing"]))
def test_resize_transform_fits_limits_and_is_invertible(width, height, stretch, orientation):
    transform = ResizeSpec(
        short_side=60, long_side=200, stretch=stretch, pose=orientation
    ).get_transform(width, height)
    assert (
        transform.apply_image(np.zeros((height, width), np.float32)).shape == transform.size[::-1]
    )
    assert min(transform.size) <= 60 and max(transform.size) <= 200
    image_box = np.array([[0, 0, width, height]])
    assert transform.apply_coords(image_box)[0] == pytest.approx([0, 0, *transform.size])
    assert transform.invert_boxes(transform.apply_coords(image_box)) == pytest.approx(image_box)


@given(seeds)
def test_paste_masks_matches_detectron2(seed):
    random = np.random.default_rng(seed)
    masks, boxes = random.random((3, 7, 7), np.float32), make_random_boxes(random, 3)
    arguments = (torch.from_numpy(masks), torch.from_numpy(boxes), (60, 70))
    probabilities = paste_masks_in_image(*arguments, threshold=-1).numpy() / 255
    # OpenCV interpolates at 1/32 of a pixel, so values at the threshold may differ.
    is_mismatch = paste_masks(masks, boxes, (70, 60)) != (probabilities >= 0.5)
    assert (np.abs(probabilities[is_mismatch] - 0.5) < 1 / 32).all()


def test_fit_level_anchors_assigns_thin_shapes_to_finest_level():
    expected_shapes = np.array([[8, 30], [10, 120], [14, 14], [30, 200], [60, 60], [200, 90]])
    shapes = expected_shapes.repeat([300, 200, 100, 50, 30, 20], axis=0)
    shapes = shapes * np.random.default_rng(0).uniform(0.95, 1.05, shapes.shape)
    np.testing.assert_allclose(
        fit_level_anchors(shapes, 2), expected_shapes.reshape(2, 3, 2), rtol=0.05
    )
