"""Export a model with its NMS and its metadata to one ONNX file, and verify the result."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch

from plate_det2.checkpoint.metadata import METADATA_KEY, ModelMetadata, read_metadata
from plate_det2.checkpoint.resolve import resolve_model_path
from plate_det2.config.model_checks import find_unexportable_part
from plate_det2.errors import InputError, RunError
from plate_det2.export.tracing import trace_model
from plate_det2.images import ThermalImage
from plate_det2.inference.onnx.backend import PADDING_KEY, OnnxBackend, Padding
from plate_det2.inference.onnx.graph import join_graphs
from plate_det2.modeling.torch_backend import TorchBackend
from plate_det2.structures.detections import RawDetections
from plate_det2.utils.file_io import atomic_write

# The verification compares this many detections with the highest scores. Rounding can move a few
# across an NMS threshold, so only a fraction must match.
VERIFICATION_TOP_K = 10
MIN_MATCH_FRACTION = 0.8
BOX_TOLERANCE_PIXELS, SCORE_TOLERANCE, MASK_TOLERANCE = 0.1, 1e-3, 0.02


class OnnxExport:
    """A traced model.

    Args:
        model: A .safetensors model, as `resolve_model_path` accepts it.
        fuse_norms: Merge the batch norms into the convolutions, and fold constants. If False,
            the graph's weights equal those of the file, and the runtime merges them.
    """

    def __init__(self, model: str | Path, fuse_norms: bool = True) -> None:
        path = resolve_model_path(model)
        self.info = read_metadata(path)
        self.torch_backend = TorchBackend.load(path, self.info, "cpu", fuse_norms)
        torch_model = self.torch_backend.model
        if reason := find_unexportable_part(torch_model):
            raise InputError(f"{path} cannot be exported to ONNX, since {reason}.")
        self.padding = Padding(
            multiple=max(torch_model.backbone.size_divisibility, 1),
            color=torch_model.pixel_mean.flatten().tolist(),
            rgb=torch_model.input_format == "RGB",
        )
        example = torch.from_numpy(self.padding.apply(_make_test_inputs(self.info)[0]))
        self.trunk, self.heads = trace_model(torch_model, example, fuse_norms)

    def build_graph(self, trunk: onnx.ModelProto | None = None) -> onnx.ModelProto:
        """Join the heads to `trunk`, by default the traced one, and attach the metadata."""
        graph = join_graphs(trunk or self.trunk, self.heads)
        properties = {
            METADATA_KEY: self.info.model_dump_json(),
            PADDING_KEY: self.padding.model_dump_json(),
        }
        onnx.helper.set_model_props(graph, properties)
        return graph

    def write(self, output_path: Path, images: Sequence[ThermalImage] = ()) -> int:
        """Write the file if its outputs match PyTorch's, and return the number of inputs compared.

        Args:
            output_path: The .onnx file.
            images: Compared in addition to synthetic inputs of three sizes.

        Raises:
            RunError: The outputs differ.
        """
        inputs = [*_make_test_inputs(self.info), *map(self.info.preprocess_image, images)]
        with atomic_write(output_path) as temp_path:
            onnx.save(self.build_graph(), temp_path, format="protobuf")
            onnx_backend = OnnxBackend(temp_path, "onnxruntime")
            for pixels in inputs:
                _verify_outputs(onnx_backend, self.torch_backend, pixels, output_path)
        return len(inputs)


def _make_test_inputs(info: ModelMetadata) -> list[np.ndarray]:
    """Return bright bars on noise, at the model's input size and two other sizes."""
    rng, inputs = np.random.default_rng(0), []
    short, long = info.framing.get_example_size()
    for height, width in ((short, long), (long, short), (short // 2 + 9, long // 2 + 5)):
        pixels = rng.normal(90, 12, (height, width, 3)).astype(np.float32)
        bars = (rng.random((12, 4)) * (width, height, 25, height)).astype(int)
        for x, y, bar_width, bar_height in bars:
            pixels[y // 2 : y // 2 + bar_height, x : x + bar_width] += rng.uniform(20, 90)
        inputs.append(pixels.clip(0, 255))
    return inputs


def _verify_outputs(
    onnx_backend: OnnxBackend, torch_backend: TorchBackend, pixels: np.ndarray, output_path: Path
) -> None:
    (actual,), (expected,) = onnx_backend([pixels]), torch_backend([pixels])
    actual_count, expected_count = len(actual.scores), len(expected.scores)
    top_k = min(expected_count, VERIFICATION_TOP_K)
    match_count = sum(_has_match(actual, expected, index) for index in range(top_k))
    min_match_count = math.ceil(MIN_MATCH_FRACTION * top_k)
    max_count_difference = 1 + expected_count // 10
    if match_count < min_match_count or abs(actual_count - expected_count) > max_count_difference:
        height, width = pixels.shape[:2]
        raise RunError(
            f"ONNX verification failed for input size {width}x{height}: {match_count} of the top "
            f"{top_k} detections match PyTorch (required: {min_match_count}), and the totals are "
            f"{actual_count} and {expected_count}. {output_path} was not written."
        )


def _has_match(actual: RawDetections, expected: RawDetections, index: int) -> bool:
    """Return whether `actual` contains detection `index` of `expected`, within the tolerances."""
    is_match = actual.classes == expected.classes[index]
    is_match &= np.abs(actual.boxes - expected.boxes[index]).max(axis=1) < BOX_TOLERANCE_PIXELS
    is_match &= np.abs(actual.scores - expected.scores[index]) < SCORE_TOLERANCE
    if actual.masks is not None and expected.masks is not None:
        is_match &= np.abs(actual.masks - expected.masks[index]).max(axis=(1, 2)) < MASK_TOLERANCE
    return bool(is_match.any())
