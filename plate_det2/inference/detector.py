"""Preprocessing and postprocessing around an inference backend. This module needs no torch."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from plate_det2.checkpoint.metadata import ModelMetadata, read_metadata
from plate_det2.checkpoint.resolve import MODELS, get_zoo_path, resolve_model_path
from plate_det2.images import as_image
from plate_det2.inference.protocols import CPU_BATCH_PIXELS, ImageSource, InferenceBackend
from plate_det2.structures.boxes import box_area, nms
from plate_det2.structures.detections import Detections, RawDetections
from plate_det2.structures.masks import paste_masks
from plate_det2.structures.resize import ResizeTransform
from plate_det2.utils.file_io import compute_file_digest

# The number of images that a job decodes ahead and passes to `batch` in one call, on a CPU.
INFERENCE_BATCH_SIZE = 8
# On a GPU, the number grows with its memory up to this limit, which bounds the host's memory.
MAX_INFERENCE_BATCH_SIZE = 64


class Detector:
    """A trained model. Create one with `Detector.load`, and call it on an image.

    Attributes:
        backend: Runs the model on preprocessed images.
        info: The model's metadata, such as `class_names` and `score_threshold`.
        name: Identifies the model in reports.
    """

    def __init__(
        self,
        backend: InferenceBackend,
        info: ModelMetadata,
        name: str = "model",
        path: Path | None = None,
    ) -> None:
        self.backend = backend
        self.info = info
        self.name = name
        self._path = path
        self._class_names = np.array(info.class_names)

    @classmethod
    def load(cls, model: str | Path, device: str | None = None, engine: str = "auto") -> "Detector":
        """Load a model. Without Detectron2, a zoo name loads that model's ONNX form.

        Args:
            model: A .safetensors or .onnx file, a run directory, a zoo name or a Hugging Face URI.
            device: The torch device of a .safetensors model. By default, a GPU if there is one.
            engine: The runtime of an .onnx model: "onnxruntime", "openvino", or "auto" for the
                one with the lower measured latency.
        """
        path = resolve_model_path(model)
        if model in MODELS and path == get_zoo_path(str(model)) and find_spec("detectron2") is None:
            path = path.with_suffix(".onnx")
        name = f"{path.resolve().parent.name}/{path.name}" if Path(model).exists() else str(model)
        if path.suffix.lower() == ".onnx":
            from plate_det2.inference.onnx.backend import OnnxBackend

            backend = OnnxBackend(path, engine)
            return cls(backend, backend.info, name, path)
        metadata = read_metadata(path)
        from plate_det2.modeling.torch_backend import TorchBackend

        return cls(TorchBackend.load(path, metadata, device), metadata, name, path)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the model file, or "" for a model that was not loaded from a file."""
        return compute_file_digest(self._path) if self._path else ""

    def __call__(
        self, image: ImageSource, min_score: float | None = None, all_candidates: bool = False
    ) -> Detections:
        """Detect objects in one image.

        Args:
            image: A path, a `ThermalImage`, or a grayscale (H, W) or BGR (H, W, 3) array.
            min_score: Overrides `info.score_threshold`.
            all_candidates: Return the raw detections that AP is computed from, without the
                score threshold and the class-agnostic NMS.

        Returns:
            The detections in the coordinates of `image`, by decreasing score.
        """
        return self.batch([image], min_score, all_candidates)[0]

    def batch(
        self,
        images: Iterable[ImageSource],
        min_score: float | None = None,
        all_candidates: bool = False,
    ) -> list[Detections]:
        """Detect objects in several images. The results equal those of one call per image."""
        if min_score is None:
            min_score = 0.0 if all_candidates else self.info.score_threshold
        image_sizes, transforms, inputs = [], [], []
        for source in images:
            image = as_image(source, self.info.temperature_scale)
            transform = self.info.framing.get_transform(*image.size)
            image_sizes.append(image.size)
            transforms.append(transform)
            inputs.append(transform.apply_image(self.info.normalizer.apply(image)))
        outputs = self._run_backend(inputs, min_score)
        return [
            self._postprocess(raw, transform, image_size, min_score, all_candidates)
            for raw, transform, image_size in zip(outputs, transforms, image_sizes, strict=True)
        ]

    def _run_backend(self, inputs: list[np.ndarray], min_score: float) -> list[RawDetections]:
        # A batch has inputs of one size, because padding would change their results.
        indices_by_size = defaultdict(list)
        for index, pixels in enumerate(inputs):
            indices_by_size[pixels.shape[:2]].append(index)
        outputs: dict[int, RawDetections] = {}
        for (height, width), indices in indices_by_size.items():
            batch_size = max(1, self.backend.batch_pixels // (height * width))
            for start in range(0, len(indices), batch_size):
                batch_indices = indices[start : start + batch_size]
                batch_outputs = self.backend([inputs[index] for index in batch_indices], min_score)
                outputs.update(zip(batch_indices, batch_outputs, strict=True))
        return [outputs[index] for index in range(len(inputs))]

    def _postprocess(
        self,
        raw: RawDetections,
        transform: ResizeTransform,
        image_size: tuple[int, int],
        min_score: float,
        all_candidates: bool,
    ) -> Detections:
        boxes = np.minimum(transform.invert_boxes(raw.boxes), np.array(image_size * 2, np.float32))
        keep = np.flatnonzero((raw.scores >= min_score) & (box_area(boxes) > 0))
        if not all_candidates:
            keep = keep[nms(boxes[keep], self.info.nms_iou_threshold)]
        masks = None
        if raw.masks is not None:
            roi_masks = raw.masks.transpose(0, 2, 1) if transform.transposed else raw.masks
            masks = paste_masks(roi_masks[keep], boxes[keep], image_size)
        labels = self._class_names[raw.classes[keep]]
        return Detections(boxes[keep], raw.scores[keep], labels, raw.class_scores[keep], masks)


def get_inference_batch_size(detector: object) -> int:
    """Return how many images a job should pass to `detector.batch` in one call."""
    if not isinstance(detector, Detector):
        return INFERENCE_BATCH_SIZE
    batch_size = INFERENCE_BATCH_SIZE * detector.backend.batch_pixels // CPU_BATCH_PIXELS
    return min(max(batch_size, 1), MAX_INFERENCE_BATCH_SIZE)
