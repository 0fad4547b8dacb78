"""Collect a detector's raw detections on annotated images, in a compact form."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from plate_det2.datasets import AnnotatedDataset, ImageRecord, encode_mask
from plate_det2.inference.detector import get_inference_batch_size
from plate_det2.inference.protocols import BatchPredictor
from plate_det2.structures.detections import Detections
from plate_det2.structures.segmentation import Rle
from plate_det2.utils.concurrency import prefetch_batches


@dataclass(frozen=True)
class Prediction:
    """The raw detections of one image. Their masks are stored as RLE in `segmentations`."""

    image: ImageRecord
    detections: Detections
    segmentations: list[Rle] | None = None


def inference_on_dataset(
    detector: BatchPredictor, dataset: AnnotatedDataset, records: Iterable[ImageRecord]
) -> list[Prediction]:
    """Run `detector` on the given records of `dataset`, and return one prediction per record."""
    predictions = []
    samples = ((record, dataset.read(record)) for record in records)
    for batch in prefetch_batches(samples, get_inference_batch_size(detector)):
        results = detector.batch([image for _, image in batch], all_candidates=True)
        for (record, _), detections in zip(batch, results, strict=True):
            masks = detections.masks
            segmentations = None if masks is None else [encode_mask(mask) for mask in masks]
            predictions.append(Prediction(record, replace(detections, masks=None), segmentations))
    return predictions
