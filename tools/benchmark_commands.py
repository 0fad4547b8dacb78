#!/usr/bin/env python
"""Measure the time and peak memory of each command, on simulated inputs of two sizes.

Commands with a model use the zoo's ONNX forms. Use an idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

API_SCRIPT = """
import pathlib, sys
from plate_det2 import Detector
detector = Detector.load("simulated-cells.onnx")
for path in pathlib.Path(sys.argv[1]).iterdir():
    detector(path)
"""


def measure_command(*command: object) -> str:
    """Run `command`, and return its wall-clock time and peak memory as text."""
    start_time = time.perf_counter()
    process = subprocess.Popen([str(argument) for argument in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        sys.exit(f"Command failed: {command}")
    return f"{time.perf_counter() - start_time:.2f} s, {usage.ru_maxrss / 1024:.0f} MB"


def time_commands(count: int, seed: int) -> dict[str, str]:
    """Measure the commands on `count` simulated cells, in the working directory."""
    commands = {
        "simulate cells": f"simulate cells cells --count {count} --seed {seed}",
        "import": "import cells imported",
        "check": "check imported",
        "evaluate": "evaluate simulated-cells.onnx cells --split train",
        "predict": "predict simulated-cells.onnx cells --output predicted",
        "inspect --plates": "inspect simulated-cells.onnx cells --plates 48 --output crops",
        "simulate frames": f"simulate frames plant --count {count // 6} --seed {seed}",
        "cut": "cut plant/frames --site plant/site.toml --output cut",
        "inspect --site": "inspect simulated-cells.onnx plant/frames --site plant/site.toml "
        "--output frames",
        "simulate substation": f"simulate substation yard --count {count // 4} --seed {seed}",
        "predict, masks": "predict simulated-substation.onnx yard --output masks",
        "inspect, equipment": "inspect simulated-substation.onnx yard --output devices",
    }
    measurements = {
        name: measure_command("plate-det2", *command_line.split())
        for name, command_line in commands.items()
    }
    return measurements | {
        "Detector": measure_command(sys.executable, "-c", API_SCRIPT, "cells/train")
    }


def time_single_jobs() -> dict[str, str]:
    """Measure the commands whose cost does not depend on the input size."""
    image = min(Path("cells/test").iterdir())
    commands = {
        "--help": "--help",
        "predict, one image": f"predict simulated-cells.onnx {image} --output one",
        "inspect, one image": f"inspect simulated-cells.onnx {image} --plates 48 --output single",
        "predict, one image, torch": f"predict simulated-cells {image} --output slow",
        "export": "export simulated-cells --output model.onnx",
        "export --int8": "export simulated-cells --output int8.onnx --int8 cells",
    }
    return {
        name: measure_command("plate-det2", *command_line.split())
        for name, command_line in commands.items()
    }


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=60, help="Cells in the small input.")
    parser.add_argument("--seed", type=int, default=7000)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as large_directory,
        tempfile.TemporaryDirectory() as small_directory,
    ):
        os.chdir(large_directory)
        large_results = time_commands(10 * args.count, args.seed)
        os.chdir(small_directory)
        small_results = time_commands(args.count, args.seed + 1) | time_single_jobs()
    rows = (
        [f"`{name}`", measurements, large_results.get(name, "")]
        for name, measurements in small_results.items()
    )
    headers = ["Command", f"{args.count} cells", f"{10 * args.count} cells"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
