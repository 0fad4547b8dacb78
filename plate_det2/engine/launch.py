"""Running a prepared job, on one process or several."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import launch
from detectron2.modeling import GeneralizedRCNN
from detectron2.utils import comm
from detectron2.utils.serialize import PicklableWrapper

from plate_det2.checkpoint.metadata import read_metadata
from plate_det2.data.catalog import restore_registrations
from plate_det2.data.dataset_mapper import DetectionDataset
from plate_det2.engine.build import TrainingJob
from plate_det2.engine.build_trainer import build_trainer
from plate_det2.engine.cuda_check import warn_if_cuda_unavailable
from plate_det2.engine.hooks.checkpoint import CheckpointHook, RunCheckpointer, read_checkpoint
from plate_det2.engine.hooks.ema import EMAHook
from plate_det2.engine.hooks.progress import ProgressHook, format_duration
from plate_det2.engine.hooks.validation import EarlyStoppingHook, ValidationHook
from plate_det2.engine.run_directory import RunDirectory
from plate_det2.engine.run_identity import build_identity, check_identity, is_extension
from plate_det2.engine.trainer import PlateTrainer
from plate_det2.engine.validator import Validator, add_training_progress
from plate_det2.errors import InputError, RunError
from plate_det2.modeling.torch_backend import save_model
from plate_det2.report.model_card import draw_curves, write_model_card
from plate_det2.utils.logger import inherit_logger

logger = logging.getLogger(__name__)

# An epoch of a tiny dataset is too short to validate after each.
MIN_DEFAULT_EVAL_PERIOD = 20


@dataclass(frozen=True)
class LaunchOptions:
    """The arguments of Detectron2's `launch`."""

    num_gpus: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"

    @property
    def world_size(self) -> int:
        """The number of processes on all machines."""
        return max(self.num_gpus, 1) * self.num_machines


def train(
    job: TrainingJob,
    resume: bool = False,
    launch_options: LaunchOptions | None = None,
    start_time: float | None = None,
    on_start: Callable[[], None] = lambda: None,
) -> RunDirectory:
    """Train to the end, and return the directory that holds the best model.

    Args:
        job: From `build_training_job`.
        resume: Continue the run in the output directory, if there is one.
        launch_options: Defaults to one process.
        start_time: The `time.monotonic()` from which a time budget counts. Defaults to now.
        on_start: Called once the run has passed every check and holds its directory.
    """
    launch_options = launch_options or LaunchOptions()
    warn_if_cuda_unavailable()
    _check_devices(job, launch_options)
    directory = RunDirectory(job.adapter.options.output_dir)
    with ExitStack() as exit_stack:
        if launch_options.machine_rank == 0:
            exit_stack.enter_context(directory.acquire_lock(resume))
            _record_run(job, directory)
            on_start()
        if directory.is_finished():
            logger.info("The run in %s has already finished.", directory.path)
            return directory
        main = inherit_logger(partial(run_process, job, start_time or time.monotonic()))
        launch(
            PicklableWrapper(main),
            max(launch_options.num_gpus, 1),
            launch_options.num_machines,
            launch_options.machine_rank,
            launch_options.dist_url,
        )
    return directory


