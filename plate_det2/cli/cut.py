"""The `cut` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from plate_det2.cli.error_handling import exit_if_skipped


def run_cut(
    images: Annotated[list[Path], Argument(help="Whole frames, or directories of them.")],
    site: Annotated[Path, Option(help="The site file.")],
    output: Annotated[Path, Option(help="A new directory for the crops.")],
    value_range: Annotated[
        tuple[float, float] | None,
        Option(
            "--range",
            metavar="LOW HIGH",
            help="The limits of the previews' palette. Default: 15 K below each cell's median "
            "to 35 K above.",
        ),
    ] = None,
) -> None:
    """Extract rectified cells from frames for labeling, and draw the site file's cell regions."""
    from plate_det2.inspection import cut

    result = cut(images, site, output, value_range)
    print(f"Wrote {result.crops} crops. Check the outlines in {result.outlines[0].parent}.")
    if result.crops:
        print(f"Label {output / 'previews'} in labelme, then import {output}.")
    exit_if_skipped(result.problems)
