"""Seeded, class-stratified splits that keep related images together."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from plate_det2.datasets.dataset import SPLITS, UNSPLIT, AnnotatedDataset, ImageRecord
from plate_det2.datasets.duplicates import find_connected_components
from plate_det2.datasets.validation import ImageStatsByPath
from plate_det2.errors import InputError

Ratio = tuple[float, float, float]  # The proportions of train, val and test.
DEFAULT_RATIO: Ratio = (10, 1, 1)
# To include a rare class, a held-out split may grow to this multiple of its target size.
_MAX_OVERSIZE_FACTOR = 2


def parse_ratio(text: str) -> Ratio:
    """Parse "TRAIN:VAL:TEST" or "TRAIN:VAL". Raises InputError for other text."""
    try:
        parts = [float(part) for part in re.split("[:/]", text)]
    except ValueError:
        parts = []
    if len(parts) not in (2, 3) or not parts[0] or not all(0 <= part < math.inf for part in parts):
        raise InputError(
            f"Expected --split as train:val:test, such as 10:1:1 or 64:16:20, got {text!r}."
        )
    return parts[0], parts[1], parts[2] if len(parts) == 3 else 0


def build_group_key_function(pattern: str) -> Callable[[PurePosixPath], Hashable]:
    """Return a function from a path to the groups that `pattern` captures, or else its match."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--group-by {pattern} is not a regular expression: {error}.") from None

    def get_group_key(path: PurePosixPath) -> Hashable:
        if not (match := regex.search(str(path))):
            raise InputError(f"--group-by {pattern} matches nothing in {path}.")
        return match.groups() or match[0]

    return get_group_key


def clear_splits(dataset: AnnotatedDataset) -> None:
    """Move all images to `UNSPLIT`."""
    dataset.splits = {UNSPLIT: list(dataset)}


def assign_splits(
    dataset: AnnotatedDataset,
    image_stats: ImageStatsByPath,
    ratio: Ratio = DEFAULT_RATIO,
    seed: int = 0,
    group_keys: dict[Path, Hashable] | None = None,
) -> None:
    """Assign the `UNSPLIT` images. An image that is related to an assigned one joins its split.

    Args:
        dataset: Modified in place.
        image_stats: The result of `scan_images`, which identifies near-duplicates.
        ratio: The target proportions, counting the images that are already assigned.
        seed: Determines the order in which groups are held out.
        group_keys: Images with equal keys are related, in addition to near-duplicates.
    """
    splits_by_path = {
        image.path: split for split, images in dataset.splits.items() for image in images
    }
    images = list(dataset)
    groups = []
    for members in _group_related_images(images, image_stats, group_keys or {}):
        split_counts = Counter(splits_by_path[image.path] for image in members)
        del split_counts[UNSPLIT]
        # A rank derived from the content is independent of file names and file order.
        digest = min(image_stats[image.path].digest for image in members)
        rank = hashlib.sha256(f"{seed} {digest}".encode()).digest()
        class_names = {annotation.label for image in members for annotation in image.annotations}
        majority_split = max(split_counts, key=split_counts.__getitem__, default=None)
        groups.append(_ImageGroup(members, class_names, rank, majority_split))
    target_sizes = {
        split: len(images) * weight / sum(ratio)
        for split, weight in zip(SPLITS, ratio, strict=True)
    }
    _SplitAssigner(groups, target_sizes).assign_groups()

    for group in groups:
        for image in group.images:
            if splits_by_path[image.path] == UNSPLIT:
                splits_by_path[image.path] = group.split or "train"
    splits = {
        split: [image for image in images if splits_by_path[image.path] == split]
        for split in SPLITS
    }
    dataset.splits = {split: members for split, members in splits.items() if members}


def _group_related_images(
    images: list[ImageRecord], image_stats: ImageStatsByPath, group_keys: dict[Path, Hashable]
) -> Iterable[list[ImageRecord]]:
    first_indices: dict[Hashable, int] = {}
    edges = []
    for index, image in enumerate(images):
        # Roboflow names the augmented copies of x.jpg x_jpg.rf.<hash>.jpg.
        original_name, separator, _ = image.path.name.partition(".rf.")
        keys = {
            "duplicate_group": image_stats[image.path].duplicate_group,
            "group_key": group_keys.get(image.path),
            "original_name": original_name if separator else None,
        }
        for key_type, key in keys.items():
            if key is not None:
                edges.append((index, first_indices.setdefault((key_type, key), index)))
    groups = defaultdict(list)
    component_ids = find_connected_components(len(images), np.array(edges))
    for image, component_id in zip(images, component_ids, strict=True):
        groups[component_id].append(image)
    return groups.values()


@dataclass
class _ImageGroup:
    images: list[ImageRecord]
    class_names: set[str]
    rank: bytes
    split: str | None


class _SplitAssigner:
    """Assigns groups to val and test. The groups that stay unassigned are for training."""

    def __init__(self, groups: list[_ImageGroup], target_sizes: dict[str, float]) -> None:
        self._target_sizes = target_sizes
        self._sizes: Counter[str] = Counter()
        self._class_names: dict[str, set[str]] = defaultdict(set)
        self._train_group_counts = Counter(name for group in groups for name in group.class_names)
        for group in groups:
            if group.split not in (None, "train"):
                self._assign_group(group, str(group.split))
        unassigned = [group for group in groups if not group.split]
        unassigned.sort(key=lambda group: group.rank)
        # With opposite orders, additional images change the split of few existing ones.
        queues = {"val": unassigned, "test": unassigned[::-1]}
        self._queues = {split: queue for split, queue in queues.items() if target_sizes[split]}

    def assign_groups(self) -> None:
        """Give each held-out split every class, rarest first, and then fill it to its target."""
        for name, _ in sorted(self._train_group_counts.items(), key=lambda item: item[::-1]):
            for split in self._queues:
                if name not in self._class_names[split]:
                    self._add_class(name, split)
        for split, queue in self._queues.items():
            for group in queue:
                is_closer = self._sizes[split] + len(group.images) / 2 < self._target_sizes[split]
                if is_closer and self._can_hold_out(group):
                    self._assign_group(group, split)

    def _add_class(self, name: str, split: str) -> None:
        candidates = [
            group
            for group in self._queues[split]
            if name in group.class_names and self._can_hold_out(group)
        ]
        if not candidates:
            return
        target_size, size = self._target_sizes[split], self._sizes[split]
        group = next(
            (group for group in candidates if size + len(group.images) <= target_size),
            min(candidates, key=lambda group: len(group.images)),
        )
        if not size or size + len(group.images) <= math.ceil(_MAX_OVERSIZE_FACTOR * target_size):
            self._assign_group(group, split)

    def _can_hold_out(self, group: _ImageGroup) -> bool:
        return not group.split and all(
            self._train_group_counts[name] > 1 for name in group.class_names
        )

    def _assign_group(self, group: _ImageGroup, split: str) -> None:
        group.split = split
        self._sizes[split] += len(group.images)
        self._class_names[split] |= group.class_names
        self._train_group_counts.subtract(group.class_names)
