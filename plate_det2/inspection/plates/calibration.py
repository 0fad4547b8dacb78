"""The fields of a model's metadata that plate inspection needs, set during training."""

from collections.abc import Sequence

from plate_det2.checkpoint.metadata import ModelMetadata
from plate_det2.datasets import AnnotatedDataset
from plate_det2.evaluation.predictions import Prediction
from plate_det2.inspection import fit_severity_prior, select_fault_threshold


class PlateCalibrator:
    """The trainer's calibration callback. Without plate classes, it sets both fields to None."""

    def __init__(self, dataset: AnnotatedDataset) -> None:
        self.severity_prior = fit_severity_prior(dataset)

    def __call__(self, metadata: ModelMetadata, predictions: Sequence[Prediction]) -> ModelMetadata:
        """Return `metadata` with the severity prior, and the fault threshold for `predictions`."""
        fault_threshold = select_fault_threshold(
            metadata.class_names,
            [prediction.detections for prediction in predictions],
            [prediction.image for prediction in predictions],
        )
        fields = {"severity_prior": self.severity_prior, "fault_threshold": fault_threshold}
        return metadata.model_copy(update=fields)
