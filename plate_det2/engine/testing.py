"""Evaluation on a config's test datasets, through Detectron2's loaders and evaluators."""

import logging
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.evaluation import inference_on_dataset, print_csv_format
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from torch import nn

from plate_det2.checkpoint.metadata import ModelMetadata
from plate_det2.config import ConfigAdapter
from plate_det2.config.adapter import TestSetup, wrap_config_errors
from plate_det2.data.build import limit_worker_count
from plate_det2.structures.resize import ResizeSpec

logger = logging.getLogger(__name__)


def evaluate_model(
    adapter: ConfigAdapter, model: nn.Module, metadata: ModelMetadata
) -> dict[str, Any]:
    """Return one dataset's results, or those of several by name, as `DefaultTrainer.test` does."""
    options, results = adapter.options, {}
    oriented_model = _OrientedModel(model, metadata.framing).train(model.training)
    for name in options.test_sets:
        directory = options.output_dir / "inference"
        directory /= Path(name).name if len(options.test_sets) > 1 else ""
        max_workers = limit_worker_count(options.num_workers, options.get_device())
        setup = TestSetup(name, metadata, directory, max_workers)
        with wrap_config_errors(f"Cannot evaluate on {name}"):
            loader, evaluator = adapter.build_test_loader(setup), adapter.build_evaluator(setup)
        results[name] = inference_on_dataset(oriented_model, loader, evaluator)
        if comm.is_main_process():
            logger.info("Evaluated on %s.", name)
            print_csv_format(results[name])
    return next(iter(results.values())) if len(results) == 1 else results


class EvaluatorHook(HookBase):
    """Runs the config's evaluator every `period` iterations, except after the last one."""

    def __init__(self, adapter: ConfigAdapter, metadata: ModelMetadata, period: int) -> None:
        self.adapter, self.metadata, self.period = adapter, metadata, period

    def after_step(self) -> None:
        """Evaluate if it is due, and put the results into the event storage."""
        trainer = self.trainer
        if (trainer.iter + 1) % self.period == 0 and trainer.iter + 1 != trainer.max_iter:
            results = evaluate_model(self.adapter, trainer.unwrapped_model, self.metadata)
            trainer.storage.put_scalars(**flatten_results_dict(results), smoothing_hint=False)


class _OrientedModel(nn.Module):
    """Transposes an elongated image to the orientation of training, and its detections back."""

    def __init__(self, model: nn.Module, resize_spec: ResizeSpec) -> None:
        super().__init__()
        self.model, self.resize_spec = model, resize_spec

    def forward(self, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        are_transposed = [
            self.resize_spec.get_transform(sample["width"], sample["height"]).transposed
            for sample in inputs
        ]
        pairs = zip(inputs, are_transposed, strict=True)
        outputs = self.model([_transpose_input(item) if flag else item for item, flag in pairs])
        for output, is_transposed in zip(outputs, are_transposed, strict=True):
            if is_transposed:
                output["instances"] = _transpose_instances(output["instances"])
        return outputs


def _transpose_input(sample: dict[str, Any]) -> dict[str, Any]:
    size = {"height": sample["width"], "width": sample["height"]}
    return sample | size | {"image": sample["image"].transpose(1, 2)}


def _transpose_instances(instances: Instances) -> Instances:
    transposed = Instances(instances.image_size[::-1], **instances.get_fields())
    transposed.pred_boxes = Boxes(instances.pred_boxes.tensor[:, [1, 0, 3, 2]])
    if instances.has("pred_masks"):
        transposed.pred_masks = instances.pred_masks.transpose(1, 2)
    return transposed
