"""LazyConfigs of version 0.1, which had a `data` section, in Detectron2's schema."""

from typing import Any

from detectron2.config import LazyCall as L
from detectron2.data import (
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.data.transforms import ResizeShortestEdge
from omegaconf import DictConfig

from plate_det2.data import ResizeStretch, ThermalDatasetMapper, build_train_sampler
from plate_det2.errors import InputError
from plate_det2.structures.resize import ResizeSpec

# The current key of each key of version 0.1.
MOVED_KEYS = {
    "train.train_sets": "dataloader.train.dataset.names",
    "train.test_sets": "dataloader.test.dataset.names",
    "train.filter_empty": "dataloader.train.dataset.filter_empty",
    "train.batch_size": "dataloader.train.total_batch_size",
    "train.num_workers": "dataloader.train.num_workers",
    "train.repeat_threshold": "dataloader.train.sampler.repeat_threshold",
    "train.warmup_iters": "lr_multiplier.warmup_length, a fraction of the run",
    "data.framing": "dataloader.test.mapper.augmentations.0",
    "data.augmentations": "dataloader.train.mapper.augmentations",
}


def is_legacy_config(cfg: Any) -> bool:
    """Return whether a LazyConfig, or its stored values, has the schema of version 0.1."""
    return "data" in cfg and "dataloader" not in cfg


def build_resize_node(resize_spec: ResizeSpec) -> DictConfig:
    """Return the lazy augmentation that resizes as `resize_spec` does."""
    target = ResizeStretch if resize_spec.stretch else ResizeShortestEdge
    return L(target)(short_edge_length=resize_spec.short_side, max_size=resize_spec.long_side)


def upgrade_config(cfg: DictConfig) -> None:
    """Move `data`, and the loader's keys in `train`, to `dataloader`, in place."""
    data, train = cfg.data, cfg.train
    if unknown_keys := [f"data.{key}" for key in data if key not in ("framing", "augmentations")]:
        raise InputError(f"The config has unknown keys: {', '.join(unknown_keys)}.")
    resize = build_resize_node(ResizeSpec(**data.framing))
    image_format = cfg.model.get("input_format") or "BGR"
    train_loader = L(build_detection_train_loader)(
        dataset=L(get_detection_dataset_dicts)(
            names=train.pop("train_sets"), filter_empty=train.pop("filter_empty")
        ),
        mapper=L(ThermalDatasetMapper)(
            is_train=True,
            augmentations=[resize, *data.augmentations],
            image_format=image_format,
            use_instance_mask=bool(cfg.model.roi_heads.get("mask_head")),
        ),
        sampler=L(build_train_sampler)(
            dataset="${..dataset}", repeat_threshold=train.pop("repeat_threshold")
        ),
        total_batch_size=train.pop("batch_size"),
        aspect_ratio_grouping=False,
        num_workers=train.pop("num_workers"),
    )
    test_loader = L(build_detection_test_loader)(
        dataset=L(get_detection_dataset_dicts)(names=train.pop("test_sets"), filter_empty=False),
        mapper=L(ThermalDatasetMapper)(
            is_train=False, augmentations=[resize], image_format=image_format
        ),
    )
    cfg.dataloader = {"train": train_loader, "test": test_loader}
    train.capped_warmup_iters = train.pop("warmup_iters")
    train.amp = {"enabled": train.amp}
    del cfg["data"]
