#!/usr/bin/env python
"""Measure the CPU latency per image of every export of the plate-det2 and YOLO models.

Models that tools/benchmark_training.py has not trained are trained first. Use an idle machine.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.charts import Point, draw_chart
from benchmarks.environment import run_in_baseline_environment
from benchmarks.results import RESULTS, Result, load_or_measure, load_results
from benchmarks.training import LONG_MINUTES, TRIAL_MINUTES, YOLO_GROUPS, TrainingBenchmark
from tabulate import tabulate

PLATE_DET2_MINUTES = {"auto": 5, "fast": 5}


def measure_latency(benchmark: TrainingBenchmark) -> Result:
    """Time all exports on the dataset of `benchmark`."""
    best_yolo = benchmark.select_best_model("yolo")
    plate_det2_runs = {
        name: benchmark.get_run_directory(name, minutes)
        for name, minutes in PLATE_DET2_MINUTES.items()
    }
    # The other YOLO is timed with its trial's weights, and not evaluated.
    yolo_runs = {
        name: benchmark.get_run_directory(
            name, LONG_MINUTES if name == best_yolo else TRIAL_MINUTES
        )
        for name in YOLO_GROUPS["yolo"]
    }
    timings = run_in_baseline_environment(
        "benchmarks.latency",
        data=benchmark.dataset_directory,
        plate_det2_runs=plate_det2_runs,
        yolo_runs=yolo_runs,
        evaluated_yolo=best_yolo,
    )
    return {"dataset": benchmark.dataset_directory.name, **timings}


def format_rows(result: Result) -> list[list[str]]:
    """Return one table row for the fastest float export and int8 export of each model."""
    fastest: dict[tuple[str, bool], Result] = {}
    for row in sorted(result["rows"], key=lambda row: row["ms"]):
        # engine="auto" never selects OpenVINO for int8.
        if not (row["model"] in PLATE_DET2_MINUTES and row["export"] == "openvino int8"):
            fastest.setdefault((row["model"], "int8" in row["export"]), row)
    fastest_yolo_ms = min(
        row["ms"] for row in fastest.values() if row["model"] in YOLO_GROUPS["yolo"]
    )
    return [
        [
            *(result["dataset"], row["model"], row["export"]),
            "" if row["AP"] is None else f"{row['AP']:.1f}",
            f"{row['ms']:.2f}",
            "" if row["bare_ms"] is None else f"{row['bare_ms']:.2f}",
            f"{fastest_yolo_ms / row['ms']:.2f}",
        ]
        for row in fastest.values()
    ]


def main() -> None:
    """Run the missing benchmarks, then print the table and draw the chart."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs="*")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--runs", type=Path, default=Path("output/benchmark"))
    args = parser.parse_args()

    for data in args.datasets:
        benchmark = TrainingBenchmark(data, args.results / "training", args.runs)
        load_or_measure(
            args.results / f"latency/{data.name}.json", partial(measure_latency, benchmark)
        )

    results = load_results(args.results / "latency")
    headings = ["Data", "Model", "Export", "AP", "ms", "Forward ms", "Speed against YOLO"]
    rows = [row for result in results for row in format_rows(result)]
    print(tabulate(rows, headings, "github", disable_numparse=True))
    points = [
        Point(result["dataset"], row["model"], row["ms"], row["AP"])
        for result in results
        for row in result["rows"]
        if row["AP"] is not None
    ]
    draw_chart(points, "Milliseconds per image", args.results / "latency.png")


if __name__ == "__main__":
    main()
