"""Evaluation on the validation split, threshold calibration, and saving the best model."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.evaluation import inference_context
from detectron2.modeling import GeneralizedRCNN
from detectron2.utils.events import EventStorage
from torch import nn

from plate_det2.checkpoint.metadata import ModelMetadata, read_metadata
from plate_det2.data.dataset_mapper import DetectionDataset, SampleKey
from plate_det2.datasets import ImageRecord
from plate_det2.engine.schedule import TrainingSchedule
from plate_det2.evaluation.matching import select_thresholds
from plate_det2.evaluation.metrics import compute_metrics, get_selection_metric
from plate_det2.evaluation.predictions import Prediction, inference_on_dataset
from plate_det2.inference.detector import Detector
from plate_det2.modeling.amp import mixed_precision
from plate_det2.modeling.torch_backend import TorchBackend, save_model

LOSS_IMAGE_COUNT, LOSS_BATCH_SIZE = 16, 4
TIMING_IMAGE_COUNT = 4

# Returns the metadata with an application's own fields, set from the validation predictions.
type Calibrator = Callable[[ModelMetadata, Sequence[Prediction]], ModelMetadata]


class Validator:
    """Evaluates a model during training, and saves it whenever it is the best so far.

    Args:
        model: The trained model, or an average of its weights.
        samples: The validation images.
        model_path: The .safetensors file of the best model.
        calibrator: Runs after `calibrate_thresholds`.
    """

    def __init__(
        self,
        model: GeneralizedRCNN,
        samples: DetectionDataset,
        model_path: Path,
        calibrator: Calibrator | None,
    ) -> None:
        self.model, self.samples = model, samples
        self.model_path, self.calibrator = model_path, calibrator
        self._best_metric = -1.0
        # The file can be newer than the last checkpoint.
        if model_path.is_file() and (metrics := read_metadata(model_path).metrics):
            self._best_metric = get_selection_metric(metrics)

    def validate(self, schedule: TrainingSchedule, dtype: torch.dtype) -> dict[str, float]:
        """Return the summary metrics in percent, and the "loss" computed in `dtype`."""
        with inference_context(self.model):
            predictions = self._predict(self.samples.images)
            loss = self._compute_loss(dtype)
        metadata = calibrate_thresholds(self.samples.metadata, predictions)
        if (metric := get_selection_metric(metadata.metrics)) >= self._best_metric:
            self._best_metric = metric
            if self.calibrator:
                metadata = self.calibrator(metadata, predictions)
            metadata = add_training_progress(metadata, schedule)
            save_model(self.model_path, self.model.state_dict(), metadata)
        return {"loss": loss, **metadata.metrics}

    def measure_seconds(self) -> float:
        """Estimate the duration of `validate` from inference on a few images."""
        images = self.samples.images[:TIMING_IMAGE_COUNT]
        with inference_context(self.model):
            self._predict(images)  # The first pass also compiles kernels.
            start_time = time.monotonic()
            self._predict(images)
        seconds_per_image = (time.monotonic() - start_time) / len(images)
        return seconds_per_image * (len(self.samples) + LOSS_IMAGE_COUNT)

    def _predict(self, images: Sequence[ImageRecord]) -> list[Prediction]:
        detector = Detector(TorchBackend(self.model), self.samples.metadata)
        return inference_on_dataset(detector, self.samples.dataset, images)

    @torch.no_grad()
    def _compute_loss(self, dtype: torch.dtype) -> float:
        # Only training mode returns losses, but the norms must not learn from these images.
        for module in self.model.modules():
            module.training = not isinstance(module, nn.modules.batchnorm._BatchNorm)
        indices = np.unique(np.linspace(0, len(self.samples) - 1, LOSS_IMAGE_COUNT).astype(int))
        total_losses = []
        torch.default_generator.manual_seed(0)
        with EventStorage(), mixed_precision(self.model, dtype):
            for batch_indices in np.array_split(indices, -(-len(indices) // LOSS_BATCH_SIZE)):
                batch = [self.samples[SampleKey(int(index), (0,))] for index in batch_indices]
                total_losses.append(float(sum(self.model(batch).values())))
        return float(np.mean(total_losses))


def calibrate_thresholds(
    metadata: ModelMetadata, predictions: Sequence[Prediction]
) -> ModelMetadata:
    """Return `metadata` with the best score and NMS thresholds, and its metrics at those."""
    score_threshold, nms_iou_threshold = select_thresholds(predictions)
    metrics = compute_metrics(
        predictions, metadata.class_names, score_threshold, nms_iou_threshold, metadata.has_masks
    )
    fields = {
        "score_threshold": score_threshold,
        "nms_iou_threshold": nms_iou_threshold,
        "metrics": metrics.get_summary(),
    }
    return metadata.model_copy(update=fields)


def add_training_progress(metadata: ModelMetadata, schedule: TrainingSchedule) -> ModelMetadata:
    """Return `metadata` with the iterations and the seconds that the run has used."""
    assert metadata.training is not None
    progress = {"iterations": schedule.step_count, "seconds": round(schedule.elapsed_seconds, 1)}
    return metadata.model_copy(update={"training": metadata.training.model_copy(update=progress)})
