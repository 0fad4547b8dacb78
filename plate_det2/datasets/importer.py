"""Importing a source directory into a dataset: `<split>.json` and `<split>/` for each split."""

import shutil
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePosixPath

from plate_det2.datasets.annotations import normalize_annotations
from plate_det2.datasets.collector import collect_dataset
from plate_det2.datasets.dataset import SPLITS, UNSPLIT, AnnotatedDataset, ImageRecord
from plate_det2.datasets.diagnostics import IssueType, format_list
from plate_det2.datasets.file_index import FileIndex, is_structural_directory
from plate_det2.datasets.formats.coco import write_coco
from plate_det2.datasets.splits import (
    DEFAULT_RATIO,
    Ratio,
    assign_splits,
    build_group_key_function,
    clear_splits,
)
from plate_det2.datasets.transaction import LOCK_NAME, check_no_pending_commit, open_transaction
from plate_det2.datasets.validation import ImageStatsByPath, scan_images
from plate_det2.errors import InputError
from plate_det2.images import TemperatureScale
from plate_det2.utils.file_io import NameAllocator, compute_file_digest, walk_files
from plate_det2.utils.logger import track_progress


@dataclass(frozen=True)
class ImportOptions:
    """The options of `import_dataset`.

    Attributes:
        ratio: The train, val and test proportions. Replaces the source's splits.
        group_by: A regular expression that is searched for in each image's path within the source.
            Images with equal matches go to the same split. Replaces the source's splits.
        seed: Determines new splits.
        unlabeled_as_negative: Use the images that have no label file as negative examples.
        update: Add to the dataset in the output directory, whose images keep their splits.
        temperature_scale: Converts the values of files without a unit to Celsius.
        grey_range: The span from black to white in kelvin, for 8-bit images on a fixed scale.
        class_attribute: The region attribute that holds the class in VIA files.
    """

    ratio: Ratio | None = None
    group_by: str | None = None
    seed: int = 0
    unlabeled_as_negative: bool = False
    update: bool = False
    temperature_scale: TemperatureScale | None = None
    grey_range: float | None = None
    class_attribute: str | None = None


class _ExistingDataset:
    """The dataset that an update adds to, with its images indexed by file digest."""

    def __init__(self, directory: Path) -> None:
        self._dataset = collect_dataset(FileIndex(directory))
        diagnostics = self._dataset.diagnostics
        # Rewriting the label files would delete whatever could not be read from them.
        if errors := diagnostics.unusable_files + diagnostics[IssueType.INVALID_ANNOTATION]:
            raise InputError(format_list(f"Errors that prevent an update of {directory}", errors))
        self._images_by_digest: dict[str, list[tuple[str, ImageRecord]]] = defaultdict(list)
        self.annotated_digests: set[str] = set()
        for split, images in self._dataset.splits.items():
            for image in track_progress(images, f"Reading the existing {split} split"):
                digest = compute_file_digest(image.path)
                self._images_by_digest[digest].append((split, image))
                if image.annotations:
                    self.annotated_digests.add(digest)

    def merge_into(self, dataset: AnnotatedDataset) -> dict[Path, Path]:
        """Give the images of `dataset` their existing splits, and add the images that it lacks.

        Returns:
            For each image of `dataset` that is already stored, the path of the stored file.
        """
        splits: dict[str, list[ImageRecord]] = {split: [] for split in (*SPLITS, UNSPLIT)}
        stored_paths = {}
        for source_split, images in dataset.splits.items():
            for image in track_progress(images, "Matching images"):
                split = source_split
                if identical_images := self._images_by_digest.get(compute_file_digest(image.path)):
                    split, stored_image = identical_images.pop(0)
                    stored_paths[image.path] = stored_image.path
                splits[split].append(image)
        for split, image in chain.from_iterable(self._images_by_digest.values()):
            dataset.diagnostics.add(IssueType.RETAINED, image.path)
            stored_paths[image.path] = image.path
            splits[split].append(image)

        existing = self._dataset
        dataset.splits = {split: images for split, images in splits.items() if images}
        dataset.simulated &= existing.simulated
        dataset.grey_range = dataset.grey_range or existing.grey_range
        dataset.temperature_scale = dataset.temperature_scale or existing.temperature_scale
        used_names = {annotation.label for image in dataset for annotation in image.annotations}
        normalize_annotations(dataset, filter(used_names.__contains__, existing.class_names))
        return stored_paths


