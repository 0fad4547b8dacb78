"""A prior on the rise of each severity, fitted to a plant's labels."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from plate_det2.checkpoint.metadata import SeverityPrior
from plate_det2.datasets import AnnotatedDataset, Annotation, ImageRecord
from plate_det2.datasets.builtin_meta import SEVERITIES
from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.temperature_rise import measure_rises
from plate_det2.inspection.site.rectification import correct_dead_pixels

MAX_CELL_COUNT = 100
MIN_FAULT_COUNT = 10
MIN_RISE_KELVIN = 1.0
MIN_LOG_STD = 0.15
# Lets a clear measurement override a confident model.
PROBABILITY_FLOOR = 0.01
OUTLIER_DEVIATIONS = 2.5


def get_fault_annotations(image: ImageRecord) -> list[Annotation]:
    """Return the annotations of `image` with the class F1, F2 or F3."""
    return [
        annotation for annotation in image.annotations if annotation.label.upper() in SEVERITIES
    ]


def fit_severity_prior(dataset: AnnotatedDataset) -> SeverityPrior | None:
    """Fit the prior. Return None without a temperature scale or enough faults of each severity."""
    faulty = [image for image in dataset.splits["train"] if get_fault_annotations(image)]
    log_rises = defaultdict(list)
    for image in faulty[:: len(faulty) // MAX_CELL_COUNT + 1]:
        for severity, rise in _iter_labeled_rises(dataset, image):
            log_rises[severity].append(np.log(max(rise, MIN_RISE_KELVIN)))
    if any(len(log_rises[severity]) < MIN_FAULT_COUNT for severity in SEVERITIES):
        return None
    log_medians = {severity: np.median(log_rises[severity]) for severity in SEVERITIES}
    log_std = np.concatenate(
        [log_rises[severity] - log_medians[severity] for severity in SEVERITIES]
    ).std()
    return SeverityPrior(
        median_rise_kelvin=np.exp(list(log_medians.values())).tolist(),
        log_std=max(log_std, MIN_LOG_STD),
    )


def classify_severity(probabilities: np.ndarray, peak_rise: float, prior: SeverityPrior) -> str:
    """Return the most probable severity, given a model's (3,) `probabilities` and the rise.

    If the labels did not depend on the rise, `prior.log_std` is large and the model decides.
    """
    distances = (
        np.log(max(peak_rise, MIN_RISE_KELVIN) / np.array(prior.median_rise_kelvin)) / prior.log_std
    )
    return SEVERITIES[
        np.argmax(
            np.log(probabilities / probabilities.sum() + PROBABILITY_FLOOR) - distances**2 / 2
        )
    ]


def is_below_min_rise(peak_rise: float, prior: SeverityPrior) -> bool:
    """Return whether `peak_rise` is below that of nearly every labeled F1."""
    return peak_rise < prior.median_rise_kelvin[0] * np.exp(-OUTLIER_DEVIATIONS * prior.log_std)


def _iter_labeled_rises(
    dataset: AnnotatedDataset, image: ImageRecord
) -> Iterator[tuple[str, float]]:
    plates = image.extra.get("plates")
    cell = CellImage(
        correct_dead_pixels(dataset.read(image)), plates, grey_range=dataset.grey_range
    )
    if not cell.kelvin_per_unit or not cell.bars:
        return
    faults = get_fault_annotations(image)
    centers = cell.transpose_boxes(np.array([annotation.box for annotation in faults]))[
        :, [0, 2]
    ].mean(axis=1)
    slots = cell.get_aligned_slots(cell.spacing.compute_phasor(centers, np.ones(len(centers))))
    indices = slots.get_index(centers).round().clip(0, len(slots) - 1).astype(int)
    peaks = measure_rises(cell, slots, indices).peak[indices]
    yield from zip((annotation.label.upper() for annotation in faults), peaks, strict=True)
