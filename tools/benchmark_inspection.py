"""Measure the plate numbers, statuses, time and memory of `inspect`, on simulated data.

    tools/run python tools/benchmark_inspection.py MODEL

Each result is given for MODEL and for `rules`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from plate_det2.datasets import load_dataset
from plate_det2.inference.loader import load_detector
from plate_det2.inference.protocols import ObjectDetector
from plate_det2.inspection import Inspection, Status, compute_plate_metrics, inspect
from plate_det2.inspection.plates.metrics import PlateMetricsAccumulator
from plate_det2.inspection.results import COLD_PLATE, HOT_CELL
from plate_det2.simulate import simulate_cells, simulate_frames
from plate_det2.simulate.tankhouse.conditions import Condition

# The simulator's defaults are 35-60 plates, margins of 16-56 pixels and horizontal cells.
DESIGNS: dict[str, dict[str, Any]] = {
    "default": {},
    "26-34 plates": {"plates": (26, 34), "margins": (57, 80), "orientation": "standing"},
    "61-68 plates": {"plates": (61, 68), "margins": (10, 40), "orientation": "standing"},
}
SCENARIOS: dict[str, dict[str, Any]] = {
    "ordinary": {"mishaps": 0},
    "mishaps": {"mishaps": 1},
    **{condition: {"mishaps": 0, "condition": condition} for condition in Condition},
}
CELLS_PER_FRAME = 6
# The cells of one plant are correlated, so a scenario uses many small plants.
FRAMES_PER_PLANT = 5


@dataclass
class ScenarioMetrics:
    """Compares the inspections of one scenario with their ground truth."""

    plates: PlateMetricsAccumulator = field(default_factory=PlateMetricsAccumulator)
    counts: Counter[str] = field(default_factory=Counter)

    def add_inspection(self, inspection: Inspection, cells: list[dict[str, Any]]) -> None:
        """Count `cells`, which are entries of truth.json."""
        rows_by_cell = defaultdict(list)
        for finding in inspection.findings:
            rows_by_cell[finding.cell].append(finding)
        statuses = {cell.cell: cell.status for cell in inspection.cells}
        for cell in cells:
            rows = [row for row in rows_by_cell[cell["cell"]] if row.label != HOT_CELL]
            labels = {fault["plate"]: fault["label"] for fault in cell["faults"]}
            labels |= dict.fromkeys(cell.get("cold_plates", []), COLD_PLATE)
            self.plates.add(rows, labels if cell["status"] == Status.FAULTY else {})
            is_healthy = statuses[cell["cell"]] is Status.HEALTHY
            if cell["status"] == Status.HEALTHY:
                self.counts.update(sound=1, sound_healthy=is_healthy)
            elif set(labels.values()) != {"F1"} or cell["status"] != Status.FAULTY:
                self.counts.update(abnormal=1, abnormal_healthy=is_healthy)
            severe_plates = [row.plate for row in rows if row.plate and row.label != "F1"]
            self.counts["wrong"] += sum(plate not in labels for plate in severe_plates)

    def format_columns(self) -> str:
        """Return the cells of a Markdown table row."""
        metrics, counts = self.plates.compute_metrics(), self.counts

        def format_percent(part: int, whole: int) -> str:
            return f"{100 * part / whole:.1f}%" if whole else "-"

        return " | ".join(
            [
                f"{counts['abnormal_healthy']} of {counts['abnormal']}",
                format_percent(self.plates.matched_severe, self.plates.severe),
                format_percent(counts["wrong"], self.plates.severe),
                f"{metrics.false_rows_per_cell:.2f}",
                format_percent(counts["sound_healthy"], counts["sound"]),
            ]
        )


def benchmark_crops(
    directory: Path, detectors: list[ObjectDetector], cell_count: int, seed: int
) -> None:
    """Print the plate metrics on crops of each design."""
    for index, (design, options) in enumerate(DESIGNS.items()):
        dataset_directory = directory / f"cells-{seed}-{index}"
        if not dataset_directory.exists():
            simulate_cells(dataset_directory, cell_count, seed + index, **options)
        dataset = load_dataset(dataset_directory)
        dataset.splits = {"all": list(dataset)}
        for detector in detectors:
            metrics = compute_plate_metrics(detector, dataset, "all")
            print(f"Crops, {design}, {detector.name}\n  {metrics}", flush=True)


def benchmark_scenario(
    directory: Path, detectors: list[ObjectDetector], scenario: str, cell_count: int, seed: int
) -> None:
    """Print a table row for each detector, over at least `cell_count` affected cells."""
    options = SCENARIOS[scenario]
    metrics = [ScenarioMetrics() for _ in detectors]
    for plant_seed in count(seed + 100 * list(SCENARIOS).index(scenario)):
        plant = directory / f"{scenario}-{plant_seed}"
        if not plant.exists():
            simulate_frames(plant, FRAMES_PER_PLANT, plant_seed, **options)
        cells = json.loads((plant / "truth.json").read_text(encoding="utf-8"))["cells"]
        cells = [cell for cell in cells if cell.get("condition") == options.get("condition")]
        for detector, detector_metrics in zip(detectors, metrics, strict=True):
            inspection = inspect(detector, plant / "frames", site=plant / "site.toml")
            detector_metrics.add_inspection(inspection, cells)
        if metrics[0].plates.cells >= cell_count:
            break
    for detector, detector_metrics in zip(detectors, metrics, strict=True):
        print(f"| {scenario} | {detector.name} | {detector_metrics.format_columns()} |", flush=True)


def benchmark_time(directory: Path, models: list[str], seed: int) -> None:
    """Time the whole command on a tenth of a tankhouse, and on all of it."""
    plant = directory / f"tankhouse-{seed}"
    if not plant.exists():
        simulate_frames(plant, 200, seed)
    all_frames = sorted((plant / "frames").iterdir())
    for model in models:
        for frames in (all_frames[:20], all_frames):
            output = Path(tempfile.mkdtemp(dir=directory))
            program = "from plate_det2.cli.app import main; main()"
            arguments = [model, *frames, "--site", plant / "site.toml", "--output", output]
            argv = [sys.executable, "-c", program, "inspect", *map(str, arguments)]
            start = time.perf_counter()
            process = subprocess.Popen(argv, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            if (exit_code := os.waitstatus_to_exitcode(status)) not in (0, 3):
                sys.exit(f"inspect failed with exit status {exit_code}.")
            page = output / "report.html"
            print(
                f"{len(frames) * CELLS_PER_FRAME} cells, {model}: {seconds:.1f} s, peak memory "
                f"{usage.ru_maxrss / 1024:.0f} MB, a report of {page.stat().st_size / 1e6:.1f} MB "
                f"that opens in {_measure_load_seconds(page):.2f} s"
            )


def _measure_load_seconds(page: Path) -> float:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        tab.goto(page.resolve().as_uri())
        tab.screenshot()
        return time.perf_counter() - start


def main() -> None:
    """Run the benchmarks that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--only", choices=["cells", "frames", "time"])
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--cells", type=int, default=200, help="of each design or scenario")
    parser.add_argument("--seed", type=int, default=2_000_000)
    parser.add_argument("--directory", type=Path, help="keep the simulated data here")
    options = parser.parse_args()
    models = list(dict.fromkeys([options.model, "rules"]))
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = options.directory or Path(temp_directory)
        # This comes first, since the peak memory of a child process starts from its parent's.
        if options.only in (None, "time"):
            benchmark_time(directory, models, options.seed)
        detectors = list(map(load_detector, models))
        if options.only in (None, "cells"):
            benchmark_crops(directory, detectors, options.cells, options.seed)
        if options.only in (None, "frames"):
            print(
                "| Scenario | Detector | Abnormal cells called healthy | Exact plate "
                "| F2 and F3 on a sound plate | False rows per cell | Sound cells called healthy |"
            )
            for scenario in options.scenarios:
                benchmark_scenario(directory, detectors, scenario, options.cells, options.seed)


if __name__ == "__main__":
    main()
