#!/usr/bin/env python
"""Measure the AP of `plate-det2 train DATA --minutes M` and of the baselines at equal budgets.

Each result is stored, and is not measured again on the same hardware. Use an idle machine.
"""

import argparse
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from benchmarks.charts import Point, draw_chart
from benchmarks.results import RESULTS, Result, load_results
from benchmarks.training import LONG_MINUTES, PLATE_DET2_CONFIGS, YOLO_GROUPS, TrainingBenchmark
from tabulate import tabulate


def format_row(result: Result) -> list[str]:
    """Return the table cells of one result."""
    test = result["test"]
    cells = [result["dataset"], result["model"], f"{result['minutes']:g}"]
    for name, (low, high) in test["intervals"].items():
        cells.append(f"{test[name]:.1f} ({low:.0f}-{high:.0f})")
    return [*cells, f"{test['AP75']:.1f}", f"{result['seconds_taken']:.0f} s"]


def make_point(result: Result) -> Point:
    """Return the chart point of one result."""
    panel, test = f"{result['dataset']}\n{result['hardware']}", result["test"]
    return Point(panel, result["model"], result["minutes"], test["AP"], test["intervals"]["AP"])


def main() -> None:
    """Run the missing benchmarks, then print the tables and draw the chart."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("datasets", type=Path, nargs="*")
    add_argument(
        "--models",
        nargs="+",
        choices=[*PLATE_DET2_CONFIGS, *YOLO_GROUPS],
        default=["auto", *YOLO_GROUPS],
    )
    add_argument(
        "--minutes", type=float, nargs="+", default=[2, 5, LONG_MINUTES], help="For auto and fast."
    )
    add_argument("--results", type=Path, default=RESULTS)
    add_argument("--runs", type=Path, default=Path("output/benchmark"))
    args = parser.parse_args()

    directory = args.results / "training"
    for data in args.datasets:
        benchmark = TrainingBenchmark(data, directory, args.runs)
        for model in args.models:
            name = benchmark.select_best_model(model) if model in YOLO_GROUPS else model
            for minutes in args.minutes if model in ("auto", "fast") else [LONG_MINUTES]:
                benchmark.get_result(name, minutes)

    results = [result for result in load_results(directory) if result["test"]]
    results.sort(key=itemgetter("hardware", "dataset", "model", "minutes"))
    headings = ["Data", "Model", "Minutes", "AP", "AP50", "AP75", "Elapsed"]
    for hardware, rows in groupby(results, itemgetter("hardware")):
        table = tabulate(map(format_row, rows), headings, "github", disable_numparse=True)
        print(f"### {hardware}\n\n{table}\n")
    draw_chart(list(map(make_point, results)), "Minutes of training", args.results / "training.png")


if __name__ == "__main__":
    main()
