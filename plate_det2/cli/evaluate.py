"""The `evaluate` command."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from plate_det2.cli.options import Model
from plate_det2.utils.file_io import check_output_is_empty

logger = logging.getLogger(__name__)


def run_evaluate(
    model: Model,
    data: Annotated[Path, Argument(help="A dataset, or any labelled directory that import reads.")],
    split: Annotated[str, Option(help="train, val or test.")] = "test",
    as_json: Annotated[bool, Option("--json", help="Print the metrics as JSON.")] = False,
    page: Annotated[
        Path | None,
        Option(help="The HTML report. By default, a new file in the model's directory."),
    ] = None,
) -> None:
    """Compute a model's metrics on labelled images, and write an HTML report."""
    from plate_det2.cli.formatting import print_metrics
    from plate_det2.datasets import load_dataset
    from plate_det2.evaluation.evaluator import evaluate, get_default_report_path
    from plate_det2.inference.loader import load_detector
    from plate_det2.inspection import compute_plate_metrics
    from plate_det2.report.evaluation import write_evaluation_page

    page = page or get_default_report_path(model, split)
    check_output_is_empty(page)
    dataset = load_dataset(data)
    detector = load_detector(model, grey_range=dataset.grey_range)
    result = evaluate(detector, dataset, split)
    plate_metrics = compute_plate_metrics(detector, result.dataset, split, result.predictions)
    title = f"{data.resolve().name}, {split}"
    if as_json:
        metrics = {
            **result.metrics.model_dump(),
            "plates": plate_metrics and plate_metrics.model_dump(),
        }
        print(json.dumps(metrics, indent=2))
    else:
        print_metrics(title, result.metrics)
        if plate_metrics:
            print(plate_metrics)
    write_evaluation_page(
        page,
        detector,
        result.dataset,
        result.predictions,
        result.metrics,
        source=title,
        plate_summary=plate_metrics and str(plate_metrics),
    )
    logger.info(f"Report: {page}")
