import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from plate_det2.layers import g2iou_loss

TARGET = torch.tensor([[100.0, 10, 116, 138]])
corner = st.floats(-500, 500, width=32)
side = st.floats(1, 300, width=32)
boxes = st.builds(lambda x, y, w, h: [x, y, x + w, y + h], corner, corner, side, side)


@pytest.mark.parametrize(
    ("box", "loss_at_full_weight", "loss_at_quarter_weight"),
    [
        pytest.param([100, 10, 116, 138], 0.0, 0.0, id="identical"),
        pytest.param([104, 14, 120, 142], 0.431243185, 0.431243185, id="shifted"),
        pytest.param([104, 42, 112, 106], 0.75, 0.75, id="same shape, nested"),
        pytest.param([98, 10, 118, 138], 0.209958609, 0.202489652, id="wider, delta 0.8"),
        pytest.param([100, 10, 116, 74], 0.801764968, 0.621595088, id="delta exactly 0.5"),
        pytest.param([84, 50, 132, 98], 2.419561211, 1.194176017, id="delta below 0.5"),
        pytest.param([130, 20, 150, 120], 1.066219931, 1.057859791, id="disjoint"),
    ],
)
def test_g2iou_matches_worked_values(box, loss_at_full_weight, loss_at_quarter_weight):
    prediction = torch.tensor([box], dtype=torch.float64)
    for scale_weight, expected_loss in ((1.0, loss_at_full_weight), (0.25, loss_at_quarter_weight)):
        loss = g2iou_loss(prediction, TARGET.double(), scale_weight=scale_weight)
        assert loss.item() == pytest.approx(expected_loss, abs=1e-8)


def test_g2iou_scale_term_branches():
    wider = torch.tensor([[98.0, 10, 118, 138]])  # IoU, delta and tau are all 0.8
    assert g2iou_loss(wider, TARGET).item() == pytest.approx(0.2 + 0.2 * math.log(0.8) ** 2)
    much_wider = torch.tensor([[76.0, 10, 140, 138]])  # and here 0.25
    assert g2iou_loss(much_wider, TARGET).item() == pytest.approx(0.75 - 0.75 * math.log(0.25))


@given(boxes, boxes)
def test_g2iou_is_symmetric_and_zero_for_equal_boxes(first, second):
    first, second = torch.tensor([first]).double(), torch.tensor([second]).double()
    assert g2iou_loss(first, first).item() == pytest.approx(0, abs=1e-9)
    assert g2iou_loss(first, second) >= -1e-9
    torch.testing.assert_close(g2iou_loss(first, second), g2iou_loss(second, first))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("box", [[5, 5, 5, 5], [100, 10, 100, 138], [116, 138, 100, 10]])
def test_g2iou_has_finite_gradients_for_degenerate_boxes(box, dtype):
    box = torch.tensor([box], dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = g2iou_loss(box, TARGET.to(dtype), reduction="sum")
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.isfinite()
    assert box.grad.isfinite().all()


def test_g2iou_of_empty_input_requires_grad():
    loss = g2iou_loss(torch.empty(0, 4, requires_grad=True), torch.empty(0, 4), reduction="mean")
    assert loss.item() == 0
    assert loss.requires_grad
