"""Loading a directory of labeled images for training or evaluation."""

import os
from pathlib import Path

from plate_det2.datasets.collector import collect_dataset
from plate_det2.datasets.dataset import UNSPLIT, AnnotatedDataset
from plate_det2.datasets.file_index import FileIndex
from plate_det2.datasets.splits import assign_splits, clear_splits
from plate_det2.datasets.transaction import check_no_pending_commit
from plate_det2.datasets.validation import ImageStatsByPath, scan_images


def load_dataset(directory: str | os.PathLike, seed: int = 0) -> AnnotatedDataset:
    """Load a dataset, or any source directory that `plate-det2 import` reads.

    Args:
        directory: Holds the images and their labels.
        seed: Determines the splits if the directory defines none, as it does for an import.

    Returns:
        The dataset. Unusable files are skipped, and are listed in its `diagnostics`.
    """
    dataset = _collect_with_declared_splits(Path(directory))
    if UNSPLIT in dataset.splits:
        assign_splits(dataset, scan_images(dataset), seed=seed)
    return dataset


def load_and_scan_dataset(
    directory: str | os.PathLike, seed: int = 0
) -> tuple[AnnotatedDataset, ImageStatsByPath]:
    """Load as `load_dataset` does, decode every image, and also return the image statistics."""
    dataset = _collect_with_declared_splits(Path(directory))
    image_stats = scan_images(dataset)
    assign_splits(dataset, image_stats, seed=seed)
    return dataset, image_stats


def _collect_with_declared_splits(directory: Path) -> AnnotatedDataset:
    check_no_pending_commit(directory)
    index = FileIndex(directory)
    dataset = collect_dataset(index)
    dataset.is_source = not index.layout_label_paths
    # Labeling tools export all images as "train" if the user defined no splits.
    if len(dataset.splits) == 1 and not index.layout_label_paths:
        clear_splits(dataset)
    return dataset
