"""Conversion of a model's raw detections to evidence about plates and about the inlet."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plate_det2.datasets.builtin_meta import SEVERITIES
from plate_det2.structures.detections import Detections

PORT_ZONE_FRACTION = 0.25  # Of the cell's length. A port is accepted only this near an end.
PROBABILITY_FLOOR = 0.002  # Bounds the odds that one end contributes.


@dataclass(frozen=True)
class FaultCandidates:
    """Boxes that may be faults, by decreasing probability.

    Attributes:
        boxes: (N, 4) XYXY, with x along the cell.
        severity_probabilities: (N, 3) the probabilities of F1, F2 and F3.
    """

    boxes: np.ndarray
    severity_probabilities: np.ndarray

    @property
    def probabilities(self) -> np.ndarray:
        """(N,) summed over the severities, so that a plate split between two is not lost."""
        return self.severity_probabilities.sum(axis=1)

    @property
    def centers(self) -> np.ndarray:
        """(N,) the box centers along the cell."""
        return self.boxes[:, [0, 2]].mean(axis=1)

    @property
    def widths(self) -> np.ndarray:
        """(N,) the box sizes along the cell."""
        return self.boxes[:, 2] - self.boxes[:, 0]


@dataclass(frozen=True)
class InletEvidence:
    """The evidence of the detected In and Out.

    Attributes:
        inlet_first: The log odds that the inlet is at the start of the cell.
        positions: The ports with a probability of at least 0.5, in pixels along the cell.
    """

    inlet_first: float
    positions: np.ndarray


def has_plate_classes(class_names: Sequence[str]) -> bool:
    """Return whether any class is F1, F2 or F3, in any letter case."""
    return any(name.upper() in SEVERITIES for name in class_names)


def _get_class_probabilities(
    detections: Detections, class_names: Sequence[str], target_names: Sequence[str]
) -> np.ndarray:
    """Return (N, len(target_names)) probabilities, with zeros for a class that the model lacks."""
    matches = [[name.upper() == target.upper() for target in target_names] for name in class_names]
    return detections.class_scores.reshape(-1, len(class_names)) @ np.array(matches, np.float32)


def find_fault_candidates(
    detections: Detections, boxes: np.ndarray, class_names: Sequence[str], threshold: float
) -> FaultCandidates:
    """Select the detections that reach `threshold`. `boxes` are theirs, with x along the cell."""
    severity_probabilities = _get_class_probabilities(detections, class_names, SEVERITIES)
    order = np.argsort(-severity_probabilities.sum(axis=1), kind="stable")
    order = order[severity_probabilities[order].sum(axis=1) >= threshold]
    return FaultCandidates(boxes[order], severity_probabilities[order])


def find_inlet_evidence(
    detections: Detections, boxes: np.ndarray, class_names: Sequence[str], length: int
) -> InletEvidence:
    """Compare the best port detections at the two ends. `boxes` have x along the cell."""
    probabilities = _get_class_probabilities(detections, class_names, ("In", "Out"))
    centers = boxes[:, [0, 2]].mean(axis=1)
    log_odds, positions = 0.0, []
    for sign, zone in (
        (1, centers < PORT_ZONE_FRACTION * length),
        (-1, centers > (1 - PORT_ZONE_FRACTION) * length),
    ):
        if zone.any():
            port_probabilities = probabilities[zone].sum(axis=1)
            inlet, outlet = probabilities[zone][port_probabilities.argmax()] + PROBABILITY_FLOOR
            log_odds += sign * float(np.log(inlet / outlet) * min(1, 2 * port_probabilities.max()))
            if port_probabilities.max() >= 0.5:
                positions.append(centers[zone][port_probabilities.argmax()])
    return InletEvidence(log_odds, np.array(positions))
