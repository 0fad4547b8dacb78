"""The result types of the label readers, and their common helpers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from plate_det2.datasets.dataset import Annotation
from plate_det2.errors import InputError
from plate_det2.images import TemperatureScale
from plate_det2.utils.parsing import format_validation_error, read_text

MAX_LABEL_BYTES = 2 * 10**9
_MAX_LISTED_KEYS = 12


class LabelFormat(IntEnum):
    """The supported formats. If an image has labels in several, the lowest value is used."""

    LABELME = 0
    COCO = 1
    VIA = 2
    VOC = 3
    YOLO = 4

    @property
    def is_multi_image(self) -> bool:
        """Whether one file holds the annotations of many images."""
        return self in (LabelFormat.COCO, LabelFormat.VIA)


class LabelModel(BaseModel):
    """The base of the JSON schemas. Tools write ids and names as numbers or as strings."""

    model_config = ConfigDict(coerce_numbers_to_str=True)


class DatasetInfo(BaseModel):
    """The keys of a COCO file's `info` that describe its images."""

    simulated: bool = False
    grey_range: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    temperature_scale: TemperatureScale | None = None


@dataclass
class RawAnnotations:
    """The annotations of one image as a label file declares them.

    Attributes:
        image_names: Candidate names of the image, in order of preference.
        annotations: In pixels. For YOLO, in fractions of the width and height.
        size: The width and height of the annotated image, if declared.
        errors: The location and cause of each annotation that could not be read.
        has_omissions: The file has content that may mark an object in this image and that is in
            neither `annotations` nor `errors`, such as a line or an unknown element.
        image_data: The embedded image file, in base64.
        is_unreviewed: The annotations are unmodified pre-labels.
        is_on_preview: The annotations were drawn on a preview that is aligned with the image.
        is_image_list: The file is a multi-image file without any annotation.
        extra: Additional keys of a COCO image entry.
    """

    format: LabelFormat
    label_path: Path
    image_names: list[str]
    annotations: list[Annotation] = field(default_factory=list)
    size: tuple[int, int] | None = None
    errors: list[str] = field(default_factory=list)
    has_omissions: bool = False
    image_data: str | None = None
    is_unreviewed: bool = False
    is_on_preview: bool = False
    is_image_list: bool = False
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def is_negative(self) -> bool:
        """Whether the labels were read completely and are empty."""
        return not (self.annotations or self.errors or self.has_omissions)

    def __str__(self) -> str:
        if self.format.is_multi_image:
            return f"{self.label_path} ({self.image_names[0]})"
        return str(self.label_path)


@dataclass
class LabelFile:
    """The content of one label file.

    Attributes:
        class_names: The declared classes, in file order.
        info: Set for COCO files only.
        unmatched_errors: The annotations that belong to none of `images`, each with its cause.
    """

    images: list[RawAnnotations] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    info: DatasetInfo | None = None
    unmatched_errors: list[str] = field(default_factory=list)


def parse_declared_size(width: float | None, height: float | None) -> tuple[int, int] | None:
    """Return (width, height), or None if either is absent or 0, which tools write for unknown."""
    return (round(width), round(height)) if width and height else None


def read_lines(path: Path) -> list[str]:
    """Read the stripped lines of a text file. Raises InputError, naming the file."""
    text = read_text(path, MAX_LABEL_BYTES)
    if "\0" in text:
        raise InputError(f"{path} has NUL bytes: it is damaged, or its encoding is not UTF-8.")
    return [line.strip() for line in text.splitlines()]


def format_keys(keys: Iterable[object]) -> str:
    """Format the first keys of a JSON object for an error message."""
    return ", ".join(repr(key) for key in islice(keys, _MAX_LISTED_KEYS)) or "none"


def format_error(error: Exception) -> str:
    """Format `error` as one line. For a missing key, also list the keys that are present."""
    if not isinstance(error, ValidationError):
        return " ".join(str(error).split())
    missing_key_messages = {
        details["loc"][-1]: f"expected the key {details['loc'][-1]!r}, "
        f"got the keys {format_keys(details['input'])}"
        for details in error.errors()
        if details["type"] == "missing" and isinstance(details["input"], dict)
    }
    return "; ".join(missing_key_messages.values()) or format_validation_error(error)
