"""Dataset directories in Detectron2's catalog, and registered datasets as `AnnotatedDataset`."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.catalog import Metadata
from detectron2.structures import BoxMode

from plate_det2.datasets import SPLITS, AnnotatedDataset, Annotation, ImageRecord, load_dataset
from plate_det2.errors import InputError
from plate_det2.images import read_image_size
from plate_det2.structures.segmentation import box_to_polygon

_CLASS_KEYS = ("thing_classes", "thing_dataset_id_to_contiguous_id")
BUILTIN_DATASETS = ("electrolyzer", "power_equipment")


class _DirectoryMetadata(Metadata):
    """Reads the class names from the dataset's directory when they are first used."""

    def __getattr__(self, key: str) -> Any:
        directory = vars(self).get("plate_directory")
        if key in _CLASS_KEYS and directory is not None and Path(directory).is_dir():
            self.set_class_names(load_dataset(directory).class_names)
            return vars(self)[key]
        return super().__getattr__(key)

    def set_class_names(self, class_names: list[str]) -> None:
        # The category ids are those that `plate-det2 import` writes.
        category_ids = {index + 1: index for index in range(len(class_names))}
        self.__dict__.update(zip(_CLASS_KEYS, (class_names, category_ids), strict=True))


def register_dataset(name: str, directory: str | Path) -> None:
    """Register a directory as NAME_train, NAME_val and NAME_test. It is read on first use.

    Datasets of those names, such as the built-in ones, are replaced.
    """
    for split in SPLITS:
        unregister_dataset(split_name := f"{name}_{split}")
        DatasetCatalog.register(split_name, partial(_build_dataset_dicts, split_name))
        MetadataCatalog[split_name] = _DirectoryMetadata(
            name=split_name,
            evaluator_type="coco",
            plate_directory=str(directory),
            plate_split=split,
        )


def unregister_dataset(name: str) -> None:
    """Remove `name` from both catalogs, if it is there."""
    DatasetCatalog.data.pop(name, None)
    MetadataCatalog.data.pop(name, None)


def get_registrations(names: Sequence[str]) -> dict[str, tuple[Any, Any]]:
    """Return the function and the metadata of registered datasets, for `restore_registrations`."""
    return {name: (DatasetCatalog[name], MetadataCatalog.get(name)) for name in names}


def restore_registrations(registrations: dict[str, tuple[Any, Any]]) -> None:
    """Register datasets again, in a spawned process."""
    for name, entries in registrations.items():
        DatasetCatalog.data[name], MetadataCatalog.data[name] = entries


def register_builtin_datasets() -> None:
    """Register the papers' datasets, under $DETECTRON2_DATASETS or else ./datasets."""
    root = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()
    for name in BUILTIN_DATASETS:
        if f"{name}_train" not in DatasetCatalog:
            register_dataset(name, root / name)


def load_registered_datasets(names_by_split: dict[str, Sequence[str]]) -> AnnotatedDataset:
    """Gather registered datasets into splits. Their classes are matched by name."""
    directories: dict[str, AnnotatedDataset] = {}
    sources, splits = [], {}
    for split, names in names_by_split.items():
        parts = [_load_registered_dataset(name, directories) for name in names]
        sources += [source for source, _ in parts]
        if images := [image for _, part in parts for image in part]:
            splits[split] = images
    if not sources:
        raise InputError("The config names no dataset.")
    first = sources[0]
    class_names = list(dict.fromkeys(name for source in sources for name in source.class_names))
    simulated = all(source.simulated for source in sources)
    return AnnotatedDataset(
        class_names, splits, simulated, first.grey_range, first.temperature_scale, first.diagnostics
    )


def _load_registered_dataset(
    name: str, directories: dict[str, AnnotatedDataset]
) -> tuple[AnnotatedDataset, list[ImageRecord]]:
    if name not in DatasetCatalog:
        raise InputError(
            f"No dataset is registered as {name}. "
            "Use --register-dataset or --register-coco, or call plate_det2.data.register_dataset."
        )
    metadata = MetadataCatalog.get(name)
    if (directory := metadata.get("plate_directory")) is None:
        try:
            records = DatasetCatalog.get(name)
        except (OSError, ValueError, KeyError, AssertionError) as error:
            raise InputError(f"Cannot load the dataset {name}: {error!r}") from error
        if (class_names := metadata.get("thing_classes")) is None:
            raise InputError(f"The metadata of {name} has no thing_classes.")
        images = [_convert_to_image_record(record, class_names) for record in records]
        return AnnotatedDataset(list(class_names), {}), images
    if not Path(directory).is_dir():
        raise InputError(
            f"The dataset {name} belongs in {directory}, which does not exist. "
            "Make it with plate-det2 import or simulate, or set DETECTRON2_DATASETS."
        )
    if directory not in directories:
        directories[directory] = load_dataset(directory)
    if metadata.plate_split not in directories[directory].splits:
        raise InputError(
            f"{directory} has no {metadata.plate_split} images, which {name} stands for."
        )
    return directories[directory], directories[directory].splits[metadata.plate_split]


def _convert_to_image_record(record: dict[str, Any], class_names: Sequence[str]) -> ImageRecord:
    path = Path(record["file_name"])
    if not path.is_file():
        raise InputError(f"The image {path} is missing.")
    annotations = [
        Annotation(
            class_names[annotation["category_id"]],
            tuple(
                BoxMode.convert(list(annotation["bbox"]), annotation["bbox_mode"], BoxMode.XYXY_ABS)
            ),
            annotation.get("segmentation") or None,
            annotation.get("plate"),
            bool(annotation.get("iscrowd")),
        )
        for annotation in record.get("annotations", [])
    ]
    width, height = (
        (record["width"], record["height"]) if "width" in record else read_image_size(path)
    )
    return ImageRecord(path, width, height, annotations)


def _build_dataset_dicts(name: str) -> list[dict[str, Any]]:
    dataset, images = _load_registered_dataset(name, {})
    MetadataCatalog.get(name).set_class_names(dataset.class_names)
    has_segmentations = any(item.segmentation for image in dataset for item in image.annotations)
    scale = {"temperature_scale": dataset.temperature_scale} if dataset.temperature_scale else {}
    return [
        {
            "file_name": str(image.path),
            "image_id": image_id,
            "width": image.width,
            "height": image.height,
            **scale,
            "annotations": [
                _convert_to_annotation_dict(annotation, dataset.class_names, has_segmentations)
                for annotation in image.annotations
            ],
        }
        for image_id, image in enumerate(images, start=1)
    ]


def _convert_to_annotation_dict(
    annotation: Annotation, class_names: list[str], needs_segmentation: bool
) -> dict[str, Any]:
    rectangle = box_to_polygon(annotation.box) if needs_segmentation else None
    optional = {"segmentation": annotation.segmentation or rectangle, "plate": annotation.plate}
    return {
        "bbox": list(annotation.box),
        "bbox_mode": BoxMode.XYXY_ABS,
        "category_id": class_names.index(annotation.label),
        "iscrowd": int(annotation.is_crowd),
        **{key: value for key, value in optional.items() if value is not None},
    }
