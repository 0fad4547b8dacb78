"""An index of a source directory, which resolves image names and split membership."""

import atexit
import base64
import io
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import unquote

from PIL import Image

from plate_det2.datasets.dataset import SPLITS
from plate_det2.datasets.formats.base import read_lines
from plate_det2.errors import InputError
from plate_det2.images.readers.registry import IMAGE_SUFFIXES, MATRIX_SUFFIXES
from plate_det2.utils.file_io import normalize_name, walk_files

DirectoryKey = tuple[str, ...]  # The normalized directory names from the root to a file.

_SPLITS_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_STRUCTURAL_WORDS = {
    *("ann", "annotation", "annotations", "coco", "instances", "label", "labels", "obj"),
    *("data", "dataset", "image", "images", "img", "imgs", "jpegimages", "set", "split"),
}


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as "valid" or "instances_train2017" denotes."""
    words = set(re.findall(r"[^\W_]+", re.sub(r"20\d\d", " ", name.lower()))) - _STRUCTURAL_WORDS
    return _SPLITS_BY_WORD.get(words.pop()) if len(words) == 1 else None


def is_structural_directory(name: str) -> bool:
    """Return True for a name such as "images" or "train", and False for one such as a date."""
    return bool(parse_split_name(name)) or name.lower() in _STRUCTURAL_WORDS


def is_split_list(path: Path) -> bool:
    """Return whether `path` is named like a list of a split's images, such as val.txt."""
    return path.suffix.lower() == ".txt" and path.stem.lower() in _SPLITS_BY_WORD


def iter_name_variants(name: str) -> Iterator[str]:
    """Yield a declared image name, then the file names that it denotes if it is a URL."""
    yield name
    # Label Studio serves local files as /data/local-files/?d=PATH.
    url_path = unquote(name.rpartition("?d=")[2].partition("?")[0])
    if url_path != name:
        yield url_path
    # It also prefixes each uploaded file with eight hexadecimal digits.
    if match := re.search(r"/upload/\d+/[0-9a-f]{8}-([^/]+)$", url_path):
        yield match[1]


