import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ablation_study.adjacency import find_adjacent_boxes
from ablation_study.metrics import evaluate_variant
from ablation_study.runner import build_run_config, list_runs, run_pending
from ablation_study.summary import format_tables

from plate_det2 import Detector, InputError
from plate_det2.checkpoint.metadata import FittedAnchors
from plate_det2.checkpoint.resolve import MODEL_FILE, STARTER, get_zoo_path
from plate_det2.datasets import load_dataset
from plate_det2.evaluation.evaluator import evaluate
from plate_det2.simulate import simulate_cells

TOOL = Path(__file__).parents[2] / "tools/ablation.py"


def iter_models(directory, names, size):
    dataset = load_dataset(directory)
    for run in list_runs(directory, names, 1, size, None, Path("unused")):
        adapter = build_run_config(run, dataset)
        adapter.set_anchors(FittedAnchors(is_tall=True, shapes=[]))
        yield run.variant.name, adapter.build_model()


@pytest.mark.parametrize("size", ["lean", "paper"])
def test_variants_change_only_their_components(cell_dataset_directory, size):
    actual = {}
    for name, model in iter_models(cell_dataset_directory, ["plates", "giou", "lambda-0.5"], size):
        rpn, predictor = model.proposal_generator, model.roi_heads.box_predictor
        anchors = rpn.anchor_generator.cell_anchors._buffers["0"]
        ratios = (anchors[:, 3] / anchors[:, 2]).round(decimals=2).tolist()
        weight = getattr(predictor.iou_loss, "keywords", {}).get("scale_weight")
        actual[name] = predictor.box_reg_loss_type, weight, ratios, bool(rpn.gaussian_nms)
    stock, thin = [0.5, 1, 2], [4, 8]
    assert actual == {
        "stock": ("smooth_l1", None, stock, False),
        "g2iou": ("g2iou", 1, stock, False),
        "g2iou-anchors": ("g2iou", 1, thin, False),
        "g2iou-anchors-nms": ("g2iou", 1, thin, True),
        "giou": ("giou", None, stock, False),
        "lambda-0.5": ("g2iou", 0.5, stock, False),
    }


def test_se_variants_differ_only_in_se_blocks(substation_dataset_directory):
    (_, base_model), (_, se_model) = iter_models(substation_dataset_directory, [], "lean")
    added = se_model.state_dict().keys() - base_model.state_dict().keys()
    assert added and all(".se." in key for key in added)


def test_evaluate_variant_matches_gaussian_nms_of_model(cell_model, cell_dataset_directory):
    dataset = load_dataset(cell_dataset_directory)
    metrics = evaluate_variant(cell_model, dataset)
    expected = evaluate(Detector.load(cell_model), dataset, "test").metrics.AP
    assert metrics["gaussian"]["test"]["AP"] == pytest.approx(expected, abs=0.01)
    assert metrics["hard"]["test"]["AP"] != pytest.approx(expected, abs=0.01)


def test_ablation_runs_resumes_and_rejects_changed_options(tmp_path, monkeypatch):
    # A local directory takes precedence over the backbone of the same name, which is a download.
    monkeypatch.chdir(tmp_path)
    Path("resnet18").mkdir()
    Path("resnet18", MODEL_FILE).symlink_to(get_zoo_path(STARTER))
    simulate_cells(data := tmp_path / "cells", count=16, seed=2, crowded=True)
    output = tmp_path / "results"
    options = ["--variants", "stock", "g2iou", "--seeds", "2", "--size", "lean", "--output", output]
    command = [sys.executable, TOOL, data, *options, "--iterations", "2"]
    table = subprocess.check_output(command, text=True)
    assert [list(map(str.strip, line.split("|")[1:4])) for line in table.splitlines()[2:]] == [
        [variant, nms, "2"] for variant in ("stock", "g2iou") for nms in ("hard", "gaussian")
    ]

    deleted_path, *other_paths = sorted(output.glob("*.json"))
    deleted_path.unlink()
    mtimes = [path.stat().st_mtime_ns for path in other_paths]
    assert subprocess.check_output(command, text=True) == table
    assert [path.stat().st_mtime_ns for path in other_paths] == mtimes

    with pytest.raises(InputError, match="'iterations'"):
        run_pending(list_runs(data, ["giou"], 1, "lean", 3, output), job_count=1)


@pytest.mark.parametrize(("name", "message"), [("with-se", "no polygons"), ("gio", "no variant")])
def test_list_runs_rejects_invalid_variant(cell_dataset_directory, name, message):
    with pytest.raises(InputError, match=message):
        list_runs(cell_dataset_directory, [name], 1, "lean", None, Path("unused"))


def test_format_tables_reads_stored_results():
    tables = format_tables(Path(__file__).parents[2] / "docs/results/ablation")
    assert tables.count("Final NMS") == 3
    assert "±" in tables


def test_find_adjacent_boxes_uses_half_width():
    boxes = [(0, 0, 10, 90), (14, 20, 24, 60), (30, 20, 40, 60), (30, 70, 40, 90)]
    assert find_adjacent_boxes(np.array(boxes, float)).tolist() == [True, True, False, False]
