"""Dispatching each file of a source directory to the reader of its label format."""

import json
from pathlib import Path

from plate_det2.datasets.diagnostics import Diagnostics, IssueType
from plate_det2.datasets.file_index import FileIndex, is_split_list
from plate_det2.datasets.formats.base import MAX_LABEL_BYTES, LabelFile, format_error, format_keys
from plate_det2.datasets.formats.coco import is_coco, is_other_coco_task, read_coco
from plate_det2.datasets.formats.labelme import is_labelme, read_labelme
from plate_det2.datasets.formats.via import is_via, read_via
from plate_det2.datasets.formats.voc import read_voc
from plate_det2.datasets.formats.yolo import YoloReader, is_class_list, starts_with_yolo_row
from plate_det2.errors import InputError
from plate_det2.utils.parsing import read_text

_LABEL_SUFFIXES = (".json", ".xml", ".txt")


class UnknownFormatError(Exception):
    """A file is in no supported label format. The message names the file."""


class LabelReader:
    """Reads the label files of one source directory, in any supported format.

    Args:
        index: The source directory.
        diagnostics: Receives the annotations that the format readers skip or modify.
        class_attribute: The region attribute that holds the class in VIA files.
    """

    def __init__(
        self, index: FileIndex, diagnostics: Diagnostics, class_attribute: str | None = None
    ) -> None:
        self._index = index
        self._diagnostics = diagnostics
        self._class_attribute = class_attribute
        self._yolo_reader = YoloReader(index.root)
        self._has_via_file = False

    def list_label_paths(self) -> list[Path]:
        """List the files to read. Raises InputError if one is larger than `MAX_LABEL_BYTES`."""
        paths = self._index.layout_label_paths or [
            path
            for path in self._index.paths
            if path.suffix.lower() in _LABEL_SUFFIXES and not is_class_list(path)
        ]
        for path in paths:
            try:
                byte_count = path.stat().st_size
            except OSError:
                continue  # `read_file` reports it.
            if byte_count > MAX_LABEL_BYTES:
                raise InputError(
                    f"{path} has {byte_count} bytes, which is over the limit of "
                    f"{MAX_LABEL_BYTES // 10**9} GB for a label file."
                )
        return paths

    def is_metadata_file(self, path: Path) -> bool:
        """Return whether `path` lists the images of a split, or has supplied class names."""
        return is_split_list(path) or path in self._yolo_reader.class_list_paths

    def read_file(self, path: Path) -> LabelFile:
        """Read one file of `list_label_paths`.

        Raises:
            UnknownFormatError: The file is in no supported format.
            InputError: The file is unreadable or damaged. The message names it.
        """
        readers = {".json": self._read_json, ".xml": self._read_xml, ".txt": self._read_txt}
        try:
            return readers[path.suffix.lower()](path)
        except InputError:
            raise
        except (ValueError, OSError, RecursionError) as error:
            raise InputError(f"{path}: {format_error(error)}") from error

    def check_class_attribute_is_used(self) -> None:
        """Raise InputError if `class_attribute` is set and none of the read files is from VIA."""
        if self._class_attribute is not None and not self._has_via_file:
            raise InputError(
                f"--class-attribute is {self._class_attribute!r}, but {self._index.root} has no "
                "VIA label file that can be parsed."
            )

    def _read_json(self, path: Path) -> LabelFile:
        try:
            content = json.loads(read_text(path, MAX_LABEL_BYTES))
        except json.JSONDecodeError as error:
            raise ValueError(f"invalid JSON ({error})") from None
        if is_labelme(content):
            return LabelFile([read_labelme(path, content, self._diagnostics)])
        if is_coco(content) and is_other_coco_task(path):
            self._diagnostics.add(IssueType.IGNORED_FILE, f"{path} (not a COCO detection file)")
            return LabelFile()
        if not is_coco(content) and is_via(content):
            self._has_via_file = True
            return read_via(path, content, self._diagnostics, self._class_attribute)
        if is_coco(content) or self._index.layout_label_paths:
            return read_coco(path, content, self._diagnostics)
        keys = format_keys(content if isinstance(content, dict) else ())
        raise UnknownFormatError(
            f"{path} (expected the keys 'images', 'annotations' and 'categories' of COCO, "
            f"'shapes' of labelme, or 'regions' of VIA; the top-level keys are: {keys})"
        )

    def _read_xml(self, path: Path) -> LabelFile:
        if raw := read_voc(path):
            return LabelFile([raw])
        raise UnknownFormatError(f"{path} (the root element is not Pascal VOC's <annotation>)")

    def _read_txt(self, path: Path) -> LabelFile:
        if starts_with_yolo_row(path) or self._has_same_stem_image(path):
            return LabelFile([self._yolo_reader.read_file(path)])
        if is_split_list(path):
            return LabelFile()
        raise UnknownFormatError(path)

    def _has_same_stem_image(self, path: Path) -> bool:
        return bool(self._index.find_images(path, path.name))
