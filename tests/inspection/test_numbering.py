from unittest.mock import MagicMock

import numpy as np
import pytest

from plate_det2.images import ThermalImage, as_image
from plate_det2.inspection import RulesDetector
from plate_det2.inspection.plates.analyzer import PlateAnalyzer
from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.metrics import PlateMetricsAccumulator
from plate_det2.inspection.plates.numbering import locate_first_plate
from plate_det2.simulate.cells.dataset import sample_cell_scene
from plate_det2.structures.detections import Detections
from tests.helpers.synthetic_plant import StubDetector, SyntheticCell, create_cell

FAULTS = {7: "F3", 20: "F2", 21: "F1"}


def analyze_cell(cell, detections=None, plates=None, inlet_first=None, gray=False):
    image = as_image(cell.gray) if gray else ThermalImage.from_celsius(cell.celsius)
    crop = CellImage(image, plates or cell.plates, inlet_first)
    return (
        PlateAnalyzer(StubDetector([]))
        .analyze_cell(crop, cell.detections if detections is None else detections)
        .findings
    )


def create_plain_cell(**options):
    return create_cell(0, **{"plates": 40, "faults": FAULTS, "clutter": False} | options)


def get_severities(rows):
    return {row.plate: row.label for row in rows}


def append_box(detections, box, class_scores):
    return Detections(
        np.vstack([detections.boxes, box]),
        np.append(detections.scores, max(class_scores)),
        np.append(detections.labels, "F2"),
        np.vstack([detections.class_scores, class_scores]),
    )


def test_analyzer_numbers_synthetic_cells_in_every_orientation():
    accumulator = PlateMetricsAccumulator()
    for seed in range(5000, 5200):
        cell = create_cell(seed)
        cell = cell.mirror() if seed & 1 else cell
        cell = cell.transpose() if seed & 2 else cell
        accumulator.add(analyze_cell(cell, gray=bool(seed & 4)), cell.faults)
    assert accumulator.compute_metrics().exact_plate > 94
    assert accumulator.compute_metrics().false_rows_per_cell < 0.03


def test_analyzer_numbers_simulated_cells():
    accumulator = PlateMetricsAccumulator()
    for seed in range(5000, 5100):
        scene = sample_cell_scene(
            np.random.default_rng(seed), crowded=seed % 4 == 0, orientation="mixed"
        )
        faults = {
            annotation.plate: annotation.label
            for annotation in scene.annotations
            if annotation.plate
        }
        boxes = np.array([annotation.box for annotation in scene.annotations])
        labels = [annotation.label for annotation in scene.annotations]
        accumulator.add(
            analyze_cell(
                SyntheticCell(scene.celsius, scene.extra["plates"], faults, boxes, labels)
            ),
            faults,
        )
    assert accumulator.compute_metrics().exact_plate >= 98
    assert accumulator.compute_metrics().false_rows_per_cell < 0.05


@pytest.mark.parametrize("hidden", [(3, 0), (0, 2), (1, 1), (2, 4)])
def test_hidden_end_keeps_rows_without_wrong_numbers(hidden):
    for seed in range(20):
        cell = create_cell(seed, plates=40, faults=FAULTS, hidden=hidden)
        rows = analyze_cell(cell, cell.detections[:3], inlet_first=True)
        assert len(rows) == 3
        assert get_severities(rows) == FAULTS or all(row.plate is None and row.note for row in rows)


@pytest.mark.parametrize("inlet_first", [True, False])
def test_cell_edge_is_not_counted_in_place_of_covered_outlet_plate(inlet_first):
    # Slot 3 is the level step at the cell's edge, 4 to 50 are visible plates, and 51 is covered.
    similarity = np.r_[0, 0, 0, 0.67, np.ones(47), 0, 0, 0, 0]
    amplitude = np.r_[1, 1, 1, 3.1, np.ones(51)]
    levels = np.r_[np.zeros(4), np.ones(47), np.zeros(4)][None]
    step = 1 if inlet_first else -1
    slots = MagicMock(
        template_similarity=similarity[::step],
        relative_amplitude=amplitude[::step],
        levels=levels[:, ::step],
        contrast=3.0,
        get_index=np.asarray,
    )
    slots.__len__.return_value = 55
    no_indices = np.empty(0, int)
    alignment = locate_first_plate(slots, 48, no_indices, no_indices, inlet_first=inlet_first)
    assert alignment.first in (None, 4 if inlet_first else 3)


@pytest.mark.parametrize("plates", [30, 37, 43, 60])
def test_wrong_plate_count_withholds_numbers(plates):
    rows = analyze_cell(create_plain_cell(margins=(50, 50)), plates=plates)
    assert {row.plate for row in rows} == {None}


def test_analyzer_numbers_first_and_last_plates():
    faults = {1: "F3", 40: "F2"}
    assert get_severities(analyze_cell(create_plain_cell(faults=faults))) == faults


def test_either_port_gives_direction():
    cell = create_plain_cell().mirror()
    for port_index in (3, 4):
        assert (
            get_severities(analyze_cell(cell, cell.detections[np.array([0, 1, 2, port_index])]))
            == FAULTS
        )


