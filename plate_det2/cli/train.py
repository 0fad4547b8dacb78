"""`plate-det2 train`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def run_train(
    data: Annotated[Path, Argument(help="A dataset, or any labeled directory that import reads.")],
    output: Annotated[Path, Option(help="The directory for the model.")] = Path("output"),
    config: Annotated[
        str | None, Option(help="auto (the default), fast, or a .yaml or .py config.")
    ] = None,
    minutes: Annotated[
        float | None, Option(min=0.01, help="The whole run's time. The default is 5.")
    ] = None,
    iterations: Annotated[
        int | None, Option(min=1, help="A number of steps, for a run that repeats exactly.")
    ] = None,
    weights: Annotated[
        str | None, Option(help="Start from this path, zoo name or Hugging Face address.")
    ] = None,
    num_gpus: Annotated[int, Option(min=0, help="The number of GPUs.")] = 1,
    resume: Annotated[bool, Option("--resume", help="Continue a stopped run.")] = False,
    seed: Annotated[int | None, Option(min=0, help="The default is 0.")] = None,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after this many validations without a better AP.")
    ] = None,
) -> None:
    """Train a detector, and write the best one to OUTPUT/model.safetensors."""
    start_time = time.monotonic()
    from plate_det2.checkpoint.metadata import read_metadata
    from plate_det2.engine.train import train_from_directory
    from plate_det2.inspection.plates.calibration import PlateCalibrator

    directory = train_from_directory(
        data,
        output,
        resume=resume,
        num_gpus=num_gpus,
        build_calibrator=PlateCalibrator,
        start_time=start_time,
        config=config,
        minutes=minutes,
        iterations=iterations,
        weights=weights,
        seed=seed,
        patience=patience,
    )
    metrics = read_metadata(directory.model).metrics
    summary = ", ".join(f"{name.replace('_', ' ')} {value:.1f}" for name, value in metrics.items())
    print(f"Wrote {directory.model}. On validation: {summary}.")
