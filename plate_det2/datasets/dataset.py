"""The in-memory representation of an annotated dataset."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plate_det2.datasets.diagnostics import Diagnostics
from plate_det2.images import TemperatureScale, ThermalImage, read_image
from plate_det2.structures.segmentation import Box, Segmentation, is_non_rectangular

SPLITS = ("train", "val", "test")
UNSPLIT = "unsplit"  # The key of the images that are not yet assigned to a split.
# Marks the digest of labels that depend on the version of the readers.
SOURCE_DIGEST_PREFIX = "source-2:"


@dataclass(frozen=True, slots=True)
class Annotation:
    """One object, in the pixel coordinates of `read_image(path).pixels`.

    Attributes:
        label: The class name.
        box: The XYXY bounding box.
        segmentation: COCO polygons or compressed RLE.
        plate: The 1-based number of the faulty plate, counted from the inlet.
        is_crowd: COCO's `iscrowd`: a region that training and evaluation ignore.
    """

    label: str
    box: Box
    segmentation: Segmentation | None = None
    plate: int | None = None
    is_crowd: bool = False


@dataclass
class ImageRecord:
    """An image file and its annotations. An image without annotations is a negative example.

    Attributes:
        extra: Additional keys of the image's entry in the COCO file.
    """

    path: Path
    width: int
    height: int
    annotations: list[Annotation] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass
class AnnotatedDataset:
    """Splits with one list of classes. Iteration yields the images of all splits.

    Attributes:
        splits: The images by split name. An empty split is absent.
        grey_range: The span from black to white in kelvin, for 8-bit images on a fixed scale.
        temperature_scale: Converts the values of files without a unit to Celsius.
        diagnostics: Everything that loading omitted or modified.
        is_source: The labels were read from a labeling tool's files, without an import.
    """

    class_names: list[str]
    splits: dict[str, list[ImageRecord]]
    simulated: bool = False
    grey_range: float | None = None
    temperature_scale: TemperatureScale | None = None
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    is_source: bool = False

    def __iter__(self) -> Iterator[ImageRecord]:
        for images in self.splits.values():
            yield from images

    @property
    def has_masks(self) -> bool:
        """Whether over half of the annotations have a non-rectangular segmentation.

        If so, loading gives every annotation a segmentation.
        """
        has_mask = [
            is_non_rectangular(annotation.segmentation)
            for image in self
            for annotation in image.annotations
        ]
        return sum(has_mask) > len(has_mask) / 2

    def digest(self) -> str:
        """Hash the image names and the annotations. Run directories store the result."""
        hasher = hashlib.sha256()
        for image in self:
            annotations = ", ".join(map(_serialize_for_digest, image.annotations))
            hasher.update(f"({image.path.name!r}, [{annotations}])".encode())
        return (SOURCE_DIGEST_PREFIX if self.is_source else "") + hasher.hexdigest()[:12]

    def read(self, image: ImageRecord) -> ThermalImage:
        """Decode `image` with the dataset's temperature scale."""
        return read_image(image.path, self.temperature_scale)


def _serialize_for_digest(annotation: Annotation) -> str:
    # The literal text is a stored format: it must not follow a renamed class or field.
    return (
        f"Instance(label={annotation.label!r}, box={annotation.box!r}, "
        f"segmentation={annotation.segmentation!r}, plate={annotation.plate!r}, "
        f"is_crowd={annotation.is_crowd!r})"
    )
