import numpy as np
import pytest

from plate_det2.images import ThermalImage, draw_detections, render_preview
from plate_det2.images.visualizer import get_class_color, render_label, select_font

IMAGE = np.full((155, 548, 3), 90, np.uint8)


def contains_patch(image, patch):
    patches = np.lib.stride_tricks.sliding_window_view(image, patch.shape)[:, :, 0]
    corners = (patches[:, :, 0, 0] == patch[0, 0]) & (patches[:, :, -1, -1] == patch[-1, -1])
    return any(np.array_equal(patches[y, x], patch) for y, x in np.argwhere(corners.all(axis=2)))


@pytest.mark.parametrize("is_vertical", [False, True])
def test_draw_detections_does_not_overlap_adjacent_captions(is_vertical):
    boxes = np.array([[100 + 8 * n, 0, 108 + 8 * n, 155] for n in range(8)])
    image = IMAGE
    if is_vertical:
        image, boxes = IMAGE.transpose(1, 0, 2).copy(), boxes[:, [1, 0, 3, 2]]
    classes = ["F1", "F2", "F3", "F2"] * 2
    captions = [f"{name} 0.9{n}" for n, name in enumerate(classes)]
    drawn = draw_detections(image, boxes, captions, classes)
    for caption, name in zip(captions, classes, strict=True):
        assert contains_patch(drawn, render_label(caption, 15, get_class_color(name)))
    assert (image == 90).all()


@pytest.mark.parametrize("text", ["短路 défaut", "과열", "Перегрев", "ホット"])
def test_select_font_supports_non_latin_scripts(text):
    assert select_font(text, 14)[0] == text


def test_select_font_replaces_unsupported_character_with_code():
    assert select_font("a\U00013000", 14)[0] == "a<13000>"


def test_draw_detections_tints_only_mask_pixels():
    mask = np.zeros((155, 548), bool)
    mask[50:100, 100:150] = True
    drawn = draw_detections(IMAGE, [[100, 50, 300, 100]], [""], masks=[mask], long_side=548)
    assert (drawn[75, 125] != 90).any() and (drawn[75, 250] == 90).all()
    assert (draw_detections(IMAGE, np.empty((0, 4)), []) == 90).all()


def test_render_preview_uses_fixed_value_range():
    cool, hot = np.full((2, 8, 8), 30.0)
    hot[4:] = 90
    first, second = (
        render_preview(ThermalImage.from_celsius(celsius), (20, 60)) for celsius in (cool, hot)
    )
    assert (first[0, 0] == second[0, 0]).all() and second[7, 7].sum() > second[0, 0].sum()
