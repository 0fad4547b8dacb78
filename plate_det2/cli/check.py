"""The `check` command."""

from pathlib import Path
from typing import Annotated

import typer

from plate_det2.cli.options import ListAll
from plate_det2.errors import InputError


def run_check(
    data: Annotated[Path, typer.Argument(help="A dataset, or any directory that import reads.")],
    sheet: Annotated[
        Path | None,
        typer.Option(
            help="A .jpg or .png path for the contact sheet. Defaults to a new file in the "
            "working directory."
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(help="The random seed for the contact sheet and for new splits.")
    ] = 0,
    list_all: ListAll = False,
) -> None:
    """Validate a dataset for training, and draw a sample of its annotations."""
    from plate_det2.autoconfig.anchors import compute_anchor_coverage
    from plate_det2.cli.dataset_summary import print_dataset_summary
    from plate_det2.datasets.contact_sheet import get_sheet_path, render_contact_sheet
    from plate_det2.datasets.loader import load_and_scan_dataset
    from plate_det2.datasets.validation import UNUSABLE_FILES_ADVICE, find_dataset_errors
    from plate_det2.images import write_preview

    sheet_path = get_sheet_path(data, sheet)
    dataset, image_stats = load_and_scan_dataset(data, seed)
    print_dataset_summary(dataset, image_stats, list_all)
    errors = find_dataset_errors(dataset, image_stats)
    if not errors:
        print(f"Boxes that the anchors cover: {compute_anchor_coverage(dataset):.1%}")
    write_preview(sheet_path, render_contact_sheet(dataset, seed))
    print(f"Contact sheet: {sheet_path}")

    if unusable_files := dataset.diagnostics.unusable_files:
        errors.append(f"Files that cannot be used: {len(unusable_files)}. {UNUSABLE_FILES_ADVICE}")
    if errors:
        raise InputError(" ".join([f"{data} is not fit to train on.", *errors]))
    if dataset.diagnostics.has_errors:
        print("\nFit to train on, without the invalid annotations and unreadable files.")
        raise typer.Exit(3)
    print("\nFit to train on.")