class FileIndex:
    """The files under a source directory.

    Args:
        root: The source directory.
        temp_directory: Receives the embedded images. By default, they go to a temporary
            directory that is removed when the process exits.

    Attributes:
        paths: All files, in sorted order.
        image_paths: The files that have an image suffix.
    """

    def __init__(self, root: Path, temp_directory: Path | None = None) -> None:
        if not root.is_dir():
            raise InputError(
                f"{root} {'is a file' if root.exists() else 'does not exist'}. "
                "Pass the directory that holds the labels and the images."
            )
        # Declared paths are normalized, and must compare equal to the listed ones.
        self.root = root = root if _normalize_path(root) == root else root.resolve()
        self.paths = list(walk_files(root))
        self.image_paths = [path for path in self.paths if path.suffix.lower() in IMAGE_SUFFIXES]
        self._temp_directory = temp_directory
        self._relative_paths = {
            path: PurePosixPath(*path.parts[len(root.parts) :]) for path in self.paths
        }
        self._normalized_names = {
            normalize_name(str(path)) for path in self._relative_paths.values()
        }
        self._images_by_stem: dict[str, dict[DirectoryKey, list[Path]]] = defaultdict(dict)
        for path in self.image_paths:
            images_by_directory = self._images_by_stem[normalize_name(path.stem)]
            images_by_directory.setdefault(self._get_directory_key(path), []).append(path)
        self._image_directory_keys = set(chain.from_iterable(self._images_by_stem.values()))
        self._image_directory_names = set(chain.from_iterable(self._image_directory_keys))

    def get_relative_path(self, path: Path) -> PurePosixPath:
        """Return `path` relative to the root, or its name if it is outside the root."""
        return self._relative_paths.get(path) or PurePosixPath(path.name)

    @cached_property
    def layout_label_paths(self) -> list[Path]:
        """The `<split>.json` files if the root is in the dataset layout, and otherwise none."""
        paths = [
            path
            for path in self.root.glob("*.json")
            if parse_split_name(path.stem) and not path.name.startswith(".")
        ]
        has_standard_names = all(path.stem in SPLITS for path in paths)
        if has_standard_names and any(path.with_suffix("").is_dir() for path in paths):
            return sorted(paths, key=lambda path: SPLITS.index(path.stem))
        return []

    def get_split(self, path: Path) -> str | None:
        """Return the split that the directories of `path`, or a list such as val.txt, assign."""
        key, stem = self._get_directory_key(path), normalize_name(path.stem)
        return (
            _find_split_in_directories(key)
            or self._listed_splits.get((*key[-1:], stem))
            or self._listed_splits.get((stem,))
        )

    def find_images(
        self, label_path: Path, declared_name: str, split: str | None = None
    ) -> list[Path]:
        """Find the images that best match a name in a label file.

        Args:
            label_path: The label file.
            declared_name: A file name or a path. It may come from another machine, so its
                directories are only hints.
            split: The label file's split, if its name denotes one.

        Returns:
            No path if the image is missing, and several if the name is ambiguous.
        """
        name = PurePosixPath(declared_name.strip().replace("\\", "/"))
        exact_path = self._find_exact_path(label_path, name)
        # The labels in a copied directory still declare the absolute paths of the original.
        if exact_path and (exact_path in self._relative_paths or not PureWindowsPath(name).root):
            return [exact_path]
        stem = normalize_name(name.stem)
        if stem not in self._images_by_stem:
            stem = normalize_name(name.name)
        hints = tuple(map(normalize_name, name.parts[:-1]))
        paths = [
            path
            for key in self._select_directories(label_path, stem, hints, split)
            for path in self._images_by_stem[stem][key]
        ]
        return (
            [path for path in paths if normalize_name(path.name) == normalize_name(name.name)]
            or [path for path in paths if path.suffix.lower() not in MATRIX_SUFFIXES]
            or paths
            or ([exact_path] if exact_path else [])
        )

    def extract_embedded_image(self, label_path: Path, image_data: str) -> Path:
        """Write a base64-encoded image to the temporary directory, and return its path."""
        try:
            data = base64.b64decode(image_data)
            image_format = (Image.open(io.BytesIO(data)).format or "").lower()
        except (ValueError, OSError, Image.DecompressionBombError):
            raise InputError("the image file is missing, and imageData is damaged") from None
        if self._temp_directory is None:
            self._temp_directory = Path(tempfile.mkdtemp(prefix="plate-det2-"))
            atexit.register(shutil.rmtree, self._temp_directory, ignore_errors=True)
        suffix = ".jpg" if image_format in ("jpeg", "mpo") else f".{image_format}"
        relative_path = self.get_relative_path(label_path).with_suffix(suffix)
        path = self._temp_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        self._relative_paths[path] = relative_path
        return path

    def _get_directory_key(self, path: Path) -> DirectoryKey:
        return tuple(map(normalize_name, self.get_relative_path(path).parts[:-1]))

    def _find_exact_path(self, label_path: Path, name: PurePosixPath) -> Path | None:
        """Return the image at exactly the declared path, which may be outside the root."""
        if name.suffix.lower() not in IMAGE_SUFFIXES:
            return None
        for base in (label_path.with_suffix(""), label_path.parent):
            if (path := _normalize_path(base / name)) in self._relative_paths:
                return path
            if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on an overlong name.
                # A file must have one path, also on a case-insensitive file system.
                same_stem = self._images_by_stem.get(normalize_name(path.stem), {}).values()
                aliases = chain.from_iterable(same_stem)
                return next(
                    (alias for alias in aliases if alias.exists() and alias.samefile(path)), path
                )
        return None

    def _select_directories(
        self, label_path: Path, stem: str, hints: DirectoryKey, split: str | None
    ) -> list[DirectoryKey]:
        """Of the directories with an image named `stem`, return those that match best."""
        keys = list(self._images_by_stem.get(stem, {}))
        label_key = self._get_directory_key(label_path)
        mirrored_key = tuple("images" if name == "labels" else name for name in label_key)
        expected_keys = [(*label_key, *hints), (*mirrored_key, *hints)]
        if matches := [key for key in expected_keys if key in keys]:
            return matches[:1]
        # If the labels are stored with their images, a same-stem image outside that directory
        # tree is a different image.
        if roots := [key for key in expected_keys if key and key in self._image_directory_keys]:
            keys = [key for key in keys if any(key[: len(root)] == root for root in roots)]
        label_name = stem + label_path.suffix.lower()
        required_names = set(hints[-1:]) & self._image_directory_names
        split = split or _find_split_in_directories(label_key)
        scores = {
            key: (len(set(hints).intersection(key)), len(set(label_key).intersection(key)))
            for key in keys
            if required_names.issubset(key)
            and (not split or _find_split_in_directories(key) in (split, None))
            # An image with a label file of its own does not belong to this one.
            and (key == label_key or "/".join((*key, label_name)) not in self._normalized_names)
        }
        max_score = max(scores.values(), default=None)
        return [key for key, score in scores.items() if score == max_score]

    @cached_property
    def _listed_splits(self) -> dict[tuple[str, ...], str]:
        """The splits of the listed images, keyed by (directory name, stem) and by (stem,)."""
        splits = {}
        for path in filter(is_split_list, self.paths):
            for line in read_lines(path):
                name = PureWindowsPath(normalize_name(line))
                parts = (name.with_suffix("") if name.suffix in IMAGE_SUFFIXES else name).parts
                splits[parts[-2:]] = splits[parts[-1:]] = _SPLITS_BY_WORD[path.stem.lower()]
        return splits


@lru_cache(maxsize=4096)
def _find_split_in_directories(key: DirectoryKey) -> str | None:
    return next(filter(None, map(parse_split_name, reversed(key))), None)


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path))
