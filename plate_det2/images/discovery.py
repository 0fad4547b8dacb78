"""Listing of the images in users' directories."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from plate_det2.errors import InputError
from plate_det2.images.previews import find_original_image
from plate_det2.images.readers.csv_matrix import TEXT_SUFFIXES, is_matrix_file
from plate_det2.images.readers.flir_sequence import get_source_file, list_frames
from plate_det2.images.readers.registry import IMAGE_SUFFIXES
from plate_det2.utils.file_io import walk_files

logger = logging.getLogger(__name__)

# Labels, settings, documents, programs and models. Any other file may be a camera's.
_NON_IMAGE_SUFFIXES = (
    *(".json", ".jsonl", ".xml", ".xmp", ".names", ".data", ".cache", ".tfw", ".prj"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".lock", ".log", ".lnk", ".url"),
    *(".md", ".rst", ".html", ".htm", ".pdf", ".doc", ".docx", ".py", ".ipynb", ".sh", ".bat"),
    *(".db", ".db-wal", ".db-shm", ".sqlite", ".onnx", ".pth", ".pt", ".pkl", ".safetensors"),
)
_NON_IMAGE_NAMES = ("readme", "license", "licence", "notice")
_MAX_LOGGED_NAMES = 5


def find_images(paths: Iterable[str | os.PathLike] | str | os.PathLike) -> list[Path]:
    """List the given files and every possible image under the given directories.

    A file of an unknown format and an unreadable subdirectory are listed too, so that the error
    from `read_image` names them. The files that are certainly not images are logged and omitted.

    Returns:
        Sorted, distinct paths. A recording is replaced by the virtual paths of its frames.

    Raises:
        InputError: A path does not exist, or is a directory without images.
    """
    files_by_absolute_path: dict[str, Path] = {}
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if path.is_dir():
            files = _find_images_in_directory(path)
        elif get_source_file(path).exists():
            files = [path]
        else:
            raise InputError(f"{path}: no such file or directory")
        # Path.resolve would merge distinct links to one file.
        files_by_absolute_path |= {os.path.abspath(file): file for file in files}  # noqa: PTH100
    return sorted(
        {frame for file in files_by_absolute_path.values() for frame in list_frames(file)}
    )


def is_image(path: Path) -> bool:
    """Return whether `path` may hold an image: False only if it is known to be something else."""
    suffix = path.suffix.lower()
    try:
        if not path.is_file():
            return True
        if suffix in TEXT_SUFFIXES:
            return is_matrix_file(path)
    except OSError:
        return True
    return suffix not in _NON_IMAGE_SUFFIXES and path.name.lower() not in _NON_IMAGE_NAMES


def _find_images_in_directory(directory: Path) -> list[Path]:
    images, other_names = [], []
    for file in walk_files(directory):
        if is_image(file) and not find_original_image(file):
            images.append(file)
        else:
            other_names.append(file.relative_to(directory).as_posix())
    if not images:
        raise InputError(f"{directory} holds no images ({', '.join(IMAGE_SUFFIXES)}, .seq).")
    if other_names:
        names = ", ".join(other_names[:_MAX_LOGGED_NAMES])
        if len(other_names) > _MAX_LOGGED_NAMES:
            names += f" and {len(other_names) - _MAX_LOGGED_NAMES} more"
        logger.info("Ignored in %s (labels, previews, tables or documents): %s", directory, names)
    return images
