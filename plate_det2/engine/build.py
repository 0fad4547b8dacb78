"""Building a training job. Every check that can reject a run happens here, before it starts."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.engine import HookBase
from detectron2.modeling import GeneralizedRCNN

from plate_det2.autoconfig.anchors import fit_level_anchors, get_box_shapes
from plate_det2.checkpoint.metadata import (
    FittedAnchors,
    ModelMetadata,
    TrainingRecord,
    read_metadata,
)
from plate_det2.config import ConfigAdapter, TrainOptions
from plate_det2.config.adapter import wrap_config_errors
from plate_det2.config.model_checks import find_unexportable_part
from plate_det2.data.catalog import get_registrations
from plate_det2.datasets import AnnotatedDataset, ImageRecord, check_before_training
from plate_det2.engine.run_directory import RunDirectory
from plate_det2.engine.run_identity import get_recorded_config, is_legacy_identity
from plate_det2.engine.validator import Calibrator
from plate_det2.errors import InputError
from plate_det2.images import IntensityNormalizer
from plate_det2.modeling import recipes
from plate_det2.modeling.weight_readers import read_weights
from plate_det2.modeling.weights import load_weights
from plate_det2.structures.resize import ResizeSpec, find_dominant_orientation
from plate_det2.utils.concurrency import parallel_map
from plate_det2.utils.logger import track_progress

logger = logging.getLogger(__name__)

# On a time budget, a larger validation split is sampled.
VALIDATION_IMAGES_PER_MINUTE = {"cpu": 50, "cuda": 1000}
MIN_VALIDATION_SAMPLE_SIZE = 100

type CalibratorFactory = Callable[[AnnotatedDataset], Calibrator]


@dataclass
class TrainingJob:
    """A model with its starting weights, its config and its data.

    Attributes:
        hooks: The user's own hooks, which run in every process.
        request: The command's options, which run.json keeps for a resume.
        registrations: The registered datasets that a spawned process needs.
        log_path: A file that a spawned main process also logs to.
    """

    adapter: ConfigAdapter
    dataset: AnnotatedDataset
    model: GeneralizedRCNN
    metadata: ModelMetadata
    calibrator: Calibrator | None = None
    hooks: list[HookBase] = field(default_factory=list)
    request: dict[str, Any] = field(default_factory=dict)
    registrations: dict[str, Any] = field(default_factory=dict)
    log_path: Path | None = None


def build_training_job(
    adapter: ConfigAdapter,
    dataset: AnnotatedDataset,
    resume: bool = False,
    build_calibrator: CalibratorFactory | None = None,
    uses_catalog: bool = False,
) -> TrainingJob:
    """Check the config and the data, and build the model.

    Args:
        adapter: Receives the anchors that are fitted to the data.
        dataset: Its "train" split, and its "val" split if there is one.
        resume: If the run has a checkpoint, do not read the starting weights.
        build_calibrator: Called with the run's splits. Its result completes the metadata of each
            saved model.
        uses_catalog: Whether `dataset` is the config's registered datasets. Then, as in Detectron2,
            no training images are held out, and a model with stock anchors transposes no images.
    """
    directory, parent = RunDirectory(adapter.options.output_dir), None
    is_started = resume and directory.has_weights()
    identity = directory.read_state()["identity"] if is_started else {}
    if adapter.options.seed < 0:
        adapter.set_options(seed=identity.get("seed", random.SystemRandom().randrange(2**31)))
    options = adapter.options
    # A run of version 0.1 continues with the splits and the settings that it started with.
    is_legacy = is_legacy_identity(identity)
    if not is_legacy:
        adapter.check_supported()
    if adapter.has_custom_data() and not uses_catalog:
        raise InputError("A custom dataset, mapper or loader in dataloader.train needs train-net.")
    for warning in check_before_training(dataset):
        logger.warning(warning)
    splits = _select_splits(dataset, options, is_legacy or not uses_catalog, keeps_crowds=is_legacy)
    if options.patience and not splits.get("val"):
        raise InputError("SOLVER.PATIENCE (train.patience) needs a test dataset with annotations.")
    dataset = replace(dataset, splits=splits)
    torch.manual_seed(options.seed)
    is_stock = uses_catalog and not is_legacy and adapter.has_stock_anchors()
    transposes = not (is_stock or adapter.has_custom_data())
    model, metadata = build_model_and_metadata(adapter, dataset, transposes)
    if not is_started:
        adapter.check_model(model)
    _warn_about_model_file_limits(model, metadata)
    annotations = (annotation for image in dataset for annotation in image.annotations)
    if metadata.has_masks and not any(annotation.segmentation for annotation in annotations):
        raise InputError("The config trains masks, but no annotation has a segmentation.")
    with wrap_config_errors("The config's training settings"):
        adapter.build_optimizer(model), adapter.build_lr_multiplier(), adapter.build_augmentations()
        hooks = adapter.build_hooks()
        if adapter.has_custom_data():
            adapter.build_custom_data(metadata.normalizer)

    if options.weights and not is_started:
        parent = load_weights(model, options.weights, metadata.class_names)
    metadata.simulated_only = dataset.simulated and (parent is None or parent.simulated_only)
    if is_started:
        _restore_run_metadata(metadata, directory, options)
    metadata.training = TrainingRecord(
        images=len(dataset.splits["train"]),
        iterations=0,
        seconds=0,
        seed=options.seed,
        device=options.get_device().type,
    )
    calibrator = build_calibrator(dataset) if build_calibrator else None
    job = TrainingJob(adapter, dataset, model, metadata, calibrator, hooks)
    if adapter.has_custom_data() or (uses_catalog and adapter.has_custom_evaluator()):
        job.registrations = get_registrations([*options.train_sets, *options.test_sets])
    return job


def _warn_about_model_file_limits(model: GeneralizedRCNN, metadata: ModelMetadata) -> None:
    if metadata.config.style == "lazy":
        try:
            recipes.restore(metadata.config.values["model"])
        except InputError as error:
            logger.warning("Only this config can open the model file as it is. %s", error)
    if reason := find_unexportable_part(model):
        logger.warning("This model cannot be exported to ONNX, since %s.", reason)


def _restore_run_metadata(
    metadata: ModelMetadata, directory: RunDirectory, options: TrainOptions
) -> None:
    """Set the config, the normalizer and `simulated_only` with which the run started."""
    state = directory.read_state()
    metadata.config = get_recorded_config(state["identity"])
    if fields := state.get("metadata"):
        metadata.normalizer = IntensityNormalizer.model_validate(fields["scaling"])
        metadata.simulated_only = fields["simulated_only"]
    elif directory.model.is_file():  # An older run.json has no "metadata".
        stored = read_metadata(directory.model)
        metadata.normalizer, metadata.simulated_only = stored.normalizer, stored.simulated_only
    elif metadata.simulated_only and Path(options.weights).is_file():
        # Before such a run's first validation, only the starting weights have the flag.
        parent = read_weights(options.weights).metadata
        metadata.simulated_only = parent is None or parent.simulated_only


def build_model_and_metadata(
    adapter: ConfigAdapter, dataset: AnnotatedDataset, transposes: bool = True
) -> tuple[GeneralizedRCNN, ModelMetadata]:
    """Fit the anchors, the orientation and the normalizer to `dataset`, and build the model."""
    train_images = dataset.splits["train"]
    orientation = find_dominant_orientation([(image.width, image.height) for image in train_images])
    resize_spec = adapter.get_resize_spec()
    resize_spec = resize_spec.model_copy(update={"pose": orientation if transposes else None})
    anchors = fit_anchors_to_images(adapter, train_images, resize_spec)
    model = adapter.build_model()
    _check_class_count(model, dataset.class_names)
    # Every image is decoded now, so that none can stop the run halfway.
    images = parallel_map(dataset.read, track_progress(list(dataset), "Reading images"))
    metadata = ModelMetadata(
        config=adapter.serialize(),
        class_names=dataset.class_names,
        normalizer=IntensityNormalizer.fit(images, dataset.grey_range),
        temperature_scale=dataset.temperature_scale,
        framing=resize_spec,
        anchors=anchors,
        has_masks=getattr(model.roi_heads, "mask_on", False),
    )
    return model, metadata


def fit_anchors_to_images(
    adapter: ConfigAdapter, images: list[ImageRecord], resize_spec: ResizeSpec
) -> FittedAnchors:
    """Fit anchors to the boxes of `images`, and set those that the config leaves to the data."""
    shapes = get_box_shapes(images, resize_spec)
    anchors = FittedAnchors(
        is_tall=bool(np.mean(shapes[:, 1] > shapes[:, 0]) >= 0.5),
        shapes=fit_level_anchors(shapes, adapter.get_anchor_level_count()),
    )
    adapter.set_anchors(anchors)
    return anchors


def _check_class_count(model: GeneralizedRCNN, class_names: list[str]) -> None:
    if not hasattr(model, "roi_heads"):
        raise InputError(f"Expected an R-CNN with RoI heads, got a {type(model).__name__}.")
    if (class_count := model.roi_heads.num_classes) != len(class_names):
        raise InputError(
            f"The config has {class_count} classes and the data has {len(class_names)}: "
            f"{', '.join(class_names)}. "
            "Set MODEL.ROI_HEADS.NUM_CLASSES, or model.roi_heads.num_classes in a LazyConfig."
        )


def _select_splits(
    dataset: AnnotatedDataset, options: TrainOptions, holds_out: bool, keeps_crowds: bool
) -> dict[str, list[ImageRecord]]:
    train_images, val_images = dataset.splits["train"], dataset.splits.get("val", [])
    has_val_annotations = any(image.annotations for image in val_images)
    if not has_val_annotations and not holds_out:
        val_images = []
    elif not has_val_annotations:
        # The last images, not random ones: neighbors in a sequence are often alike.
        annotated = [image for image in train_images if image.annotations]
        held_out = annotated[-max(1, len(annotated) // 10) :]
        logger.info("Validating on the last %d labeled images of train.", len(held_out))
        val_images = val_images + held_out
        if len(annotated) > 1:
            held_out_ids = {id(image) for image in held_out}
            train_images = [image for image in train_images if id(image) not in held_out_ids]
    if options.minutes:
        rates = VALIDATION_IMAGES_PER_MINUTE
        rate = rates.get(options.get_device().type, rates["cpu"])
        max_count = max(MIN_VALIDATION_SAMPLE_SIZE, round(rate * options.minutes))
        if len(val_images) > max_count:
            val_images = random.Random(0).sample(val_images, max_count)
    if options.filter_empty:
        train_images = [image for image in train_images if image.annotations]
    # An image with only crowd annotations would train as a negative.
    train_images = [
        image
        for image in train_images
        if keeps_crowds
        or not image.annotations
        or not all(annotation.is_crowd for annotation in image.annotations)
    ]
    return {"train": train_images} | ({"val": val_images} if val_images else {})
