"""The outputs of a detector for one image, as NumPy arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class RawDetections(NamedTuple):
    """A backend's N outputs for one image, sorted by decreasing score, before any threshold.

    The field names are the output names of an exported ONNX graph.

    Attributes:
        boxes: (N, 4) XYXY in the pixels of the model's input.
        scores: (N,) confidences.
        classes: (N,) class indices.
        class_scores: (N, classes) probabilities.
        masks: (N, M, M) probabilities within each box, or None from a model without masks.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    class_scores: np.ndarray
    masks: np.ndarray | None = None


@dataclass(frozen=True)
class Detections:
    """N detections, sorted by decreasing score, in the pixels of the original image.

    Attributes:
        boxes: (N, 4) float32, XYXY.
        scores: (N,) float32.
        labels: (N,) class names.
        class_scores: (N, classes) float32, the probability of each of the model's classes.
        masks: (N, height, width) bool, or None from a model without masks.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    class_scores: np.ndarray
    masks: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, indices: np.ndarray | slice) -> "Detections":
        masks = None if self.masks is None else self.masks[indices]
        return Detections(
            self.boxes[indices],
            self.scores[indices],
            self.labels[indices],
            self.class_scores[indices],
            masks,
        )
