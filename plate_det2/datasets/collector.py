"""Matching the label files of a source directory to its images, and accounting for every file.

An image becomes a negative example only if its labels were read completely and are empty. So the
collector also tracks the labels that it could not read, and the images that those may belong to.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from plate_det2.datasets.annotations import map_annotations_to_image, normalize_annotations
from plate_det2.datasets.contact_sheet import SHEET_NAME
from plate_det2.datasets.dataset import SPLITS, UNSPLIT, AnnotatedDataset, ImageRecord
from plate_det2.datasets.diagnostics import Diagnostics, IssueType
from plate_det2.datasets.file_index import FileIndex, iter_name_variants, parse_split_name
from plate_det2.datasets.formats.base import DatasetInfo, LabelFile, RawAnnotations
from plate_det2.datasets.label_reader import LabelReader, UnknownFormatError
from plate_det2.errors import InputError
from plate_det2.images import read_image_size
from plate_det2.images.discovery import is_image
from plate_det2.images.previews import find_original_image
from plate_det2.images.readers.registry import IMAGE_SUFFIXES
from plate_det2.utils.file_io import compute_file_digest, normalize_name
from plate_det2.utils.logger import track_progress

# A file with one of these suffixes may hold labels in an unsupported format.
_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml", ".txt", ".csv", ".tsv")
_IMAGE_NAME_PATTERN = re.compile(
    rf"(?i)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?![a-z])".encode()
)
_MULTI_IMAGE_KEY_PATTERN = re.compile(rb'"(images|annotations|regions)"')
_MAX_SEARCHED_BYTES = 50_000_000


def collect_dataset(
    index: FileIndex,
    unlabeled_as_negative: bool = False,
    class_attribute: str | None = None,
    annotated_digests: Collection[str] = (),
) -> AnnotatedDataset:
    """Read the labels of a source directory. Only the headers of its images are read.

    Args:
        index: The source directory.
        unlabeled_as_negative: Use the images that have no label file as negative examples.
        class_attribute: The region attribute that holds the class in VIA files.
        annotated_digests: The file digests of images that have objects in another dataset.
            `unlabeled_as_negative` does not apply to them.

    Returns:
        The images in the splits that the source assigns, and the others under `UNSPLIT`.

    Raises:
        InputError: No image is usable, or `unlabeled_as_negative` is set and some labels could
            not be matched to an image.
    """
    collector = _Collector(index, class_attribute)
    collector.read_label_files()
    collector.add_labeled_images()
    unlabeled_paths = collector.find_unlabeled_images()
    if unlabeled_as_negative:
        collector.add_negatives(unlabeled_paths, annotated_digests)
    else:
        for path in unlabeled_paths:
            collector.diagnostics.add(IssueType.UNLABELED, path)
    return collector.build_dataset()


@dataclass
class _AnnotationMatch:
    """One label file's annotations for an image, and the split that it implies."""

    raw: RawAnnotations
    split: str | None


