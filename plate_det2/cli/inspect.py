"""The `inspect` command."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from plate_det2.cli.error_handling import exit_if_skipped
from plate_det2.cli.options import Gain, MinScore, Offset, Unit


def run_inspect(
    model: Annotated[
        str, Argument(help='A model file, a zoo name, a Hugging Face address, or "rules" for none.')
    ],
    images: Annotated[list[Path], Argument(help="Images, or directories of them.")],
    output: Annotated[Path, Option(help="A new directory for the results.")],
    site: Annotated[Path | None, Option(help="For whole frames: the site file.")] = None,
    plates: Annotated[int | None, Option(help="For cropped cells: cathodes in each.")] = None,
    inlet: Annotated[
        Literal["left", "right", "top", "bottom"] | None,
        Option(
            case_sensitive=False, help="For cropped cells: the inlet's side. Default: detected."
        ),
    ] = None,
    ambient: Annotated[
        str | None,
        Option(help="For equipment: Celsius, or a CSV file with the columns image and ambient."),
    ] = None,
    emissivity: Annotated[
        float | None, Option(help="For equipment: recompute the temperatures with this emissivity.")
    ] = None,
    reflected_celsius: Annotated[
        float | None, Option(help="For equipment: recompute them with this reflected temperature.")
    ] = None,
    job: Annotated[
        Path | None, Option(help="For equipment: a TOML file with the report's cover details.")
    ] = None,
    limits: Annotated[
        Path | None, Option(help="A TOML file of temperature limits and severities.")
    ] = None,
    min_score: MinScore = None,
    unit: Unit = None,
    gain: Gain = None,
    offset: Offset = None,
) -> None:
    """Inspect images, and write a work list of faulty plates or devices with their severities."""
    from plate_det2.images import TemperatureScale
    from plate_det2.inspection import inspect

    result = inspect(
        model,
        images,
        output,
        site=site,
        plates=plates,
        inlet=inlet,
        ambient=ambient,
        limits=limits,
        scale=TemperatureScale.from_options(unit, gain, offset),
        min_score=min_score,
        emissivity=emissivity,
        reflected_celsius=reflected_celsius,
        job=job,
    )
    severity_counts = Counter(
        getattr(finding, "severity", finding.label) for finding in result.findings
    )
    for title, counts in (
        ("Images" if result.is_equipment else "Cells", result.status_counts),
        ("Devices and hot spots" if result.is_equipment else "Faulty plates", severity_counts),
    ):
        parts = [f"{count} {name}" for name, count in counts.items() if count]
        print(f"{title}: {', '.join(parts) or 'none'}")
    print(f"Report: {output / 'report.html'}")
    for notice in result.notices:
        print(f"Note: {notice}", file=sys.stderr)
    exit_if_skipped(result.problems)
