from types import SimpleNamespace

import numpy as np
import pytest
import torch

from plate_det2.autoconfig.soup_cost import (
    BRANCH_FRACTION,
    get_max_member_count,
    get_soup_cost,
)
from plate_det2.engine.hooks.ema import EMAHook
from plate_det2.engine.model_soup import ModelSoupSchedule


@pytest.fixture
def model():
    return torch.nn.Linear(1, 1).requires_grad_(False)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_soup_members_run_from_branch_to_end(model, count):
    soup, steps = ModelSoupSchedule(model, count), round(1000 * get_soup_cost(count))
    model.bias.zero_()
    final_values = {}
    for step in range(steps):
        soup.update(step / steps)
        assert (BRANCH_FRACTION - 1e-9 if soup.member_index else 0) <= soup.member_progress <= 1
        # The bias counts the steps behind these weights.
        assert model.bias.item() == pytest.approx(1000 * soup.member_progress, abs=2)
        final_values[soup.member_index] = model.bias.add_(1).item()
    assert list(final_values.values()) == pytest.approx([1000] * count, abs=2)


def test_ema_weights_soup_members_equally(model):
    soup, ema, final_values = ModelSoupSchedule(model, 4), EMAHook(model), [8, 0, 2, 6]
    for step in range(4000):
        soup.update(step / 4000)
        is_averaged = soup.member_index == 0 or soup.member_progress > 0.8
        model.bias.fill_(final_values[soup.member_index] if is_averaged else 100)
        trainer = SimpleNamespace(schedule=SimpleNamespace(step_count=step + 1), soup=soup)
        ema.trainer = trainer
        ema.after_step()
    assert ema.model.bias.item() == pytest.approx(np.mean(final_values), abs=0.1)


def test_max_member_count_inverts_soup_cost():
    for cost in np.random.default_rng(0).uniform(1, 10, 50):
        count = get_max_member_count(cost)
        assert get_soup_cost(count) <= cost < get_soup_cost(count + 1)
    assert get_max_member_count(0.01) == 1
