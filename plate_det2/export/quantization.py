"""Quantize the trunk of an export to int8. Boxes, scores and masks stay in float32."""

import random
import tempfile
import timeit
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnxruntime import quantization

from plate_det2.datasets import AnnotatedDataset
from plate_det2.evaluation.evaluator import evaluate
from plate_det2.evaluation.metrics import get_selection_metric
from plate_det2.export.onnx import OnnxExport
from plate_det2.inference.detector import Detector
from plate_det2.inference.onnx.backend import OnnxBackend
from plate_det2.utils.file_io import atomic_write

CALIBRATION_IMAGE_COUNT, VERIFICATION_IMAGE_COUNT, BENCHMARK_IMAGE_COUNT = 64, 8, 16
# The number of levels on either side of zero, in the quantizer's reduced range.
WEIGHT_LEVEL_COUNT = 64
# The RPN's last layers take little time, and 256 levels would give many proposals equal scores.
FLOAT_LAYER_NAMES = ("objectness_logits", "anchor_deltas")


class BenchmarkResult(NamedTuple):
    """The validation AP of an export in percent, and its latency per image."""

    AP: float
    milliseconds: float


def write_int8(
    export: OnnxExport, dataset: AnnotatedDataset, output_path: Path
) -> tuple[BenchmarkResult, BenchmarkResult]:
    """Calibrate on the training images of `dataset`, and write the quantized model.

    Returns:
        The results of the float32 model and of the int8 model on the validation images.
    """
    split = "val" if "val" in dataset.splits else next(iter(dataset.splits))
    records = dataset.splits.get("train") or dataset.splits[split]
    records = random.Random(0).sample(records, min(len(records), CALIBRATION_IMAGE_COUNT))
    inputs = (
        export.padding.apply(export.info.preprocess_image(dataset.read(record)))
        for record in records
    )
    with atomic_write(output_path) as temp_path:
        export.write(temp_path, list(map(dataset.read, records[:VERIFICATION_IMAGE_COUNT])))
        float_result = _benchmark_export(temp_path, dataset, split)
        graph = export.build_graph(_quantize_trunk(export.trunk, inputs))
        onnx.save(graph, temp_path, format="protobuf")
        return float_result, _benchmark_export(temp_path, dataset, split)


def _benchmark_export(path: Path, dataset: AnnotatedDataset, split: str) -> BenchmarkResult:
    backend = OnnxBackend(path)
    detector = Detector(backend, backend.info)
    summary = evaluate(detector, dataset, split).metrics.get_summary()
    images = [dataset.read(record) for record in dataset.splits[split][:BENCHMARK_IMAGE_COUNT]]
    seconds = min(timeit.repeat(lambda: list(map(detector, images)), number=1, repeat=3))
    return BenchmarkResult(get_selection_metric(summary), 1000 * seconds / len(images))


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self._feeds = ({"image": image} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def _quantize_trunk(trunk: onnx.ModelProto, images: Iterable[np.ndarray]) -> onnx.ModelProto:
    """Quantize with min-max calibration, so that no hot spot in `images` is clipped."""
    float_node_names = [
        node.name
        for node in trunk.graph.node
        if any(layer_name in node.name for layer_name in FLOAT_LAYER_NAMES)
    ]
    with tempfile.TemporaryDirectory() as directory:
        float_path, int8_path = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        onnx.save(trunk, float_path)
        quantization.quant_pre_process(float_path, float_path, skip_symbolic_shape=True)
        preprocessed = onnx.load(float_path)
        _round_with_error_diffusion(preprocessed, float_node_names)
        quantization.quantize_static(
            preprocessed,
            int8_path,
            _CalibrationReader(images),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool", "Resize"],
            nodes_to_exclude=float_node_names,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # full 8-bit weights overflow on CPUs without VNNI
        )
        return onnx.load(int8_path)


def _round_with_error_diffusion(trunk: onnx.ModelProto, float_node_names: list[str]) -> None:
    """Round the convolution weights to the quantizer's grid, passing each error to the next weight.

    Adjacent weights multiply almost equal values in a smooth thermal image, so the errors cancel.
    """
    weight_names = {
        node.input[1]
        for node in trunk.graph.node
        if node.op_type == "Conv" and node.name not in float_node_names
    }
    for tensor in trunk.graph.initializer:
        if tensor.name in weight_names:
            rows = onnx.numpy_helper.to_array(tensor).reshape(tensor.dims[0], -1).astype(float)
            step = np.abs(rows).max(axis=1, keepdims=True).clip(min=1e-20) / WEIGHT_LEVEL_COUNT
            levels = np.diff(np.cumsum(rows / step, axis=1).round(), axis=1, prepend=0)
            tensor.raw_data = (levels * step).astype("<f4").tobytes()
