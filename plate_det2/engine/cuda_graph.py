"""Capturing a function as a CUDA graph, and checking the replay against an eager call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Of the change that the eager call makes to a tensor. Atomic additions in 16 bits vary by about
# a hundredth between calls; a value frozen at capture gives an error near 1.
RELATIVE_TOLERANCE = 0.1
# Of the tensor itself, for changes at the limit of float32.
ROUNDING_TOLERANCE = 1e-6


class GraphMismatchError(RuntimeError):
    """A replay gave another result than the eager call."""


def capture_graph(
    function: Callable[[], object],
    outputs: Sequence[Tensor],
    memory_pool: Any = None,
) -> torch.cuda.CUDAGraph:
    """Capture `function`, and leave its outputs and the random generator as they were.

    Args:
        function: Reads and writes tensors at fixed addresses, and has been called before.
        outputs: Every tensor that `function` modifies and that outlives it.
        memory_pool: Shared by graphs that never run at the same time.

    Raises:
        GraphMismatchError: If one replay differs from one eager call.
        RuntimeError: If `function` cannot be captured.
    """
    outputs = [tensor.detach() for tensor in outputs]
    initial, generator_state = [tensor.clone() for tensor in outputs], torch.cuda.get_rng_state()

    def restore_state() -> None:
        for tensor, value in zip(outputs, initial, strict=True):
            tensor.copy_(value)
        torch.cuda.set_rng_state(generator_state)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    spare_generator = generator.clone_state()
    try:
        function()
        expected = [tensor.clone() for tensor in outputs]
        restore_state()
        # The loader's pinning thread also calls CUDA, which the global error mode would refuse.
        with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):
            function()
        torch.cuda.set_rng_state(generator_state)
        graph.replay()
        check_replay(initial, expected, outputs)
    except RuntimeError:
        # A failed capture leaves its own stream current, and the generator in capture mode.
        torch.cuda.set_stream(stream)
        generator.graphsafe_set_state(spare_generator)
        raise
    finally:
        restore_state()
    return graph


def check_replay(
    initial: Sequence[Tensor], expected: Sequence[Tensor], actual: Sequence[Tensor]
) -> None:
    """Raise `GraphMismatchError` unless each `actual` tensor changed as `expected` did."""
    rows = [
        torch.stack(
            [(after - eager).float().norm(), (eager - before).float().norm(), eager.float().norm()]
        )
        for before, eager, after in zip(initial, expected, actual, strict=True)
    ]
    for index, (error, change, norm) in enumerate(row.tolist() for row in rows):
        # An eager result that is not finite is a divergence or a float16 overflow, not a mismatch.
        if (
            norm < float("inf")
            and not error <= RELATIVE_TOLERANCE * change + ROUNDING_TOLERANCE * norm
        ):
            raise GraphMismatchError(
                f"output {index} of the replay is {error:.3g} away from the eager result, "
                f"which changed by {change:.3g}"
            )
