"""A `DatasetMapper` for thermal images, for Detectron2's own loaders."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetMapper, detection_utils
from detectron2.data.transforms import AugInput
from detectron2.structures import BoxMode

from plate_det2.data.augmentation import build_augmentations
from plate_det2.data.catalog import load_registered_datasets
from plate_det2.data.tensors import to_image_tensor
from plate_det2.errors import InputError
from plate_det2.images import IntensityNormalizer, read_image

MAX_FITTING_IMAGE_COUNT = 256


def fit_normalizer(names: str | Sequence[str]) -> IntensityNormalizer | None:
    """Fit a normalizer to registered datasets. Return None for 8-bit images, which need none."""
    dataset = load_registered_datasets({"train": [names] if isinstance(names, str) else names})
    images = dataset.splits["train"]
    stride = -(-len(images) // MAX_FITTING_IMAGE_COUNT)
    normalizer = IntensityNormalizer.fit(map(dataset.read, images[::stride]))
    return None if normalizer.kind.is_8_bit else normalizer


class ThermalDatasetMapper(DatasetMapper):
    """Reads every format that `read_image` does, at its full bit depth.

    For 8-bit images, the result is `DatasetMapper`'s. The other arguments are also its own.
    With a `CfgNode`, the normalizer is fitted to DATASETS.TRAIN unless one is passed.

    Args:
        normalizer: From `fit_normalizer`, or a trained model's `Detector.info.normalizer`.
            Without one, an image that is not 8-bit raises `InputError`.
    """

    @configurable
    def __init__(
        self, is_train: bool, *, normalizer: IntensityNormalizer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(is_train, **kwargs)
        if self.image_format not in ("RGB", "BGR") or self.proposal_topk is not None:
            raise InputError(
                "ThermalDatasetMapper needs image_format RGB or BGR and no precomputed proposals, "
                f"got {self.image_format} and precomputed_proposal_topk={self.proposal_topk}."
            )
        self.normalizer = normalizer

    @classmethod
    def from_config(
        cls, cfg: CfgNode, is_train: bool = True, normalizer: IntensityNormalizer | None = None
    ) -> dict[str, Any]:
        """Return the constructor arguments that `cfg` specifies."""
        if normalizer is None and cfg.DATASETS.TRAIN:
            normalizer = fit_normalizer(cfg.DATASETS.TRAIN)
        arguments = {"augmentations": build_augmentations(cfg, is_train), "normalizer": normalizer}
        return super().from_config(cfg, is_train) | arguments

    def __call__(self, dataset_dict: dict[str, Any]) -> dict[str, Any]:
        """Map a dataset dict to a model input, whose "image" is (3, H, W) uint8 or float32."""
        dataset_dict = copy.deepcopy(dataset_dict)
        pixels = self._read_pixels(dataset_dict)
        detection_utils.check_image_size(dataset_dict, pixels)
        boxes = [
            BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYXY_ABS)
            for annotation in dataset_dict.get("annotations", [])
            if not annotation.get("iscrowd")
        ]
        sample = AugInput(pixels, boxes=np.array(boxes, float).reshape(-1, 4))
        transforms = self.augmentations(sample)
        dataset_dict["image"] = to_image_tensor(sample.image, self.image_format)
        if self.is_train and "annotations" in dataset_dict:
            # Detectron2 gives an image without objects no masks, and then cannot recompute boxes.
            mapper = self if boxes else copy.copy(self)
            mapper.recompute_boxes = self.recompute_boxes and bool(boxes)
            mapper._transform_annotations(dataset_dict, transforms, sample.image.shape[:2])
        dataset_dict.pop("annotations", None)
        return dataset_dict

    def _read_pixels(self, dataset_dict: dict[str, Any]) -> np.ndarray:
        image = read_image(dataset_dict["file_name"], dataset_dict.get("temperature_scale"))
        if self.normalizer is not None:
            return self.normalizer.apply(image)
        if not image.kind.is_8_bit:
            raise InputError(
                f"{image.display_name} holds {image.kind.description}, but ThermalDatasetMapper "
                "has no normalizer. Pass normalizer=fit_normalizer(training_dataset_name)."
            )
        return image.pixels
