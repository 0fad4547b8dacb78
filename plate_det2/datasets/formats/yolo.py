"""Reading YOLO labels: one text file per image, with one box or polygon per line."""

import re
from pathlib import Path

import yaml

from plate_det2.datasets.dataset import Annotation
from plate_det2.datasets.formats.base import LabelFormat, RawAnnotations, format_error, read_lines
from plate_det2.structures.segmentation import segmentation_to_box, validate_coordinates
from plate_det2.utils.parsing import parse_float

_CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "_darknet.labels")
# The source may be dataset/train/labels, with data.yaml in dataset/.
_MAX_LEVELS_ABOVE_SOURCE = 2
_MAX_NORMALIZED_COORDINATE = 2.0
_TRIANGLE_FIELD_COUNT = 7


def is_class_list(path: Path) -> bool:
    """Return whether `path` is named like a list of class names."""
    return path.name.lower() in _CLASS_LIST_NAMES or path.suffix.lower() == ".names"


def starts_with_yolo_row(path: Path) -> bool:
    """Return whether the file starts with a class index and four numbers."""
    with path.open("rb") as file:
        # Removing NUL bytes reduces UTF-16 digits to ASCII.
        prefix = file.read(400).replace(b"\0", b"")
    return bool(re.match(rb"\W*\d+([ \t,;]+-?[\d.,e-]+){4}", prefix))


class YoloReader:
    """Reads label files with the class names of their directory or its nearest ancestor.

    Attributes:
        class_list_paths: The files from which class names have been read.
    """

    def __init__(self, source_directory: Path) -> None:
        self._source_directory = source_directory
        self._outer_directories = source_directory.resolve().parents[:_MAX_LEVELS_ABOVE_SOURCE]
        self._class_names_by_directory: dict[Path, dict[int, str]] = {}
        self.class_list_paths: set[Path] = set()

    def read_file(self, path: Path) -> RawAnnotations:
        """Read one label file. Raises ValueError if its class names are missing or ambiguous."""
        raw = RawAnnotations(LabelFormat.YOLO, path, [path.name])
        lines = read_lines(path)
        rows = {number: _split_fields(line) for number, line in enumerate(lines, 1)}
        rows = {number: fields for number, fields in rows.items() if any(fields)}
        if not rows:
            raw.has_omissions = any(lines)  # Delimiters without values.
            return raw
        class_names = self._find_class_names(path)
        has_polygons = any(len(fields) > _TRIANGLE_FIELD_COUNT for fields in rows.values())
        for number, fields in rows.items():
            try:
                raw.annotations.append(_convert_row(fields, class_names, has_polygons))
            except ValueError as error:
                raw.errors.append(f"line {number}: {error}")
        return raw

    def _find_class_names(self, path: Path) -> dict[int, str]:
        parents = path.relative_to(self._source_directory).parents
        inner_directories = [self._source_directory / parent for parent in parents]
        for directory in (*inner_directories, *self._outer_directories):
            if directory not in self._class_names_by_directory:
                self._class_names_by_directory[directory] = self._read_class_names(directory)
            if class_names := self._class_names_by_directory[directory]:
                return class_names
        raise ValueError("no classes.txt or data.yaml in its directory or above names the classes")

    def _read_class_names(self, directory: Path) -> dict[int, str]:
        names_by_path = {}
        for path in sorted(directory.iterdir()):
            try:
                if is_class_list(path):
                    names_by_path[path] = _read_class_list(path)
                elif path.suffix.lower() in (".yaml", ".yml"):
                    names_by_path[path] = _read_yaml_class_names(path)
            except (ValueError, yaml.YAMLError) as error:
                if is_class_list(path) or path.stem.lower().startswith("data"):
                    raise ValueError(f"cannot use {path.name}: {format_error(error)}") from None
        class_lists = [(path, names) for path, names in names_by_path.items() if names]
        for path, names in class_lists[1:]:
            first_path, first_names = class_lists[0]
            for index in sorted(first_names.keys() & names.keys()):
                if first_names[index].casefold() != names[index].casefold():
                    raise ValueError(
                        f"class {index} is {first_names[index]!r} in {first_path}, "
                        f"but {names[index]!r} in {path}"
                    )
        self.class_list_paths.update(path for path, _ in class_lists)
        return max(names_by_path.values(), key=len, default={})


def _read_class_list(path: Path) -> dict[int, str]:
    names = "\n".join(read_lines(path)).strip().splitlines()
    if "" in names:
        raise ValueError("an empty line between the names makes the class indices ambiguous")
    if names[:1] == ["__ignore__"]:  # labelme's labels.txt does not define indices.
        return {}
    return dict(enumerate(names))


def _read_yaml_class_names(path: Path) -> dict[int, str]:
    # BaseLoader keeps scalars as text. Other loaders convert "no" to False and 010 to 8.
    content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    names = content.get("names") if isinstance(content, dict) else None
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        return {}
    if "kpt_shape" in content:
        raise ValueError("it has kpt_shape, and keypoints are not supported")
    return {int(index): str(name).strip() for index, name in names.items()}


def _split_fields(line: str) -> list[str]:
    fields = [field.strip(",") for field in re.split(r"[\s;]+", line.strip(";"))]
    return fields[0].split(",") if len(fields) == 1 else fields


def _convert_row(fields: list[str], class_names: dict[int, str], has_polygons: bool) -> Annotation:
    """Convert one row. `has_polygons` is whether the file has a row of over three vertices."""
    try:
        class_index, *values = map(parse_float, fields)
    except ValueError:
        row = " ".join(fields)[:60]
        raise ValueError(f"expected a class index and coordinates, got {row!r}") from None
    validate_coordinates([class_index, *values])
    # A box with a confidence and an integer track id has as many fields as a triangle.
    may_be_tracked_box = len(fields) == _TRIANGLE_FIELD_COUNT and not has_polygons
    if may_be_tracked_box and any(value.is_integer() for value in values[4:]):
        raise ValueError(
            f"{values[4]:g} and {values[5]:g} may be a confidence and a track id after a box. "
            "Remove them, or for a triangle, repeat its first vertex at the end of the line"
        )
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"{len(values)} values are neither a box nor a polygon. "
            "Remove any confidence or track id after the coordinates"
        )
    if class_index not in class_names:
        raise ValueError(f"class {class_index:g} is not among the {len(class_names)} named classes")
    if max(values) >= _MAX_NORMALIZED_COORDINATE:
        raise ValueError(f"expected normalized coordinates from 0 to 1, got {max(values):g}")
    label = class_names[int(class_index)]
    if len(values) > 4:
        return Annotation(label, segmentation_to_box([values]), [values])
    x, y, width, height = values
    return Annotation(label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
