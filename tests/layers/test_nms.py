import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from plate_det2.layers import gaussian_nms


def run_sequential_nms(boxes, scores, groups, min_score):
    """Equation 1 as the paper states it, one box at a time."""
    iou = box_iou(boxes, boxes).tolist()
    pending = {index: score for index, score in enumerate(scores.tolist()) if score >= min_score}
    keep = {}
    while pending:
        best = max(pending, key=lambda index: (pending[index], -index))
        keep[best] = pending.pop(best)
        for other in [index for index in pending if groups[index] == groups[best]]:
            if iou[best][other] > 0.4:
                pending[other] *= math.exp(-(iou[best][other] ** 2) / 0.65)
            if iou[best][other] > 0.85 or pending[other] < min_score:
                del pending[other]
    return keep


def make_crowded_boxes(seed, count, group_count=1):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.rand(count, 2, generator=generator, dtype=torch.float64) * torch.tensor(
        [40, 10]
    )
    sizes = torch.rand(count, 2, generator=generator, dtype=torch.float64) * 8 + torch.tensor(
        [8, 60]
    )
    scores = torch.randint(0, 20, (count,), generator=generator).double() / 20  # with many ties
    groups = torch.randint(0, group_count, (count,), generator=generator)
    return torch.cat([corners, corners + sizes], dim=1), scores, groups


def test_gaussian_nms_matches_worked_values():
    boxes = torch.tensor([[x, 0, x + 20, 100] for x in (0, 1, 6, 12, 60, 0)], dtype=torch.float64)
    scores = torch.tensor([0.95, 0.9, 0.85, 0.7, 0.3, 0.5], dtype=torch.float64)
    keep, new_scores = gaussian_nms(boxes, scores, torch.tensor([0, 0, 0, 0, 0, 1]))
    assert keep.tolist() == [0, 3, 5, 2, 4]
    assert new_scores.tolist() == pytest.approx([0.95, 0.7, 0.5, 0.348316212, 0.3], abs=1e-8)


@given(st.integers(0, 10**6), st.integers(0, 300), st.integers(1, 4), st.sampled_from([0, 0.2]))
def test_gaussian_nms_equals_sequential_algorithm(seed, count, group_count, min_score):
    boxes, scores, groups = make_crowded_boxes(seed, count, group_count)
    expected = run_sequential_nms(boxes, scores, groups.tolist(), min_score)
    keep, new_scores = gaussian_nms(boxes, scores, groups, min_score=min_score)
    assert keep.tolist() == list(expected)
    assert new_scores.tolist() == pytest.approx(list(expected.values()))


def test_gaussian_nms_is_scriptable():
    scripted = torch.jit.script(gaussian_nms)
    for count in (3, 200):
        torch.testing.assert_close(
            scripted(*make_crowded_boxes(1, count)), gaussian_nms(*make_crowded_boxes(1, count))
        )
