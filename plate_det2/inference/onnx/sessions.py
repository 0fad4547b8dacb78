"""Compile a trunk with ONNX Runtime or OpenVINO, and select the faster runtime."""

import sys
import threading
import timeit
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime

from plate_det2.errors import InputError

# Maps a (1, 3, H, W) image to the feature maps.
CompiledTrunk = Callable[[np.ndarray], list[np.ndarray]]

# OpenVINO is selected below this ratio to ONNX Runtime's latency. The margin keeps timing noise
# from changing the selection between runs.
MAX_LATENCY_RATIO = 0.85
BENCHMARK_SECONDS = 0.03

# Windows builds ignore the environment variable that plate_det2/__init__.py sets.
onnxruntime.disable_telemetry_events()


def create_session(model: onnx.ModelProto, thread_count: int = 0) -> onnxruntime.InferenceSession:
    """Create a CPU session. A `thread_count` of 0 means one thread per core."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = thread_count
    # Spinning threads would occupy the cores that the other subgraph or the drawing needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def compile_with_onnxruntime(trunk: onnx.ModelProto) -> CompiledTrunk:
    """Compile `trunk` with ONNX Runtime."""
    session = create_session(trunk)
    return lambda image: session.run(None, {"image": image})


def compile_with_openvino(trunk: onnx.ModelProto) -> CompiledTrunk:
    """Compile `trunk` with OpenVINO, in bfloat16 if the CPU supports it, as in training."""
    import openvino

    core, lock = openvino.Core(), threading.Lock()
    # Its 16-bit kernels are reported to crash in some Windows virtual machines.
    options = {"INFERENCE_PRECISION_HINT": "f32"} if sys.platform == "win32" else {}
    compiled = core.compile_model(core.read_model(trunk.SerializeToString()), "CPU", options)

    def run_trunk(image: np.ndarray) -> list[np.ndarray]:
        with lock:  # a compiled model has a single inference request
            return list(compiled([image], share_inputs=True).values())

    return run_trunk


RUNTIMES = {"onnxruntime": compile_with_onnxruntime, "openvino": compile_with_openvino}


def select_runtime(
    trunk: onnx.ModelProto, engine: str, sample: np.ndarray
) -> tuple[str, CompiledTrunk]:
    """Compile `trunk`, and return the runtime's name and the result.

    Args:
        trunk: The first subgraph of `split_graph`.
        engine: A key of `RUNTIMES`, or "auto" for the lower latency on `sample`.
        sample: A (1, 3, H, W) input.
    """
    if engine in RUNTIMES:
        return engine, RUNTIMES[engine](trunk)
    if engine != "auto":
        raise InputError(f"Expected engine to be auto, {' or '.join(RUNTIMES)}, got {engine!r}.")
    onnxruntime_trunk = RUNTIMES["onnxruntime"](trunk)
    # In int8, OpenVINO gains little, and is reported to crash on CPUs with AMX.
    is_int8 = any(node.op_type == "QuantizeLinear" for node in trunk.graph.node)
    if not is_int8 and find_spec("openvino") is not None:
        openvino_trunk = RUNTIMES["openvino"](trunk)
        openvino_seconds = _measure_latency(openvino_trunk, sample)
        if openvino_seconds < MAX_LATENCY_RATIO * _measure_latency(onnxruntime_trunk, sample):
            return "openvino", openvino_trunk
    return "onnxruntime", onnxruntime_trunk


def _measure_latency(trunk: CompiledTrunk, sample: np.ndarray) -> float:
    """Return the minimum seconds per call, after one warm-up call."""
    trunk(sample)
    durations: list[float] = []
    while sum(durations) < BENCHMARK_SECONDS:
        durations.append(timeit.timeit(lambda: trunk(sample), number=1))
    return min(durations)
