"""The whole job on simulated data: train a model on cells, then inspect a tankhouse with it."""

import shlex
import subprocess
import sys
from pathlib import Path

from plate_det2.utils.file_io import find_unused_path

TRAINING_MINUTES = 1.5
CELL_COUNT, FRAME_COUNT = 500, 10


def run_command(*arguments: object) -> None:
    """Print and run a plate-det2 command, and exit if it fails."""
    words = [str(argument) for argument in arguments]
    print(f"\n$ plate-det2 {shlex.join(words)}", flush=True)
    if status := subprocess.call(["plate-det2", *words]):
        sys.exit(status)


def main() -> None:
    """Run the demo in the directory given as the argument, or in a new one under output/."""
    output = Path(sys.argv[1]) if len(sys.argv) > 1 else find_unused_path(Path("output/demo"))
    cells, plant, model = output / "cells", output / "plant", output / "run/model.safetensors"
    run_command("simulate", "cells", cells, "--count", CELL_COUNT)
    run_command("train", cells, "--output", model.parent, "--minutes", TRAINING_MINUTES)
    run_command("evaluate", model, cells)
    images = sorted((cells / "test").iterdir())[:4]
    run_command("predict", model, *images, "--output", output / "predictions")
    run_command("simulate", "frames", plant, "--count", FRAME_COUNT, "--seed", 1)
    site = ("--site", plant / "site.toml")
    run_command("inspect", model, plant / "frames", *site, "--output", output / "report")


if __name__ == "__main__":
    main()
