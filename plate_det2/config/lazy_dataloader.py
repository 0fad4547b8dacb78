"""The `dataloader` section of a LazyConfig.

Our loader replaces the standard parts, for 16-bit input, caching and an exact resume. A part
that a user replaced is instantiated as it is.
"""

import copy
from collections.abc import Sequence
from typing import Any

from detectron2.config import instantiate
from detectron2.data import DatasetMapper, build_detection_train_loader, get_detection_dataset_dicts
from detectron2.evaluation import COCOEvaluator
from omegaconf import DictConfig

from plate_det2.config.adapter import TestSetup
from plate_det2.config.lazy_nodes import find_nodes, get_target, iter_nodes
from plate_det2.data import PlateEvaluator, ThermalDatasetMapper, build_train_sampler
from plate_det2.data.dataset_mapper import MappedDataset
from plate_det2.errors import InputError
from plate_det2.images import IntensityNormalizer

SECTIONS = ("train", "test", "evaluator")
_LOADER_KEYS = {
    *("_target_", "dataset", "mapper", "sampler"),
    *("total_batch_size", "aspect_ratio_grouping", "num_workers"),
}
_DATASET_KEYS = {"_target_", "names", "filter_empty"}
_SAMPLER_KEYS = {"_target_", "dataset", "repeat_threshold", "sqrt"}
_MAPPER_KEYS = {
    *("_target_", "is_train", "augmentations", "image_format", "normalizer"),
    *("use_instance_mask", "instance_mask_format", "recompute_boxes"),
}


def _find_dataset_nodes(loader: DictConfig | None) -> list[DictConfig]:
    return [node for node in iter_nodes(loader) if get_target(node) is get_detection_dataset_dicts]


def get_dataset_names(loader: DictConfig | None) -> list[str]:
    """Return the registered datasets that a loader reads with `get_detection_dataset_dicts`."""
    values = [node.names for node in _find_dataset_nodes(loader)]
    names = [name for value in values for name in ([value] if isinstance(value, str) else value)]
    return list(dict.fromkeys(filter(None, names)))


def set_dataset_names(loader: DictConfig | None, names: Sequence[str]) -> None:
    """Set the datasets of a loader. One name stays a string, which an evaluator can refer to."""
    for node in _find_dataset_nodes(loader):
        node.names = names[0] if len(names) == 1 else list(names)


def is_standard_mapper(node: Any) -> bool:
    """Return whether `DetectionDataset` does all that the mapper `node` would."""
    return get_target(node) in (DatasetMapper, ThermalDatasetMapper) and set(node) <= _MAPPER_KEYS


def _is_standard_loader(node: DictConfig) -> bool:
    if get_target(node) is not build_detection_train_loader or not set(node) <= _LOADER_KEYS:
        return False
    sampler = node.get("sampler")
    return sampler is None or (
        get_target(sampler) is build_train_sampler and set(sampler) <= _SAMPLER_KEYS
    )


def has_custom_data(loader: DictConfig) -> bool:
    """Return whether any part of the training `loader` is not standard."""
    return not (
        _is_standard_loader(loader)
        and is_standard_mapper(loader.get("mapper"))
        and get_target(loader.dataset) is get_detection_dataset_dicts
        and set(loader.dataset) <= _DATASET_KEYS
    )


def has_custom_evaluator(dataloader: DictConfig) -> bool:
    """Return whether the evaluator is other than COCO's."""
    node = dataloader.get("evaluator")
    return node is not None and get_target(node) not in (COCOEvaluator, PlateEvaluator)


def check_image_formats(dataloader: DictConfig, input_format: str) -> None:
    """Raise `InputError` if a mapper's channel order is not the model's, or it maps keypoints."""
    for name in ("train", "test"):
        for node in find_nodes(dataloader.get(name), DatasetMapper):
            if node.get("use_keypoint"):
                raise InputError(f"This trainer does not support dataloader.{name}'s use_keypoint.")
            if (image_format := node.get("image_format", input_format)) != input_format:
                raise InputError(
                    f"The image_format of dataloader.{name} is {image_format}, but "
                    f"model.input_format is {input_format}. Set both to RGB, or both to BGR."
                )


def _prepare_loader(cfg: DictConfig, name: str, normalizer: IntensityNormalizer) -> DictConfig:
    """Return a loader from a copy of `cfg`, whose mappers normalize as the model's file says."""
    loader = copy.deepcopy(cfg).dataloader[name]
    for node in find_nodes(loader, DatasetMapper):
        if is_standard_mapper(node):
            node._target_ = ThermalDatasetMapper
    for node in find_nodes(loader, ThermalDatasetMapper):
        node.normalizer = normalizer
    return loader


def build_custom_data(cfg: DictConfig, normalizer: IntensityNormalizer) -> Any:
    """Build a `MappedDataset` for a custom dataset or mapper, or else the whole custom loader."""
    loader = _prepare_loader(cfg, "train", normalizer)
    if not _is_standard_loader(loader):
        return instantiate(loader)
    return MappedDataset(instantiate(loader.dataset), instantiate(loader.mapper))


def build_test_loader(cfg: DictConfig, setup: TestSetup) -> Any:
    """Instantiate `dataloader.test` for one dataset."""
    loader = _prepare_loader(cfg, "test", setup.metadata.normalizer)
    set_dataset_names(loader, [setup.dataset_name])
    if "num_workers" in loader:
        loader.num_workers = min(loader.num_workers, setup.max_workers)
    return instantiate(loader)


def build_evaluator(cfg: DictConfig, setup: TestSetup) -> Any:
    """Instantiate `dataloader.evaluator` for one dataset, or return None if there is none."""
    dataloader = copy.deepcopy(cfg).dataloader
    set_dataset_names(dataloader.test, [setup.dataset_name])
    if (node := dataloader.get("evaluator")) is not None and not has_custom_evaluator(dataloader):
        node.update(_target_=PlateEvaluator, class_names=setup.metadata.class_names)
        node.output_dir = node.get("output_dir") or str(setup.output_directory)
    return instantiate(node)