def _record_run(job: TrainingJob, directory: RunDirectory) -> None:
    """Write run.json for a new run, or check that a resumed run is unchanged or only longer."""
    identity = build_identity(job.adapter, job.dataset.digest())
    if not directory.has_results():
        (directory.path / "metrics.json").unlink(missing_ok=True)
        directory.update_state(finished=False, request=job.request, identity=identity)
        if job.hooks:
            directory.update_state(has_hooks=True)
    else:
        recorded = directory.read_state()["identity"]
        check_identity(job.adapter, job.dataset.digest(), recorded, directory.path)
        if is_extension(job.adapter.options, recorded):
            if directory.is_finished() and directory.find_checkpoint() is None:
                raise InputError(
                    f"The run in {directory.path} has finished and kept no checkpoint, so it "
                    "cannot be extended. Start a new run from its model, with --weights."
                )
            job.metadata.config = job.adapter.serialize()
            directory.update_state(finished=False, identity=identity)
    if not directory.has_weights():
        directory.write_metadata(job.metadata)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Also append the package's log records to `path`, in the format of Detectron2's log.txt."""
    handler = logging.FileHandler(path, encoding="utf-8")
    record_format = "[%(asctime)s] %(name)s %(levelname)s: %(message)s"
    handler.setFormatter(logging.Formatter(record_format, "%m/%d %H:%M:%S"))
    logging.getLogger("plate_det2").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("plate_det2").removeHandler(handler)
        handler.close()


def run_process(job: TrainingJob, start_time: float) -> None:
    """Train in one of the processes that `launch` starts."""
    restore_registrations(job.registrations)
    directory = RunDirectory(job.adapter.options.output_dir)
    path = directory.find_checkpoint() if comm.is_main_process() else None
    state = comm.all_gather(read_checkpoint(path) if path else None)[0]
    trainer = build_trainer(job, start_time, state["schedule"]["steps"] if state else 0)
    trainer.register_hooks(job.hooks)
    with ExitStack() as exit_stack:
        if not comm.is_main_process():
            if state:
                trainer.load_state_dict(state)
            exit_stack.enter_context(_handle_stop_signals(trainer))
            return trainer.train()
        if job.log_path and comm.get_world_size() > 1:
            exit_stack.enter_context(log_to_file(job.log_path))
        try:
            _run_main_process(job, trainer, directory, state)
        except FloatingPointError as error:
            raise RunError(_describe_divergence(trainer, directory, error)) from error
        except OSError as error:
            raise RunError(f"Training stopped: {error}. Fix that, then add --resume.") from error


def _run_main_process(
    job: TrainingJob, trainer: PlateTrainer, directory: RunDirectory, state: dict[str, Any] | None
) -> None:
    options, schedule = job.adapter.options, trainer.schedule
    ema = EMAHook(job.model) if options.average_weights or options.rounds > 1 else None
    model = ema.model if ema else job.model
    validation = early_stopping = None
    if "val" in job.dataset.splits:
        validation = _build_validation_hook(job, model, directory)
        if options.patience:
            early_stopping = EarlyStoppingHook(validation, options.patience)
    checkpoints = CheckpointHook(RunCheckpointer(trainer, model, directory, job.metadata), options)
    progress = ProgressHook(directory.path, options.log_period)
    trainer.register_hooks([ema, validation, early_stopping, checkpoints, progress])
    if state:
        trainer.load_state_dict(state)
    logger.info(_describe_run(job, trainer))
    with _handle_stop_signals(trainer):
        trainer.train()
    if not schedule.is_finished:
        checkpoints.save()
        logger.info("Stopped at step %d. Add --resume to continue.", schedule.step_count)
        raise KeyboardInterrupt
    if validation:
        draw_curves(directory.path / "curves.png", validation.history)
    else:
        metadata = job.calibrator(job.metadata, []) if job.calibrator else job.metadata
        save_model(directory.model, model.state_dict(), add_training_progress(metadata, schedule))
    write_model_card(directory.path / "model_card.md", read_metadata(directory.model))
    directory.mark_finished(schedule.step_count)


def _build_validation_hook(
    job: TrainingJob, model: GeneralizedRCNN, directory: RunDirectory
) -> ValidationHook:
    options, splits = job.adapter.options, job.dataset.splits
    samples = DetectionDataset(
        job.dataset, splits["val"], job.metadata, model.input_format, job.metadata.framing
    )
    epoch_length = math.ceil(len(splits["train"]) / options.batch_size)
    period = options.eval_period or max(epoch_length, MIN_DEFAULT_EVAL_PERIOD)
    return ValidationHook(Validator(model, samples, directory.model, job.calibrator), period)


def _check_devices(job: TrainingJob, launch_options: LaunchOptions) -> None:
    gpu_count, world_size = torch.cuda.device_count(), launch_options.world_size
    if launch_options.num_gpus > max(gpu_count, 1):
        raise InputError(
            f"--num-gpus is {launch_options.num_gpus}, but there are {gpu_count} GPUs."
        )
    if (batch_size := job.adapter.options.batch_size) % world_size:
        raise InputError(f"The batch size {batch_size} is not divisible by {world_size} GPUs.")


@contextmanager
def _handle_stop_signals(trainer: PlateTrainer) -> Iterator[None]:
    """The first SIGINT or SIGTERM stops the run at a checkpoint, and a second one immediately."""

    def request_stop(signal_number: int, frame: Any) -> None:
        if trainer.stop_requested:
            raise KeyboardInterrupt
        trainer.stop_requested = True

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, number, signal.signal(number, request_stop))
        yield


def _describe_run(job: TrainingJob, trainer: PlateTrainer) -> str:
    device, schedule, metadata = job.model.device, trainer.schedule, job.metadata
    if device.type == "cuda":
        device_name = f"{comm.get_world_size()} x {torch.cuda.get_device_name(device)}"
    else:
        device_name = f"the CPU ({torch.get_num_threads()} threads)"
    length = f"{schedule.max_iter} steps"
    if schedule.budget_seconds:
        length = format_duration(schedule.budget_seconds)
    if trainer.soup.member_count > 1:
        length += f" as a soup of {trainer.soup.member_count} models"
    action = f"Resuming at step {schedule.step_count}" if schedule.step_count else "Training"
    resize_spec, splits = metadata.framing, job.dataset.splits
    size = (
        f"{resize_spec.long_side}x{resize_spec.short_side}"
        if resize_spec.short_side
        else "full size"
    )
    return (
        f"{action} on {device_name} in {str(trainer.dtype).removeprefix('torch.')}, for {length}: "
        f"{'masks' if metadata.has_masks else 'boxes'} of {len(metadata.class_names)} classes "
        f"from {len(splits['train'])} images at {size}, validated on {len(splits.get('val', []))}, "
        f"with seed {trainer.seed}."
    )


def _describe_divergence(trainer: PlateTrainer, directory: RunDirectory, error: Exception) -> str:
    if (step_count := trainer.schedule.step_count) == 0:
        cause = "No update was made yet, so check the starting weights and the pixel statistics"
    else:
        lr = max(group["lr"] for group in trainer.optimizer.param_groups)
        cause = f"The learning rate, {lr:.2g}, is probably too high: lower it, or clip gradients"
    message = f"Training diverged at step {step_count} ({str(error).rstrip('.').lower()}). {cause}."
    if directory.model.is_file():
        message += f" The best model so far is in {directory.model}."
    return message
