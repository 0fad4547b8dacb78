"""A `DatasetEvaluator` with `COCOEvaluator`'s results, for any registered dataset."""

import contextlib
import io
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator

from plate_det2.datasets.annotations import normalize_class_name
from plate_det2.errors import InputError


class PlateEvaluator(COCOEvaluator):
    """`COCOEvaluator`, without the cases in which it silently reports a wrong AP.

    The ground truth is never cached, an annotation with id 0 counts as any other, and every
    detection counts unless `max_dets_per_image` is given. Other arguments are `COCOEvaluator`'s.

    Args:
        dataset_name: A registered dataset. It needs no JSON file.
        output_dir: Receives coco_instances_results.json. None writes nothing.
        class_names: The model's classes, if their order may differ from the dataset's.
    """

    def __init__(
        self,
        dataset_name: str,
        *,
        output_dir: str | None = None,
        class_names: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        metadata = MetadataCatalog.get(dataset_name)
        has_json_file = hasattr(metadata, "json_file")
        with tempfile.TemporaryDirectory() as directory:
            try:
                arguments = {"use_fast_impl": False, **kwargs}
                super().__init__(dataset_name, output_dir=directory, **arguments)
            finally:
                if not has_json_file:
                    vars(metadata).pop("json_file", None)
        self._output_dir = output_dir
        self._has_detection_limit = kwargs.get("max_dets_per_image") is not None
        # To pycocotools, id 0 means unmatched.
        for annotation_id, annotation in enumerate(
            self._coco_api.dataset.get("annotations", []), 1
        ):
            annotation["id"] = annotation_id
        with contextlib.redirect_stdout(io.StringIO()):
            self._coco_api.createIndex()
        self._class_indices = None
        if class_names is not None:
            self._class_indices = _match_classes(class_names, metadata.thing_classes)

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        """Record a batch's detections. Those of classes that the dataset lacks are dropped."""
        if self._class_indices is not None:
            outputs = [output | {"instances": output["instances"].to("cpu")} for output in outputs]
            for output in outputs:
                instances = output["instances"]
                instances.pred_classes = self._class_indices[instances.pred_classes]
                output["instances"] = instances[instances.pred_classes >= 0]
        super().process(inputs, outputs)

    def _eval_predictions(self, predictions: list[dict[str, Any]], img_ids: Any = None) -> None:
        if not self._has_detection_limit:
            counts = [len(prediction["instances"]) for prediction in predictions]
            self._max_dets_per_image = [1, 10, max(100, *counts)]
        super()._eval_predictions(predictions, img_ids)


def _match_classes(model_names: Sequence[str], dataset_names: Sequence[str]) -> torch.Tensor:
    """Return the dataset's index of each of the model's classes, or -1."""
    indices = {normalize_class_name(name): index for index, name in enumerate(dataset_names)}
    matches = torch.tensor([indices.get(normalize_class_name(name), -1) for name in model_names])
    if (matches < 0).all():
        raise InputError(
            f"The model's classes are {', '.join(model_names)}, "
            f"but the dataset's are {', '.join(dataset_names)}."
        )
    return matches