def test_unknown_inlet_reports_both_numbers():
    cell = create_plain_cell()
    first = analyze_cell(cell, cell.detections[:3])[0]
    assert first.plate is None
    assert "7 from one end and 34 from the other" in first.note


def test_inlet_conflict_withholds_numbers():
    rows = analyze_cell(create_plain_cell(), inlet_first=False)
    assert [row.plate for row in rows] == [None] * 3
    assert "not at the stated end" in rows[0].note


def test_detections_of_one_plate_merge_across_severities():
    cell = create_plain_cell(faults={7: "F3"})
    detections = append_box(cell.detections[1:], cell.boxes[0], [0, 0, 0, 0.3, 0.35])
    detections = append_box(detections, cell.boxes[0] + 1, [0, 0, 0, 0.3, 0.32])
    (row,) = analyze_cell(cell, detections, gray=True)
    assert (row.plate, row.label, row.score) == (7, "F3", 0.65)


def test_box_between_plates_is_merged_or_unnumbered():
    cell = create_plain_cell(margins=(34, 34))
    detections = cell.detections
    for center in (34 + 12 * 20, 34 + 12 * 30):
        detections = append_box(detections, [center - 6, 10, center + 6, 140], [0, 0, 0, 0.6, 0])
    rows = analyze_cell(cell, detections)
    assert [row.plate for row in rows] == [7, 20, 21, None]
    assert "between two plates" in rows[-1].note


def test_wide_box_gives_one_row_per_hot_plate():
    faults = {11: "F2", 12: "F3", 13: "F1", 14: "F2"}
    cell = create_plain_cell(faults=faults)
    run = [*cell.boxes[0, :2], *cell.boxes[3, 2:]]
    assert (
        get_severities(analyze_cell(cell, append_box(cell.detections[4:], run, [0, 0, 0, 0.9, 0])))
        == faults
    )


def test_analyzer_adds_hot_plate_missed_by_model():
    cell = create_plain_cell()
    missed, *others = analyze_cell(cell, cell.detections[1:])
    assert (missed.plate, missed.label, missed.found_by) == (7, "F3", "rules")
    assert "missed" in missed.note
    assert [row.found_by for row in others] == ["model", "model"]


def test_analyzer_drops_f1_without_rise():
    cell = create_plain_cell(margins=(34, 34))
    detections = append_box(cell.detections, [394, 10, 406, 140], [0, 0, 0.6, 0, 0])
    assert get_severities(analyze_cell(cell, detections)) == FAULTS
    assert get_severities(analyze_cell(cell, detections, gray=True)) == FAULTS | {31: "F1"}


def test_numbering_tolerates_uncorrected_distortion():
    cell = create_plain_cell()
    x = np.arange(548.0)
    distorted = x + 7 * np.sin(np.pi * x / 548)
    cell.celsius = np.array([np.interp(distorted, x, row) for row in cell.celsius])
    cell.boxes[:, ::2] = np.interp(cell.boxes[:, ::2], distorted, x)
    assert get_severities(analyze_cell(cell)) == FAULTS


def test_findings_have_temperatures_only_for_radiometric_images():
    cell = create_plain_cell(faults={7: "F3"})
    (row,) = analyze_cell(cell)
    assert row.rise_kelvin == pytest.approx(29, abs=4)
    assert row.peak_celsius == pytest.approx(cell.celsius.max(), abs=0.2)
    (row,) = analyze_cell(cell, gray=True)
    assert (row.plate, row.rise_kelvin, row.peak_celsius) == (7, None, None)


def test_rules_detect_and_classify_synthetic_faults():
    analyzer, accumulator = PlateAnalyzer(None), PlateMetricsAccumulator()
    for seed in range(6000, 6100):
        cell = create_cell(seed)
        crop = CellImage(ThermalImage.from_celsius(cell.celsius), cell.plates, True)
        accumulator.add(
            analyzer.analyze_cell(crop, analyzer.detect([crop])[0]).findings, cell.faults
        )
    scores = accumulator.compute_metrics()
    assert scores.exact_plate > 85
    assert scores.false_rows_per_cell < 0.1
    assert scores.right_grade > 93


def test_rules_give_boxes_without_a_plate_count():
    cell = create_plain_cell().transpose()
    detections = RulesDetector()(ThermalImage.from_celsius(cell.celsius))
    assert detections.labels.tolist() == ["F3", "F2", "F1"]
    assert detections.boxes[:, [1, 3]] == pytest.approx(cell.boxes[:3, [1, 3]], abs=3)
    assert not len(RulesDetector()(create_plain_cell(faults={}).gray))


@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (16, 16), (155, 548), (600, 600)])
def test_rules_find_nothing_in_noise_or_a_flat_image(shape):
    noise = np.random.default_rng(0).integers(100, 110, shape, np.uint8)
    assert [len(detections) for detections in RulesDetector().batch([noise, noise * 0])] == [0, 0]
