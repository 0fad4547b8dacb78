"""`plate-det2 train-net`: training and evaluating a config, with Detectron2's outputs."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import default_setup
from detectron2.evaluation import verify_results
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.modeling import GeneralizedRCNN
from detectron2.utils.events import EventStorage, JSONWriter
from detectron2.utils.logger import _cached_log_stream, setup_logger

from plate_det2.checkpoint.metadata import ModelMetadata
from plate_det2.checkpoint.resolve import BACKBONES
from plate_det2.config import ConfigAdapter
from plate_det2.data.catalog import load_registered_datasets
from plate_det2.engine.build import (
    CalibratorFactory,
    TrainingJob,
    build_model_and_metadata,
    build_training_job,
)
from plate_det2.engine.launch import LaunchOptions, log_to_file, train
from plate_det2.engine.run_directory import RunDirectory
from plate_det2.engine.testing import EvaluatorHook, evaluate_model
from plate_det2.errors import InputError
from plate_det2.modeling.weight_readers import read_weights
from plate_det2.modeling.weights import load_weights

logger = logging.getLogger(__name__)


def run_config(
    adapter: ConfigAdapter, args: Namespace, build_calibrator: CalibratorFactory | None = None
) -> dict[str, Any]:
    """Train and then evaluate, or only evaluate.

    Args:
        adapter: The config.
        args: The result of Detectron2's `default_argument_parser`.
        build_calibrator: See `build_training_job`.

    Returns:
        The results of `evaluate_model`, or {} if there is no test dataset.
    """
    directory = RunDirectory(adapter.options.output_dir)
    with ExitStack() as outputs:

        def open_outputs() -> None:
            outputs.enter_context(_open_outputs(adapter, args))

        if args.eval_only:
            if not adapter.options.test_sets:
                raise InputError("--eval-only needs DATASETS.TEST, or dataloader.test.")
            weights = _select_weights(adapter.options.weights, directory, args.resume)
            model, metadata = _load_model(adapter, weights)
            open_outputs()
        else:
            launch_options = LaunchOptions(
                args.num_gpus, args.num_machines, args.machine_rank, args.dist_url
            )
            adapter.scale_to_world_size(launch_options.world_size)
            if args.machine_rank == 0:
                directory.check_available(args.resume)
            job = _build_job(adapter, args.resume, build_calibrator)
            previous_state = directory.read_state()
            train(job, args.resume, launch_options, on_start=open_outputs)
            has_trained = directory.read_state() != previous_state
            if args.machine_rank:
                return {}
            logger.info("Wrote %s.", directory.model)
            if not adapter.options.test_sets:
                return {}
            weights = str(directory.find_checkpoint() or directory.model)
            model, metadata = job.model, job.metadata
            model.load_state_dict(read_weights(weights).tensors, strict=False)

        logger.info("Evaluating the weights %s.", weights)
        results = evaluate_model(adapter, model.to(adapter.options.get_device()).eval(), metadata)
        if not args.eval_only and has_trained:
            _append_metrics(directory, results)
        if isinstance(adapter.config, CfgNode):
            verify_results(adapter.config, results)
    return results


def _build_job(
    adapter: ConfigAdapter, resume: bool, build_calibrator: CalibratorFactory | None
) -> TrainingJob:
    options = adapter.options
    adapter.check_supported()
    if len(options.test_sets) != 1 and _has_expected_results(adapter):
        raise InputError(f"TEST.EXPECTED_RESULTS needs one test dataset, got {options.test_sets}.")
    dataset = load_registered_datasets({"train": options.train_sets, "val": options.test_sets})
    job = build_training_job(adapter, dataset, resume, build_calibrator, uses_catalog=True)
    if options.eval_period and options.test_sets and adapter.has_custom_evaluator():
        job.hooks.append(EvaluatorHook(adapter, job.metadata, options.eval_period))
    job.log_path = options.output_dir / "log.txt"
    return job


def _has_expected_results(adapter: ConfigAdapter) -> bool:
    return isinstance(adapter.config, CfgNode) and bool(adapter.config.TEST.EXPECTED_RESULTS)


def _select_weights(weights: str, directory: RunDirectory, resume: bool) -> str:
    """With `resume`, the run's checkpoint comes first. A bare backbone is never evaluated."""
    if resume and (checkpoint := directory.find_checkpoint()):
        return str(checkpoint)
    is_backbone = not weights or weights in BACKBONES or "ImageNetPretrained" in weights
    if (resume or is_backbone) and directory.model.is_file():
        return str(directory.model)
    if is_backbone:
        raise InputError(
            f"There is no trained model in {directory.path}, and the config names none."
        )
    return weights


def _load_model(adapter: ConfigAdapter, weights: str) -> tuple[GeneralizedRCNN, ModelMetadata]:
    """Build the model from the config, so that overrides such as the type of NMS take effect."""
    adapter.check_supported()
    options = adapter.options
    test_dataset = load_registered_datasets({"train": options.test_sets})
    if stored := read_weights(weights).metadata:
        adapter.use_trained_model(stored, weights)
        model = adapter.build_model()
        resize_spec = adapter.get_resize_spec().model_copy(update={"pose": stored.framing.pose})
        metadata = stored.model_copy(update={"framing": resize_spec})
    else:  # Plain weights record no classes, anchors or normalization.
        try:
            dataset = load_registered_datasets({"train": options.train_sets})
        except InputError as error:
            logger.warning("%s The test dataset provides the classes instead.", error)
            dataset = test_dataset
        model, metadata = build_model_and_metadata(adapter, dataset, transposes=False)
    adapter.check_model(model)
    load_weights(model, weights, strict=True)
    return model, metadata


@contextmanager
def _open_outputs(adapter: ConfigAdapter, args: Namespace) -> Iterator[None]:
    """Write log.txt and config.yaml with `default_setup`, and detach its handlers afterwards."""
    loggers = [logging.getLogger(name) for name in ("detectron2", "fvcore")]
    previous_handlers = [list(stock_logger.handlers) for stock_logger in loggers]
    default_setup(adapter.config, args)
    try:
        with log_to_file(Path(adapter.options.output_dir, "log.txt")):
            yield
    finally:
        for stock_logger, handlers in zip(loggers, previous_handlers, strict=True):
            stock_logger.handlers = handlers
        setup_logger.cache_clear()
        _cached_log_stream.cache_clear()


def _append_metrics(directory: RunDirectory, results: dict[str, Any]) -> None:
    with EventStorage(directory.read_state()["iterations"] - 1) as storage:
        storage.put_scalars(**flatten_results_dict(results), smoothing_hint=False)
        writer = JSONWriter(str(directory.path / "metrics.json"))
        writer.write()
        writer.close()
