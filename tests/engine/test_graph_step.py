"""The parts of the CUDA graph step that need no GPU. tests/test_gpu.py has the others."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from plate_det2.data.collate import collate_samples
from plate_det2.engine import graph_step
from plate_det2.engine.cuda_graph import GraphMismatchError, check_replay
from plate_det2.engine.graph_step import (
    BatchShape,
    CudaGraphStep,
    build_training_step,
    select_bucket,
)
from plate_det2.engine.steps import DynamicStep, StaticStep
from tests.helpers.narrow_models import AUTO_MASK, BASELINE, build_narrow_model, make_samples

sides = st.integers(1, 60).map(lambda cells: 32 * cells)
shapes = st.builds(BatchShape, sides, sides, st.integers(1, 600))


@given(st.lists(shapes, max_size=80))
def test_select_bucket_holds_every_batch_with_bounded_graph_count(batch_shapes):
    buckets = []
    for shape in batch_shapes:
        bucket = select_bucket(shape, buckets)
        if bucket is None:
            assert len(buckets) == graph_step.MAX_GRAPH_COUNT
        else:
            assert bucket.holds(shape)
            buckets += [bucket] * (bucket not in buckets)
            assert select_bucket(shape, buckets) in buckets
    assert len(buckets) <= graph_step.MAX_GRAPH_COUNT


def test_select_bucket_reuses_only_tight_buckets():
    buckets = [BatchShape(800, 1344, 16), BatchShape(256, 800, 512)]
    assert select_bucket(BatchShape(768, 1088, 3), buckets) == buckets[0]
    assert select_bucket(BatchShape(256, 800, 3), buckets) == (256, 800, 16)
    assert select_bucket(BatchShape(800, 1344, 17), buckets) == (800, 1344, 32)


@pytest.mark.parametrize("replayed", [100.0, 100.02, float("nan")])
def test_check_replay_rejects_error_that_is_large_beside_the_change(replayed):
    initial, expected = [torch.full((4,), 100.0)], [torch.full((4,), 100.01)]
    check_replay(initial, expected, [expected[0] + 1e-4])
    with pytest.raises(GraphMismatchError):
        check_replay(initial, expected, [torch.full((4,), replayed)])


@pytest.mark.parametrize(
    ("box_loss", "step_type", "message"),
    [("smooth_l1", StaticStep, "static shapes"), ("giou", DynamicStep, "since the box loss")],
)
def test_build_training_step_logs_its_choice(box_loss, step_type, message, caplog):
    model, adapter = build_narrow_model(BASELINE, f"MODEL.RPN.BBOX_REG_LOSS_TYPE {box_loss}")
    with caplog.at_level("INFO", "plate_det2"):
        step = build_training_step(model, adapter.build_optimizer(model), torch.float32, 0.0)
    assert type(step) is step_type
    assert message in caplog.text


@pytest.mark.parametrize("failing_capture", [None, 1, 2, 3])
def test_graph_step_with_stub_graphs_equals_eager_step(failing_capture, monkeypatch, caplog):
    """A stub graph calls the function again, which checks the buffers and the fallback."""
    captures = []

    def capture_stub_graph(function, outputs, memory_pool=None):
        captures.append(function)
        if len(captures) == failing_capture:
            raise GraphMismatchError("stub failure")
        return SimpleNamespace(replay=function)

    monkeypatch.setattr(graph_step, "capture_graph", capture_stub_graph)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    for name in ("current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    results = []
    for step_type in (StaticStep, CudaGraphStep):
        model, adapter = build_narrow_model(AUTO_MASK)
        step, losses = step_type(model, adapter.build_optimizer(model), torch.float32, 1.0), []
        # These counts fill their buckets, so that both steps draw the same random numbers.
        for index, object_counts in enumerate([[16, 1], [2, 16], [32, 0], [16, 3]]):
            torch.manual_seed(index)
            for group in step.optimizer.param_groups:
                group["lr"] = 1e-5 * (index + 1)
            losses.append(step.run(collate_samples(make_samples(object_counts, index))))
        results.append((losses, model.roi_heads.box_predictor.state_dict()))
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=2e-5)
    assert len(captures) == (failing_capture or 3)
    assert step.uses_graphs == (failing_capture is None) == ("stub failure" not in caplog.text)