class _Collector:
    def __init__(self, index: FileIndex, class_attribute: str | None) -> None:
        self.diagnostics = Diagnostics()
        self._index = index
        self._image_paths = list(filter(is_image, index.image_paths))
        self._is_dataset_layout = bool(index.layout_label_paths)
        self._reader = LabelReader(index, self.diagnostics, class_attribute)
        self._matches: dict[Path, list[_AnnotationMatch]] = defaultdict(list)
        # The images that have a label file, whether or not it is usable.
        self._labeled_paths: set[Path] = set()
        # For an image, a file with the same stem that was not read as labels.
        self._unread_label_paths: dict[Path, Path] = {}
        # Descriptions of the labels that may belong to any image.
        self._unmatched_labels: list[str] = []
        self._missing_image_annotation_count = 0
        self._declared_class_names: list[str] = []
        self._infos: dict[Path, DatasetInfo] = {}
        self._splits: dict[str, list[ImageRecord]] = {split: [] for split in (*SPLITS, UNSPLIT)}

    def read_label_files(self) -> None:
        label_paths = self._reader.list_label_paths()
        for path in track_progress(label_paths, "Reading labels"):
            try:
                label_file = self._reader.read_file(path)
            except UnknownFormatError as error:
                self._record_ignored_file(path, str(error))
            except InputError as error:
                self._record_unusable_file(path, str(error))
            else:
                self._add_label_file(path, label_file)
        self._reader.check_class_attribute_is_used()
        visited_paths = {*label_paths, *self._image_paths}
        for path in self._index.paths:
            if path not in visited_paths and not self._reader.is_metadata_file(path):
                self._record_other_file(path)

    def add_labeled_images(self) -> None:
        for path, matches in track_progress(list(self._matches.items()), "Reading image sizes"):
            if (match := self._select_match(matches)) is None:
                continue
            try:
                image = map_annotations_to_image(
                    match.raw, path, self.diagnostics, self._is_dataset_layout
                )
            except InputError as error:
                self.diagnostics.add(IssueType.UNUSABLE_FILE, error)
                continue
            if not image.annotations and (source := self._find_unread_labels(path, matches)):
                self.diagnostics.add(IssueType.UNVERIFIED_NEGATIVE, f"{path}: see {source}")
            else:
                self._splits[match.split or UNSPLIT].append(image)

    def find_unlabeled_images(self) -> list[Path]:
        # x.csv beside a labeled x.jpg is another export of the same frame.
        labeled_stems = {(path.parent, normalize_name(path.stem)) for path in self._labeled_paths}
        unlabeled_paths = []
        for path in dict.fromkeys(map(_resolve_preview, self._image_paths)):
            if path in self._labeled_paths:
                continue
            is_outside_splits = self._is_dataset_layout and not self._index.get_split(path)
            if label_path := self._unread_label_paths.get(path):
                self.diagnostics.add(IssueType.UNVERIFIED_NEGATIVE, f"{path}: see {label_path}")
            elif (path.parent, normalize_name(path.stem)) in labeled_stems:
                self.diagnostics.add(IssueType.IMAGE_COPY, path)
            elif SHEET_NAME in path.name or is_outside_splits:
                self.diagnostics.add(IssueType.IGNORED_FILE, path)
            else:
                unlabeled_paths.append(path)
        return unlabeled_paths

    def add_negatives(self, paths: list[Path], annotated_digests: Collection[str]) -> None:
        if not paths:
            return
        if self._unmatched_labels:
            raise InputError(
                f"--unlabelled-as-negative cannot be applied, because {paths[0]} or another image "
                "may have labels that were not read. Correct this file, or move it out of "
                f"{self._index.root}: {self._unmatched_labels[0]}"
            )
        excluded_digests = set(annotated_digests)
        images = chain.from_iterable(self._splits.values())
        negative_paths = {image.path for image in images if not image.annotations}
        for path in (self._labeled_paths - negative_paths) | self._unread_label_paths.keys():
            with suppress(OSError):  # An unreadable image is reported elsewhere.
                excluded_digests.add(compute_file_digest(path))
        for path in track_progress(paths, "Reading unlabelled images"):
            try:
                image = ImageRecord(path, *read_image_size(path))
            except InputError as error:
                self.diagnostics.add(IssueType.UNUSABLE_FILE, error)
                continue
            if compute_file_digest(path) in excluded_digests:
                self.diagnostics.add(IssueType.IMAGE_COPY, path)
            else:
                self.diagnostics.add(IssueType.UNLABELED_NEGATIVE, path)
                self._splits[self._index.get_split(path) or UNSPLIT].append(image)

    def build_dataset(self) -> AnnotatedDataset:
        splits = {split: images for split, images in self._splits.items() if images}
        if not splits:
            raise InputError(self._format_empty_source_error())
        info = self._merge_infos()
        dataset = AnnotatedDataset([], splits, diagnostics=self.diagnostics, **dict(info))
        normalize_annotations(
            dataset, self._declared_class_names if self._is_dataset_layout else ()
        )
        return dataset

    def _record_other_file(self, path: Path) -> None:
        """Account for a path that is neither a label file nor named like an image."""
        try:
            if is_image(path):  # It may be a recording, a camera file or an unreadable directory.
                read_image_size(path)
        except InputError as error:
            self.diagnostics.add(IssueType.UNREADABLE_FILE, error)
            if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises without permission.
                self._unmatched_labels.append(str(error))
            self._record_possible_labels(path, str(error))
        else:
            self._record_ignored_file(path, str(path))

    def _record_ignored_file(self, path: Path, message: str) -> None:
        self.diagnostics.add(IssueType.IGNORED_FILE, message)
        self._record_possible_labels(path, message)

    def _record_possible_labels(self, path: Path, message: str) -> None:
        """Treat a text file as labels if it is named after an image or mentions one."""
        if path.suffix.lower() in _TEXT_SUFFIXES:
            self._record_unread_file(path)
            may_be_multi_image = not self._find_same_stem_images(path)
            if may_be_multi_image and _search_file(path, _IMAGE_NAME_PATTERN):
                self._unmatched_labels.append(message)

    def _record_unusable_file(self, path: Path, message: str) -> None:
        self.diagnostics.add(IssueType.UNUSABLE_FILE, message)
        self._record_unread_file(path)
        if not self._find_same_stem_images(path) or _search_file(path, _MULTI_IMAGE_KEY_PATTERN):
            self._unmatched_labels.append(message)

    def _record_unread_file(self, path: Path) -> None:
        for image_path in self._find_same_stem_images(path):
            self._unread_label_paths[_resolve_preview(image_path)] = path

    def _find_same_stem_images(self, path: Path) -> list[Path]:
        """Find the images that `path` is named after, as a.json or as a.png.json."""
        paths = self._index.find_images(path, path.name) or self._index.find_images(path, path.stem)
        return [image_path for image_path in paths if image_path != path]

    def _add_label_file(self, path: Path, label_file: LabelFile) -> None:
        self._declared_class_names += label_file.class_names
        if label_file.info:
            self._infos[path] = label_file.info
        for message in label_file.unmatched_errors:
            self.diagnostics.add(IssueType.INVALID_ANNOTATION, message)
            self._unmatched_labels.append(message)
        for raw in label_file.images:
            self._match_image(raw)

    def _match_image(self, raw: RawAnnotations) -> None:
        split = parse_split_name(raw.label_path.stem) if raw.format.is_multi_image else None
        try:
            path = self._find_image(raw, split)
        except InputError as error:
            self.diagnostics.add(IssueType.UNUSABLE_FILE, message := f"{raw}: {error}")
            self._unmatched_labels.append(message)
            return
        if path is None:
            self.diagnostics.add(IssueType.MISSING_IMAGE, raw)
            self._missing_image_annotation_count += len(raw.annotations)
            if not raw.is_negative:
                self._unmatched_labels.append(f"{raw}: the image is missing")
            return
        self._labeled_paths.add(path)
        if raw.is_unreviewed:
            self.diagnostics.add(IssueType.UNREVIEWED, raw)
            return
        split = split or self._index.get_split(path) or self._index.get_split(raw.label_path)
        raw.image_data = None  # Otherwise all embedded images stay in memory.
        self._matches[path].append(_AnnotationMatch(raw, split))

    def _find_image(self, raw: RawAnnotations, split: str | None) -> Path | None:
        for name in chain.from_iterable(map(iter_name_variants, raw.image_names)):
            paths = self._index.find_images(raw.label_path, name, split)
            if len(paths) > 1:
                raise InputError(f"the image could be {paths[0]} or {paths[1]}")
            if paths:
                original_path = find_original_image(paths[0])
                if original_path and not original_path.exists():
                    raise InputError(f"it labels a preview of {original_path}, which is missing")
                raw.is_on_preview = original_path is not None
                return original_path or paths[0]
        if raw.image_data:
            return self._index.extract_embedded_image(raw.label_path, raw.image_data)
        return None

    def _select_match(self, matches: list[_AnnotationMatch]) -> _AnnotationMatch | None:
        """Select one of an image's label entries, or record that they conflict."""
        best, *others = sorted(
            matches, key=lambda match: (match.raw.is_image_list, match.raw.format, not match.split)
        )
        for other in (match.raw for match in others):
            is_equal_rank = other.format is best.raw.format and not other.is_image_list
            if (
                is_equal_rank or best.raw.is_negative
            ) and other.annotations != best.raw.annotations:
                message = f"{best.raw}: {other} has different annotations for the same image"
                self.diagnostics.add(IssueType.UNUSABLE_FILE, message)
                self._unmatched_labels.append(message)  # One of the names may be wrong.
                return None
        for match in others:
            self.diagnostics.add(IssueType.SUPERSEDED, f"{match.raw}, by {best.raw}")
        return best

    def _find_unread_labels(self, path: Path, matches: list[_AnnotationMatch]) -> str | None:
        """For an image without valid annotations, name a file that may mark objects in it."""
        if non_empty := [match.raw for match in matches if not match.raw.is_negative]:
            return str(non_empty[0].label_path)
        if self._is_dataset_layout:  # Only the split files define a dataset's labels.
            return None
        if path in self._unread_label_paths:
            return str(self._unread_label_paths[path])
        if self._unmatched_labels and all(match.raw.is_image_list for match in matches):
            return self._unmatched_labels[0]
        return None

    def _merge_infos(self) -> DatasetInfo:
        infos = list(self._infos.values()) or [DatasetInfo()]
        merged = {}
        for key in ("grey_range", "temperature_scale"):
            values = {getattr(info, key) for info in infos} - {None}
            if len(values) > 1:
                raise InputError(
                    f"{' and '.join(map(str, self._infos))} have different values of info.{key}: "
                    f"{' and '.join(sorted(map(str, values)))}."
                )
            merged[key] = values.pop() if values else None
        return DatasetInfo(simulated=all(info.simulated for info in infos), **merged)

    def _format_empty_source_error(self) -> str:
        root = self._index.root
        if missing_count := len(self.diagnostics[IssueType.MISSING_IMAGE]):
            headline = (
                f"{root} has {self._missing_image_annotation_count} annotations for "
                f"{missing_count} images, but the images are missing. Put them anywhere in that "
                "directory."
            )
        else:
            headline = (
                f"{root} has no usable labels in labelme, COCO, VIA, Pascal VOC or YOLO format."
            )
        return "\n".join([headline, *self.diagnostics.format_summary()])


def _resolve_preview(path: Path) -> Path:
    return find_original_image(path) or path


def _search_file(path: Path, pattern: re.Pattern[bytes]) -> bool:
    """Return whether the start of a file matches an ASCII pattern. True if it is unreadable."""
    try:
        with path.open("rb") as file:
            # Removing NUL bytes reduces the ASCII characters of UTF-16 to single bytes.
            return bool(pattern.search(file.read(_MAX_SEARCHED_BYTES).replace(b"\0", b"")))
    except OSError:
        return True
