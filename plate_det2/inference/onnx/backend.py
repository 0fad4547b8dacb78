"""The `InferenceBackend` of exported models."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from plate_det2.checkpoint.metadata import METADATA_KEY, parse_metadata
from plate_det2.errors import InputError
from plate_det2.inference.onnx.graph import get_metadata_props, read_graph, split_graph
from plate_det2.inference.onnx.sessions import create_session, select_runtime
from plate_det2.inference.protocols import CPU_BATCH_PIXELS
from plate_det2.structures.detections import RawDetections
from plate_det2.utils.stored_keys import reject_unknown_keys

PADDING_KEY = "plate_det2_padding"
# The runtimes are benchmarked at the model's input size, up to this (height, width).
MAX_BENCHMARK_SIZE = (256, 576)
# Heads below this size finish before a second thread would start.
MAX_SINGLE_THREAD_HEADS_BYTES = 1_000_000


class Padding(BaseModel):
    """Converts pixels to the graph's input. Some runtimes pad incorrectly inside a graph.

    Attributes:
        multiple: The height and the width are padded to a multiple of this.
        color: The fill value of each channel.
        rgb: Whether the graph expects RGB, not BGR.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    multiple: PositiveInt
    color: tuple[float, float, float] = Field(
        validation_alias="colour", serialization_alias="colour"
    )
    rgb: bool

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Convert grayscale (H, W) or BGR (H, W, 3) pixels to (1, 3, H', W') float32."""
        height, width = pixels.shape[:2]
        padded_size = [-(-side // self.multiple) * self.multiple for side in (height, width)]
        image = np.empty((3, *padded_size), np.float32)
        image[:, height:] = image[:, :, width:] = np.reshape(self.color, (3, 1, 1))
        channels = np.atleast_3d(pixels).transpose(2, 0, 1)
        image[:, :height, :width] = channels[::-1] if self.rgb else channels
        return image[None]


class OnnxBackend:
    """Runs the trunk of an exported model on the selected runtime, and its heads on ONNX Runtime.

    Args:
        path: A file that `plate-det2 export` wrote.
        engine: "onnxruntime", "openvino", or "auto" for the one with the lower latency.
    """

    batch_pixels = CPU_BATCH_PIXELS

    def __init__(self, path: Path, engine: str = "auto") -> None:
        model = read_graph(path)
        properties = get_metadata_props(model)
        self.info = parse_metadata(properties[METADATA_KEY], path)
        self.padding = _parse_padding(properties[PADDING_KEY], path)
        trunk, heads = split_graph(model)
        self._feature_names = [output.name for output in trunk.graph.output]
        sides = self.info.framing.get_example_size()
        sample = self.padding.apply(np.zeros(np.minimum(sides, MAX_BENCHMARK_SIZE), np.uint8))
        is_small = not self.info.has_masks and heads.ByteSize() < MAX_SINGLE_THREAD_HEADS_BYTES
        try:
            self.heads = create_session(heads, thread_count=1 if is_small else 0)
            self.engine, self.trunk = select_runtime(trunk, engine, sample)
        except (InputError, ImportError):
            raise
        except Exception as error:  # the runtimes' errors have no common base class
            raise InputError(f"The graph in {path} cannot be run. Export it again.") from error

    def __call__(self, images: Sequence[np.ndarray], min_score: float = 0.0) -> list[RawDetections]:
        """Detect objects in grayscale (H, W) or BGR (H, W, 3) images, one at a time."""
        return [self._detect_image(pixels, min_score) for pixels in images]

    def _detect_image(self, pixels: np.ndarray, min_score: float) -> RawDetections:
        features = self.trunk(self.padding.apply(pixels))
        inputs = dict(zip(self._feature_names, features, strict=True))
        inputs["size"] = np.array(pixels.shape[:2], np.int64)
        inputs["min_score"] = np.array(min_score, np.float32)
        return RawDetections(*self.heads.run(None, inputs))


def _parse_padding(text: str, path: Path) -> Padding:
    values = json.loads(text)
    known_keys = Padding.model_json_schema()["properties"]
    reject_unknown_keys(values, known_keys, f"The padding metadata of {path}")
    return Padding.model_validate(values)
