"""Building the step, the loader and the trainer of a job, in one process."""

from typing import Any

import torch
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from plate_det2.data.augmentation import split_fixed_resize
from plate_det2.data.build import build_train_loader
from plate_det2.data.dataset_mapper import DetectionDataset, MappedDataset
from plate_det2.engine.build import TrainingJob
from plate_det2.engine.graph_step import build_training_step
from plate_det2.engine.schedule import TrainingSchedule
from plate_det2.engine.steps import StaticStep
from plate_det2.engine.trainer import PlateTrainer
from plate_det2.modeling.amp import get_autocast_dtype


def build_trainer(job: TrainingJob, start_time: float, start_iter: int = 0) -> PlateTrainer:
    """Move the model to its device, and build a trainer that starts at `start_iter`."""
    adapter, options = job.adapter, job.adapter.options
    device = options.get_device()
    model = job.model.to(device).to(memory_format=torch.channels_last)
    if options.cudnn_benchmark:
        torch.backends.cudnn.benchmark = True
    if options.float32_precision:
        torch.set_float32_matmul_precision(options.float32_precision)
        torch.backends.cudnn.allow_tf32 = options.float32_precision != "highest"
    data = _build_train_data(job)
    has_custom_loader = not isinstance(data, DetectionDataset | MappedDataset)
    dtype = get_autocast_dtype(device) if options.amp else torch.float32
    optimizer = adapter.build_optimizer(model)
    step = build_training_step(model, optimizer, dtype, options.clip_norm, has_custom_loader)
    if has_custom_loader:
        batches = iter(data)
    else:
        batches = build_train_loader(
            data,
            total_batch_size=options.batch_size,
            start_iter=start_iter,
            seed=options.seed,
            repeat_threshold=options.repeat_threshold,
            num_workers=options.num_workers,
            device=model.device,
            is_padded=isinstance(step, StaticStep),
            has_masks=job.metadata.has_masks,
            repeat_sqrt=options.repeat_sqrt,
            aspect_ratio_grouping=options.aspect_ratio_grouping,
        )
    return PlateTrainer(
        step,
        batches,
        schedule=TrainingSchedule(
            options.max_iter, 60 * options.minutes, options.capped_warmup_iters, start_time
        ),
        lr_multiplier=adapter.build_lr_multiplier(),
        norm_freeze_fraction=options.fix_norms_at,
        soup_member_count=options.rounds,
        seed=options.seed,
    )


def _build_train_data(job: TrainingJob) -> Any:
    """Return a dataset for our loader, or the user's own loader."""
    adapter, options = job.adapter, job.adapter.options
    if adapter.has_custom_data():
        seed_all_rng(options.seed + comm.get_rank())
        return adapter.build_custom_data(job.metadata.normalizer)
    resize_spec, augmentations = split_fixed_resize(adapter.build_augmentations())
    return DetectionDataset(
        job.dataset,
        job.dataset.splits["train"],
        job.metadata,
        job.model.input_format,
        resize_spec.model_copy(update={"pose": job.metadata.framing.pose}),
        augmentations,
        options.mask_format,
        options.recompute_boxes,
    )
