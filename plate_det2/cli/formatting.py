"""Print results as tables on stdout."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plate_det2.evaluation.metrics import DetectionMetrics


def print_metrics(title: str, metrics: "DetectionMetrics") -> None:
    """Print the AP of each class and of all classes, then the precision and the recall."""
    from rich.console import Console
    from rich.table import Table

    from plate_det2.evaluation.metrics import AP_NAMES

    groups = {"": metrics} | ({"mask ": metrics.masks} if metrics.masks else {})
    table = Table("class", box=None, pad_edge=False)
    for heading in (prefix + name for prefix in groups for name in AP_NAMES):
        table.add_column(heading, justify="right")
    rows = [
        (class_name, [group.per_class[class_name] for group in groups.values()])
        for class_name in metrics.per_class
    ]
    rows.append(("all", list(groups.values())))
    for label, results in rows:
        values = (getattr(result, name) for result in results for name in AP_NAMES)
        table.add_row(label, *(f"{value:.1f}" for value in values))

    stdout = Console(markup=False, highlight=False, emoji=False)
    stdout.print(f"{title}: {metrics.images} images", soft_wrap=True)
    stdout.print(table)
    stdout.print(
        f"At the model's threshold of {metrics.threshold:.2f}: "
        f"precision {metrics.precision:.1f}, recall {metrics.recall:.1f}"
    )
