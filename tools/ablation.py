#!/usr/bin/env python
"""Run the papers' ablations on any dataset. Repeat the command to resume after an interruption."""

import argparse
import os
from pathlib import Path

import torch
from ablation_study.runner import list_runs, run_pending
from ablation_study.summary import format_tables
from ablation_study.variants import GROUPS

from plate_det2.cli.error_handling import handle_cli_errors
from plate_det2.utils.logger import setup_logger

# Each process loads a model, its optimizer and up to 1 GB of images.
MAX_JOB_COUNT = 4


def parse_positive_int(text: str) -> int:
    """Parse an option that must be at least 1."""
    if int(text) < 1:
        raise ValueError(f"Expected a positive integer, got {text}")
    return int(text)


def main() -> None:
    """Train the runs that have no result, and print the tables."""
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("datasets", type=Path, nargs="*", help="With none, only the tables are printed.")
    add_argument("--output", type=Path, default=Path("output/ablation"))
    add_argument(
        "--variants", nargs="+", default=[], help=f"{', '.join(GROUPS)}, a variant or a .py."
    )
    add_argument("--seeds", type=parse_positive_int, default=3)
    add_argument("--size", choices=["lean", "paper"], default="paper" if has_gpu else "lean")
    add_argument(
        "--iterations",
        type=parse_positive_int,
        help="Default: 1,000, or the value in a paper's config.",
    )
    add_argument(
        "--jobs",
        type=parse_positive_int,
        default=1 if has_gpu else min(os.cpu_count() or 1, MAX_JOB_COUNT),
    )
    args = parser.parse_args()
    if len({data.resolve().name for data in args.datasets}) < len(args.datasets):
        parser.error(
            "results are named after the datasets' directories, so those names must differ"
        )

    options = (args.variants, args.seeds, args.size, args.iterations, args.output)
    run_pending([run for data in args.datasets for run in list_runs(data, *options)], args.jobs)
    print(format_tables(args.output) or f"There are no results in {args.output}.\n", end="")


if __name__ == "__main__":
    setup_logger()
    with handle_cli_errors():
        main()
