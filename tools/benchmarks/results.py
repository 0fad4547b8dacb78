"""Store each result in a JSON file, so that an interrupted benchmark can resume."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from plate_det2.utils.file_io import atomic_write

RESULTS = Path(__file__).resolve().parents[2] / "docs/results"
Result = dict[str, Any]


def write_metrics(path: Path, metrics: object) -> None:
    """Write `metrics` as one line of JSON, with floats rounded to two decimals."""
    rounded = json.loads(json.dumps(metrics), parse_float=lambda number: round(float(number), 2))
    with atomic_write(path) as temp_path:
        temp_path.write_text(json.dumps(rounded) + "\n")


def load_or_measure(path: Path, measure: Callable[[], Result]) -> Result:
    """Return the result in `path`. If there is none, call `measure` and store its result first."""
    if not path.exists():
        write_metrics(path, measure() | {"hardware": describe_hardware()})
    return json.loads(path.read_bytes())


def load_results(directory: Path) -> list[Result]:
    """Return all results under `directory`, sorted by path."""
    return [json.loads(path.read_bytes()) for path in sorted(directory.rglob("*.json"))]


def get_hardware_directory(directory: Path) -> Path:
    """Return the subdirectory for this hardware, because results for a time budget depend on it."""
    return directory / re.sub(r"\W+", "-", describe_hardware().lower())


def describe_hardware() -> str:
    """Return the GPU's name, or else the CPU's core count, name and instruction set."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    return f"{os.cpu_count()} cores of {name}, {torch.backends.cpu.get_cpu_capability()}"
