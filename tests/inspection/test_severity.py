from dataclasses import replace

import numpy as np
import pytest

from plate_det2.datasets import AnnotatedDataset, Annotation, ImageRecord
from plate_det2.images import ThermalImage, write_image
from plate_det2.inspection import fit_severity_prior
from plate_det2.inspection.plates.analyzer import PlateAnalyzer
from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.fault_candidates import find_inlet_evidence
from tests.helpers.synthetic_plant import CLASS_NAMES, RISES, StubDetector, create_cell

FAULTS = {5: "F1", 12: "F2", 20: "F3"}


def create_dataset(directory, relabel=lambda seed, label: label):
    images = []
    for seed in range(15):
        cell = create_cell(seed, faults=FAULTS)
        write_image(path := directory / f"{seed}.tiff", ThermalImage.from_celsius(cell.celsius))
        objects = zip(cell.labels, cell.boxes.tolist(), strict=True)
        annotations = [Annotation(relabel(seed, label), tuple(box)) for label, box in objects]
        images.append(ImageRecord(path, 548, 155, annotations))
    return AnnotatedDataset(CLASS_NAMES, {"train": images})


def get_severities(prior):
    """Analyze with a model that gives every fault 3:1 odds of F2 over each other severity."""
    cell = create_cell(99, faults=FAULTS)
    detections = cell.detections
    is_fault = np.isin(detections.labels, list(RISES))[:, None]
    detections = replace(
        detections, class_scores=np.where(is_fault, [0, 0, 0.2, 0.6, 0.2], detections.class_scores)
    )
    detector = StubDetector([])
    detector.severity_prior = prior
    image = CellImage(ThermalImage.from_celsius(cell.celsius), cell.plates)
    return {
        row.plate: row.label
        for row in PlateAnalyzer(detector).analyze_cell(image, detections).findings
    }


def test_severity_prior_resolves_ambiguous_severity(tmp_path):
    prior = fit_severity_prior(create_dataset(tmp_path))
    assert prior.median_rise_kelvin == pytest.approx(list(RISES.values()), rel=0.3)
    assert get_severities(prior) == FAULTS
    hotter_plant = prior.model_copy(update={"median_rise_kelvin": [14, 28, 56], "log_std": 0.15})
    assert get_severities(hotter_plant) == {12: "F1", 20: "F2"}
    assert get_severities(None) == dict.fromkeys(FAULTS, "F2")


def test_uninformative_prior_keeps_model_severity(tmp_path):
    def permute_label(seed, label):
        return f"F{(int(label[1]) + seed) % 3 + 1}" if label in RISES else label

    assert get_severities(
        fit_severity_prior(create_dataset(tmp_path, permute_label))
    ) == dict.fromkeys(FAULTS, "F2")


def test_inlet_evidence_compares_two_inlet_like_ports():
    detections = create_cell(0, faults={}).detections
    left_first = np.argsort(detections.boxes[:, 0])
    scores = np.zeros((2, 5))
    scores[left_first, :2] = [[0.95, 0.001], [0.85, 0.1]]
    evidence = find_inlet_evidence(
        replace(detections, class_scores=scores), detections.boxes, CLASS_NAMES, 548
    )
    assert evidence.inlet_first > np.log(10)