def import_dataset(
    source_directory: Path, output_directory: Path, options: ImportOptions | None = None
) -> tuple[AnnotatedDataset, ImageStatsByPath]:
    """Copy the labeled images of a source directory into a dataset, which is locked meanwhile.

    Returns:
        The dataset and its image statistics. Their image paths are those in the source.
    """
    options = options or ImportOptions()
    get_group_key = build_group_key_function(options.group_by) if options.group_by else None
    _check_directories(source_directory, output_directory)
    with open_transaction(output_directory.resolve(), options.update) as transaction:
        _check_output_content(output_directory, options.update)
        output_directory = output_directory.resolve()
        index = FileIndex(source_directory, transaction.temp_directory)
        existing = _ExistingDataset(output_directory) if options.update else None
        dataset = collect_dataset(
            index,
            options.unlabeled_as_negative,
            options.class_attribute,
            existing.annotated_digests if existing else (),
        )
        group_keys: dict[Path, Hashable] = {}
        if get_group_key:
            for image in dataset:
                group_keys[image.path] = get_group_key(index.get_relative_path(image.path))
        if options.ratio or get_group_key or len(dataset.splits) == 1:
            clear_splits(dataset)
        stored_paths = existing.merge_into(dataset) if existing else {}
        dataset.temperature_scale = options.temperature_scale or dataset.temperature_scale
        dataset.grey_range = options.grey_range or dataset.grey_range

        image_stats = scan_images(dataset)
        if UNSPLIT in dataset.splits:
            ratio = options.ratio or DEFAULT_RATIO
            assign_splits(dataset, image_stats, ratio, options.seed, group_keys)
        _stage_dataset(
            dataset, index, stored_paths, output_directory, transaction.staging_directory
        )
        transaction.commit()
    return dataset, image_stats


def _check_directories(source_directory: Path, output_directory: Path) -> None:
    source, output = source_directory.resolve(), output_directory.resolve()
    if output.is_relative_to(source) or source.is_relative_to(output):
        raise InputError(
            f"The output directory {output_directory} and the source directory "
            f"{source_directory} must not contain each other."
        )
    if output.is_file():
        raise InputError(f"The output directory {output_directory} is a file.")
    check_no_pending_commit(source_directory)


def _check_output_content(directory: Path, update: bool) -> None:
    has_dataset = any((directory / f"{split}.json").is_file() for split in SPLITS)
    if update and not has_dataset:
        raise InputError(f"{directory} has no dataset to update. Run the import without --update.")
    if has_dataset and not update:
        raise InputError(
            f"{directory} already holds a dataset. Pass --update to add to it, with every image "
            "staying in its split, or use another output directory."
        )
    if not update and any(path.name != LOCK_NAME for path in directory.iterdir()):
        raise InputError(f"The output directory {directory} is not empty. Use another one.")


def _stage_dataset(
    dataset: AnnotatedDataset,
    index: FileIndex,
    stored_paths: dict[Path, Path],
    output_directory: Path,
    staging_directory: Path,
) -> None:
    """Write the label files, and the images that are not yet stored, to `staging_directory`."""
    for split, images in dataset.splits.items():
        split_directory = output_directory / split
        allocator = NameAllocator(
            path.relative_to(split_directory).as_posix() for path in walk_files(split_directory)
        )
        staged_images = []
        for image in track_progress(images, f"Copying {split}"):
            stored_path = stored_paths.get(image.path)
            if stored_path and stored_path.is_relative_to(split_directory):
                path = staging_directory / stored_path.relative_to(output_directory)
            else:
                name = _remove_structural_directories(index.get_relative_path(image.path))
                path = staging_directory / split / allocator.allocate(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(image.path, path)
            staged_images.append(replace(image, path=path))
        write_coco(
            staging_directory,
            split,
            staged_images,
            dataset.class_names,
            dataset.simulated,
            dataset.grey_range,
            dataset.temperature_scale,
        )


def _remove_structural_directories(path: PurePosixPath) -> str:
    directory_names = [name for name in path.parts[:-1] if not is_structural_directory(name)]
    return "/".join([*directory_names, path.name])
