#!/usr/bin/env python
"""Run every check that needs a GPU: the tests, the throughput table and the plate paper's recipe.

The recipe is the paper's full model for all its 8,000 steps, on 2,000 simulated cells.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from plate_det2.simulate import simulate_cells

ROOT = Path(__file__).resolve().parents[1]
PAPER_CONFIG = "configs/electrolyzer/improved_R_50_FPN.yaml"
# The paper's 1,280 training, 320 validation and 400 test images.
CELL_COUNT = 2000
VALIDATION_PERIOD = 4000


def run_check(title: str, *arguments: object, **variables: str) -> bool:
    """Run Python with `arguments` in the repository's root, and return whether it succeeded."""
    print(f"\n## {title}", flush=True)
    start = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    status = subprocess.call(command, cwd=ROOT, env=os.environ | variables)
    print(f"{title}: exit status {status} after {time.monotonic() - start:.0f} s", flush=True)
    return status == 0


def run_paper_recipe(weights: str) -> bool:
    """Train the plate paper's full model, and evaluate it on the test split."""
    with tempfile.TemporaryDirectory() as directory:
        simulate_cells(Path(directory, "electrolyzer"), CELL_COUNT)
        run_directory = Path(directory, "run")
        command = ["tools/train_net.py", "--config-file", PAPER_CONFIG]
        options = ["OUTPUT_DIR", run_directory, "TEST.EVAL_PERIOD", VALIDATION_PERIOD]
        training = [*command, *options, "MODEL.WEIGHTS", weights]
        evaluation = [*command, "--eval-only", *options, "DATASETS.TEST", "['electrolyzer_test']"]
        variables = {"DETECTRON2_DATASETS": directory}
        return run_check("Paper recipe", *training, **variables) and run_check(
            "Paper recipe, test split", *evaluation, **variables
        )


def main() -> None:
    """Run the checks, and exit with 1 if any failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="resnet50", help="The ImageNet ResNet-50.")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU, so nothing was checked.")
    tests = ["-m", "pytest", "-q", "--numprocesses=4", "tests/test_gpu.py"]
    results = [
        run_check("Tests", *tests),
        run_check("Throughput", "tools/benchmark_throughput.py"),
        run_paper_recipe(args.weights),
    ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
