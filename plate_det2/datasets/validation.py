"""Scanning a dataset's images, and checking whether it can be trained on."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from plate_det2.datasets.dataset import AnnotatedDataset, ImageRecord
from plate_det2.datasets.diagnostics import IssueType, format_list
from plate_det2.datasets.duplicates import compute_descriptor, group_near_duplicates
from plate_det2.errors import InputError
from plate_det2.images import ImageKind
from plate_det2.images.normalization import get_common_kind
from plate_det2.utils.concurrency import parallel_map
from plate_det2.utils.file_io import compute_file_digest
from plate_det2.utils.logger import track_progress

UNUSABLE_FILES_ADVICE = "Correct them, or run `plate-det2 import` to make a dataset without them."
_MIN_TRAINING_OBJECTS_PER_CLASS = 10


@dataclass(frozen=True)
class ImageStats:
    """The properties of an image that require decoding it.

    Attributes:
        digest: The SHA-256 of the file.
        duplicate_group: An id that is equal for near-duplicates.
    """

    kind: ImageKind
    digest: str
    duplicate_group: int


ImageStatsByPath = dict[Path, ImageStats]


@dataclass(frozen=True)
class _ScanResult:
    kind: ImageKind
    digest: str
    descriptor: np.ndarray
    undecoded_format: str | None


def scan_images(dataset: AnnotatedDataset) -> ImageStatsByPath:
    """Decode each image once. An unreadable image is moved from the splits to the diagnostics."""

    def scan_image(image: ImageRecord) -> _ScanResult | InputError:
        try:
            decoded = dataset.read(image)
        except InputError as error:
            return error
        digest, descriptor = compute_file_digest(image.path), compute_descriptor(decoded)
        return _ScanResult(decoded.kind, digest, descriptor, decoded.undecoded_format)

    images = list(dataset)
    scans = {}
    results = track_progress(parallel_map(scan_image, images), "Reading images", len(images))
    for result, image in zip(results, images, strict=True):
        if isinstance(result, InputError):
            dataset.diagnostics.add(IssueType.UNUSABLE_FILE, result)
            continue
        scans[image.path] = result
        if result.undecoded_format:
            detail = f"{image.path} ({result.undecoded_format})"
            dataset.diagnostics.add(IssueType.UNDECODED_RADIOMETRY, detail)
    if not scans:
        errors = dataset.diagnostics[IssueType.UNUSABLE_FILE]
        raise InputError(format_list("No image can be read. Unusable files", errors))

    for split, split_images in list(dataset.splits.items()):
        split_images[:] = [image for image in split_images if image.path in scans]
        if not split_images:
            del dataset.splits[split]
    groups = group_near_duplicates(np.stack([scan.descriptor for scan in scans.values()]))
    return {
        path: ImageStats(scan.kind, scan.digest, int(group))
        for (path, scan), group in zip(scans.items(), groups, strict=True)
    }


def count_classes(dataset: AnnotatedDataset) -> dict[str, Counter[str]]:
    """Count the objects of each class in each split. Crowd regions are not objects."""
    return {
        split: Counter(
            annotation.label
            for image in images
            for annotation in image.annotations
            if not annotation.is_crowd
        )
        for split, images in dataset.splits.items()
    }


def check_before_training(dataset: AnnotatedDataset) -> list[str]:
    """Return the dataset's warnings, or raise InputError for its errors. Decodes no image."""
    if unusable_files := dataset.diagnostics.unusable_files:
        file_list = format_list("Files that cannot be used", unusable_files, max_examples=10)
        raise InputError(f"{file_list}\n{UNUSABLE_FILES_ADVICE}")
    if errors := find_dataset_errors(dataset):
        raise InputError(" ".join(errors))
    return find_dataset_warnings(dataset)


def find_dataset_errors(
    dataset: AnnotatedDataset, image_stats: ImageStatsByPath | None = None
) -> list[str]:
    """List the reasons why no model can be trained on the dataset's usable images."""
    errors = []
    if "train" not in dataset.splits:
        errors.append("The dataset has no training images.")
    elif not count_classes(dataset)["train"]:
        errors.append("No training image has a labelled object.")
    if image_stats:
        examples = {stats.kind: str(path) for path, stats in reversed(image_stats.items())}
        try:
            get_common_kind(examples)
        except InputError as error:
            errors.append(str(error))
    return errors


def find_dataset_warnings(
    dataset: AnnotatedDataset,
    image_stats: ImageStatsByPath | None = None,
    max_examples: int | None = 3,
) -> list[str]:
    """List the diagnostics, and the properties that weaken a model or inflate its metrics."""
    warnings = dataset.diagnostics.format_summary(max_examples) + _find_class_warnings(dataset)
    if "val" not in dataset.splits:
        warnings.append("There is no val split to select the best model and its threshold on.")
    if image_stats and (leaks := _find_cross_split_duplicates(dataset, image_stats)):
        title = "Near-duplicates across splits, which inflate the metrics"
        warnings.append(format_list(title, leaks, max_examples))
    return warnings


def _find_class_warnings(dataset: AnnotatedDataset) -> list[str]:
    counts_by_split = count_classes(dataset)
    train_counts = counts_by_split.pop("train", Counter())
    class_names = dataset.class_names
    names_by_title = {
        "Classes that cannot be learned, with no object in train": [
            name for name in class_names if not train_counts[name]
        ],
        f"Classes with under {_MIN_TRAINING_OBJECTS_PER_CLASS} objects in train": [
            name for name in class_names if 0 < train_counts[name] < _MIN_TRAINING_OBJECTS_PER_CLASS
        ],
    }
    for split, counts in counts_by_split.items():
        title = f"Classes that cannot be evaluated on {split}, with no object there"
        names_by_title[title] = [name for name in class_names if not counts[name]]
    return [f"{title}: {', '.join(names)}" for title, names in names_by_title.items() if names]


def _find_cross_split_duplicates(
    dataset: AnnotatedDataset, image_stats: ImageStatsByPath
) -> list[str]:
    """Return one line per group of near-duplicates in several splits, with one path per split."""
    groups: dict[int, dict[str, Path]] = defaultdict(dict)
    for split, images in dataset.splits.items():
        for image in images:
            groups[image_stats[image.path].duplicate_group].setdefault(split, image.path)
    return [
        " = ".join(f"{path} ({split})" for split, path in paths_by_split.items())
        for paths_by_split in groups.values()
        if len(paths_by_split) > 1
    ]
