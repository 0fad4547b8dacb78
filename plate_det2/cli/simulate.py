"""The `simulate` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from plate_det2.errors import InputError


class Subject(StrEnum):
    """What to simulate."""

    CELLS = "cells"
    FRAMES = "frames"
    SUBSTATION = "substation"


def run_simulate(
    subject: Annotated[Subject, typer.Argument(help="What to simulate.")],
    out: Annotated[Path, typer.Argument(help="A new or empty directory.")],
    count: Annotated[
        int | None,
        typer.Option(help="How many images. Default: 1000 cells, 20 frames, 600 substations."),
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same images.")] = 0,
    image_type: Annotated[
        str | None,
        typer.Option(
            metavar="grey|radiometric",
            help="Cells, substation: 8-bit images (default) or 16-bit temperatures.",
        ),
    ] = None,
    crowded: Annotated[
        bool | None,
        typer.Option("--crowded", help="Cells: more adjacent faults, in boxes at IoU 0.4-0.7."),
    ] = None,
    plates: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="LOW HIGH", help="Cells, frames: cathodes a cell. Default: 35 60."),
    ] = None,
    margins: Annotated[
        tuple[int, int] | None,
        typer.Option(
            metavar="LOW HIGH",
            help="Cells, frames: from each end to the plates, in 548ths of the cell's length. "
            "Default: 16 56.",
        ),
    ] = None,
    orientation: Annotated[
        str | None,
        typer.Option(
            metavar="lying|standing|mixed",
            help="Cells, frames: horizontal (lying) or vertical (standing) cells; "
            "mixed is for cells only. Default: lying.",
        ),
    ] = None,
    anodes: Annotated[
        bool | None,
        typer.Option(
            "--anodes/--no-anodes",
            help="Cells, frames: anode bars between the cathodes. Default: random.",
        ),
    ] = None,
    cells_per_frame: Annotated[
        int | None, typer.Option(help="Frames: cells in each view. Default: 6.")
    ] = None,
    mishaps: Annotated[
        float | None,
        typer.Option(
            help="Frames: the fraction with a closed shutter, steam, an emptied cell, a hidden end "
            "or a one-pitch shift. Default: 0.25."
        ),
    ] = None,
    unphotographed: Annotated[
        int | None,
        typer.Option(help="Frames: further views in the site file, with no frame. Default: 0."),
    ] = None,
    condition: Annotated[
        str | None,
        typer.Option(
            help="Frames: an abnormal condition of the whole round, such as adjacent_shorts, "
            "hot_cell or wrong_inlet. docs/simulation.md lists them."
        ),
    ] = None,
) -> None:
    """Generate simulated infrared images with exact labels."""
    from inspect import signature

    from plate_det2 import simulate

    options = {
        "count": count,
        "image_type": image_type,
        "crowded": crowded,
        "plates": plates,
        "margins": margins,
        "orientation": orientation,
        "anodes": anodes,
        "cells_per_frame": cells_per_frame,
        "mishaps": mishaps,
        "unphotographed": unphotographed,
        "condition": condition,
    }
    given_options = {name: value for name, value in options.items() if value is not None}
    simulate_subject = getattr(simulate, f"simulate_{subject}")
    for name in given_options:
        if name not in signature(simulate_subject).parameters:
            raise InputError(f"--{name.replace('_', '-')} does not apply to simulate {subject}.")
    simulate_subject(out, seed=seed, **given_options)
    print(f"Wrote simulated {subject} to {out}")
