"""The interfaces of detectors and inference backends. This module needs no torch."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from plate_det2.checkpoint.metadata import SeverityPrior
from plate_det2.images import IntensityNormalizer, ThermalImage
from plate_det2.structures.detections import Detections, RawDetections

ImageSource = str | Path | np.ndarray | ThermalImage

CPU_BATCH_PIXELS = 800_000


class InferenceBackend(Protocol):
    """Runs a model on preprocessed images.

    Attributes:
        batch_pixels: `Detector` passes at most this many pixels, or one image, per call.
    """

    batch_pixels: int

    def __call__(self, images: Sequence[np.ndarray], min_score: float = 0.0) -> list[RawDetections]:
        """Return the raw detections of each image, in input pixels.

        Args:
            images: Grayscale (H, W) or BGR (H, W, 3) arrays of one size, with values of 0 to 255.
            min_score: Detections below this score may be omitted.
        """


class DetectorInfo(Protocol):
    """Read-only detector metadata. `ModelMetadata` documents the fields."""

    @property
    def class_names(self) -> list[str]: ...
    @property
    def score_threshold(self) -> float: ...
    @property
    def nms_iou_threshold(self) -> float: ...
    @property
    def fault_threshold(self) -> float | None: ...
    @property
    def simulated_only(self) -> bool: ...
    @property
    def has_masks(self) -> bool: ...
    @property
    def normalizer(self) -> IntensityNormalizer | None: ...
    @property
    def severity_prior(self) -> SeverityPrior | None: ...


class ObjectDetector(Protocol):
    """A detector that `evaluate`, `predict` and `inspect` accept."""

    @property
    def name(self) -> str: ...
    @property
    def digest(self) -> str: ...
    @property
    def info(self) -> DetectorInfo: ...

    def __call__(
        self, image: ImageSource, min_score: float | None = None, all_candidates: bool = False
    ) -> Detections:
        """Detect objects in one image.

        Args:
            image: A path, a `ThermalImage`, or a grayscale (H, W) or BGR (H, W, 3) array.
            min_score: Overrides `info.score_threshold`.
            all_candidates: Return the raw detections that AP is computed from.
        """

    def batch(
        self,
        images: Iterable[ImageSource],
        min_score: float | None = None,
        all_candidates: bool = False,
    ) -> list[Detections]:
        """Return the detections of each image, in input order."""


class BatchPredictor(Protocol):
    """The subset of `ObjectDetector` that AP needs. The benchmarks' adapters implement only it."""

    def batch(self, images: list[ThermalImage], *, all_candidates: bool) -> list[Detections]:
        """Return the detections of each image, in input order."""
