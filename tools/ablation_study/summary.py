"""Format the ablation results as Markdown tables."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from ablation_study.variants import BUILTIN_VARIANTS

COLUMNS = {
    "Val AP": ("val", "AP"),
    "AP": ("test", "AP"),
    "AP50": ("test", "AP50"),
    "AP75": ("test", "AP75"),
    "Adjacent recall": ("test", "adjacent"),
}


def format_tables(output_directory: Path) -> str:
    """Return one table per dataset, with the mean and the standard deviation over seeds."""
    results = [json.loads(path.read_bytes()) for path in sorted(output_directory.glob("*.json"))]
    order = {name: index for index, name in enumerate(BUILTIN_VARIANTS)}
    results.sort(key=lambda result: (result["dataset"], order.get(result["variant"], len(order))))
    rows: dict[str, dict[tuple[str, str], list]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        for nms_type, metrics in result["scores"].items():
            rows[result["dataset"]][result["variant"], nms_type].append(metrics)

    tables = []
    for dataset, variants in rows.items():
        table_rows = []
        for labels, seed_metrics in variants.items():
            columns = [
                [metrics[split][key] for metrics in seed_metrics] for split, key in COLUMNS.values()
            ]
            table_rows.append(
                [*labels, str(len(seed_metrics)), *map(_format_mean_and_std, columns)]
            )
        headers = [dataset, "Final NMS", "Seeds", *COLUMNS]
        tables.append(tabulate(table_rows, headers, "github", disable_numparse=True) + "\n")
    return "\n".join(tables)


def _format_mean_and_std(values: Sequence[float]) -> str:
    if None in values:
        return ""
    std = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{std}"
