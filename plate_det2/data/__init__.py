"""Datasets in Detectron2: the catalog, mappers, augmentation, the loader and the evaluator."""

from plate_det2.data.augmentation import RandomJitter, ResizeStretch
from plate_det2.data.build import build_train_sampler
from plate_det2.data.catalog import register_builtin_datasets, register_dataset
from plate_det2.data.coco_evaluator import PlateEvaluator
from plate_det2.data.thermal_mapper import ThermalDatasetMapper, fit_normalizer

__all__ = [
    "PlateEvaluator",
    "RandomJitter",
    "ResizeStretch",
    "ThermalDatasetMapper",
    "build_train_sampler",
    "fit_normalizer",
    "register_dataset",
]

register_builtin_datasets()
