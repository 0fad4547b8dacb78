"""Plot AP against a cost, such as latency or training time."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

COLUMN_COUNT = 3


class Point(NamedTuple):
    """One measurement. `interval` is the confidence interval of `AP`."""

    panel: str
    model: str
    cost: float
    AP: float
    interval: Sequence[float] | None = None


def draw_chart(points: Sequence[Point], cost_label: str, path: Path) -> None:
    """Write a PNG with one panel per `Point.panel` and one line per model."""
    if not points:
        return
    panels = sorted({point.panel for point in points})
    models = sorted({point.model for point in points})
    row_count = -(-len(panels) // COLUMN_COUNT)
    figure = Figure((3.4 * COLUMN_COUNT, 2.9 * row_count), layout="constrained")
    legend = {}
    for panel_number, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(
            row_count, COLUMN_COUNT, panel_number, title=panel, xlabel=cost_label, xscale="log"
        )
        for model_index, model in enumerate(models):
            series = sorted(
                (point for point in points if point[:2] == (panel, model)),
                key=lambda point: point.cost,
            )
            if series:
                costs, ap_values = [point.cost for point in series], [point.AP for point in series]
                (legend[model],) = axes.plot(costs, ap_values, "o-", color=f"C{model_index}")
            for point in series:
                if point.interval:
                    axes.plot([point.cost] * 2, point.interval, color=f"C{model_index}")
        axes.set_xlim(
            min(point.cost for point in points) / 1.5, max(point.cost for point in points) * 1.5
        )
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_ylabel("Test AP")
    figure.legend([legend[name] for name in models], models, loc="outside upper center", ncols=6)
    figure.savefig(path, dpi=90)
