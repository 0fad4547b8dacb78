"""The job of `plate-det2 predict`: write previews and detections, or pre-labels."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from plate_det2.datasets import encode_mask, write_prelabels
from plate_det2.datasets.builtin_meta import PLATE_COLORS
from plate_det2.errors import InputError
from plate_det2.images import (
    TemperatureScale,
    ThermalImage,
    UnreadableImage,
    draw_detections,
    iter_images,
    render_preview,
    write_preview,
)
from plate_det2.inference.detector import INFERENCE_BATCH_SIZE, get_inference_batch_size
from plate_det2.inference.protocols import ObjectDetector
from plate_det2.structures.detections import Detections
from plate_det2.utils.concurrency import map_batch_with_errors, prefetch_batches
from plate_det2.utils.file_io import NameAllocator, atomic_directory
from plate_det2.utils.logger import track_progress

MAX_LISTED_ERRORS = 10


@dataclass
class PredictionRun:
    """Runs a detector on image files, and continues after an unusable file.

    Attributes:
        error_messages: One per skipped file. If all are skipped, the run raises `InputError`.
        undecoded_counts: By format name, the radiometric files that were used as 8-bit images.
    """

    detector: ObjectDetector
    paths: Sequence[Path]
    min_score: float | None = None
    all_candidates: bool = False
    scale: TemperatureScale | None = None
    error_messages: list[str] = field(default_factory=list, init=False)
    undecoded_counts: Counter[str] = field(default_factory=Counter, init=False)

    def write_previews_and_json(self, output_directory: Path) -> int:
        """Write one JPEG per image and predictions.json, and return the number of detections."""
        records: list[dict[str, Any]] = []
        names = NameAllocator()
        with atomic_directory(output_directory) as directory, ThreadPoolExecutor(1) as executor:
            pending: list[Future] = []
            for image, detections in self._iter_detections():
                assert image.path is not None
                preview_name = names.allocate(f"{image.path.stem}.jpg")
                preview_path = directory / preview_name
                pending.append(executor.submit(_write_preview, preview_path, image, detections))
                if len(pending) > INFERENCE_BATCH_SIZE:
                    pending.pop(0).result()
                records += _iter_records(image.path, preview_name, detections)
            for future in pending:
                future.result()
            lines = ",\n".join(json.dumps(record) for record in records)
            (directory / "predictions.json").write_text(f"[\n{lines}\n]\n")
        return len(records)

    def write_labelme(self, output_directory: Path) -> list[Path | None]:
        """Write pre-labels, and return each image's new label file, or None if one existed."""
        return [
            write_prelabels(output_directory, image, detections, self._get_display_range(image))
            for image, detections in self._iter_detections()
        ]

    def _get_display_range(self, image: ThermalImage) -> tuple[float, float] | None:
        """Return the values that the normalizer maps to 0 and 255, so equal rises look alike."""
        normalizer = self.detector.info.normalizer
        if image.kind.is_8_bit or normalizer is None or normalizer.gain is None:
            return None
        low = float(np.nanmedian(image.pixels)) - normalizer.level / normalizer.gain
        return low, low + 255 / normalizer.gain

    def _iter_detections(self) -> Iterator[tuple[ThermalImage, Detections]]:
        for images in prefetch_batches(
            self._iter_images(), get_inference_batch_size(self.detector)
        ):
            results = map_batch_with_errors(self._detect_batch, images)
            for image, result in zip(images, results, strict=True):
                if isinstance(result, InputError):
                    self.error_messages.append(str(result))
                    continue
                if image.undecoded_format:
                    self.undecoded_counts[image.undecoded_format] += 1
                yield image, result
        if len(self.error_messages) == len(self.paths):
            raise InputError("\n".join(self.error_messages[:MAX_LISTED_ERRORS]))

    def _detect_batch(self, images: Sequence[ThermalImage]) -> list[Detections]:
        return self.detector.batch(images, self.min_score, self.all_candidates)

    def _iter_images(self) -> Iterator[ThermalImage]:
        for image in iter_images(track_progress(self.paths, "Predicting"), self.scale):
            if isinstance(image, UnreadableImage):
                self.error_messages.append(image.message)
            else:
                yield image


def _write_preview(path: Path, image: ThermalImage, detections: Detections) -> None:
    labels, scores = detections.labels, detections.scores
    captions = [f"{label} {score:.2f}" for label, score in zip(labels, scores, strict=True)]
    boxes, masks = detections.boxes, detections.masks
    preview = draw_detections(
        render_preview(image), boxes, captions, labels, masks, class_colors=PLATE_COLORS
    )
    write_preview(path, preview)


def _iter_records(
    image_path: Path, preview_name: str, detections: Detections
) -> Iterator[dict[str, Any]]:
    masks = detections.masks
    for index, (x0, y0, x1, y1) in enumerate(detections.boxes.tolist()):
        yield {
            "image": str(image_path),
            "label": str(detections.labels[index]),
            "score": round(float(detections.scores[index]), 5),
            "bbox": [round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)],
            **({} if masks is None else {"segmentation": encode_mask(masks[index])}),
            "picture": preview_name,
        }
