"""`plate-det2 train`: from a labeled directory to a model."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from plate_det2.autoconfig.compute_budget import ITERATIONS_PER_UNIT, estimate_compute_budget
from plate_det2.autoconfig.planner import build_auto_config
from plate_det2.autoconfig.presets import DEFAULT_PRESET_NAME, PRESETS, find_preset
from plate_det2.config import ConfigAdapter, load_config, resolve_config_path, restore_config
from plate_det2.config.adapter import wrap_config_errors
from plate_det2.datasets import AnnotatedDataset, check_before_training, load_dataset
from plate_det2.engine.build import CalibratorFactory, build_training_job
from plate_det2.engine.launch import LaunchOptions, train
from plate_det2.engine.run_directory import RunDirectory
from plate_det2.engine.run_identity import restore_run_config
from plate_det2.errors import InputError
from plate_det2.modeling.weight_readers import WeightFile, read_weights, resolve_weights_path

DEFAULT_MINUTES = 5.0


class TrainRequest(BaseModel):
    """The options of `plate-det2 train`, as run.json stores them. None is an omitted option."""

    model_config = ConfigDict(extra="forbid", validate_by_name=True, serialize_by_alias=True)

    config: str | None = None
    minutes: float | None = None
    iterations: int | None = None
    weights: str | None = None
    seed: int | None = None
    patience: int | None = None
    compute_budget: float | None = Field(default=None, alias="effort")

    def get_config_name(self) -> str:
        """Return the name of a preset, or the path of a config."""
        return self.config or DEFAULT_PRESET_NAME


def train_from_directory(
    data: Path,
    output: Path,
    *,
    resume: bool = False,
    num_gpus: int = 1,
    start_time: float | None = None,
    build_calibrator: CalibratorFactory | None = None,
    **options: Any,
) -> RunDirectory:
    """Train on a directory of labeled images.

    Args:
        data: A dataset, or any directory that `load_dataset` reads.
        output: The run's directory.
        resume: Continue the run in `output`, if there is one.
        num_gpus: The number of processes.
        start_time: The `time.monotonic()` from which a time budget counts. Defaults to now.
        build_calibrator: See `build_training_job`.
        **options: The fields of `TrainRequest`. An omitted one keeps a resumed run's value.
    """
    start_time = start_time or time.monotonic()
    directory = RunDirectory(output)
    directory.check_available(resume)
    with wrap_config_errors("The options"):
        request = TrainRequest(**options)
    if request.minutes and request.iterations:
        raise InputError("Give --minutes or --iterations, not both.")

    dataset = load_dataset(data)
    check_before_training(dataset)
    state = directory.read_state() if resume else {}
    if state and (directory.has_results() or request == TrainRequest()):
        adapter = _restore_config(state, request, output)
        request = TrainRequest(**state["request"]) if not directory.has_results() else request
    else:
        if state:  # The run stopped before it saved anything, so its options may change.
            request = _merge_requests(TrainRequest(**state["request"]), request)
        request.compute_budget = _get_compute_budget(request)
        adapter = _build_config(dataset, request, request.compute_budget)
        if request.get_config_name() in PRESETS:
            adapter.set_options(batch_size=adapter.options.batch_size * max(num_gpus, 1))
        adapter.scale_to_world_size(max(num_gpus, 1))
    if (request.config or state.get("request", {}).get("config", DEFAULT_PRESET_NAME)) in PRESETS:
        adapter.set_options(checkpoint_period=0)
    adapter.set_class_count(len(dataset.class_names))
    adapter.set_options(output_dir=output)
    _apply_request(request, adapter)
    if adapter.options.weights and not directory.has_weights():
        download_start_time = time.monotonic()
        resolve_weights_path(adapter.options.weights)
        start_time += time.monotonic() - download_start_time  # A download is outside the budget.
    job = build_training_job(adapter, dataset, resume, build_calibrator)
    job = replace(job, request=request.model_dump(exclude_none=True))
    return train(job, resume, LaunchOptions(num_gpus), start_time)


def _merge_requests(recorded: TrainRequest, request: TrainRequest) -> TrainRequest:
    if request.minutes or request.iterations:
        recorded = recorded.model_copy(update={"minutes": None, "iterations": None})
    return recorded.model_copy(update=request.model_dump(by_alias=False, exclude_none=True))


def _get_compute_budget(request: TrainRequest) -> float:
    if request.iterations:
        return request.iterations / ITERATIONS_PER_UNIT
    return estimate_compute_budget(request.minutes or DEFAULT_MINUTES)


def _restore_config(state: dict[str, Any], request: TrainRequest, output: Path) -> ConfigAdapter:
    """Return the config of the run that `state` records.

    It is rebuilt from run.json, since the planner and the shipped configs change between
    releases. A user's config file is read only if `request` names it, so that an edit is rejected.
    """
    with wrap_config_errors("The request in run.json"):
        recorded_request = TrainRequest(**state["request"])
    recorded_name = recorded_request.get_config_name()
    name = request.config or recorded_name
    is_file = name not in PRESETS and Path(name).is_file()
    if not (is_file and (request.config or state.get("has_hooks"))):
        if name != recorded_name:
            raise InputError(
                f"The run in {output} cannot resume with a changed config: "
                f"--config was {recorded_name} and is now {name}."
            )
        try:
            return restore_run_config(state["identity"])
        except InputError:
            # Only the file can import a LazyConfig's targets that are not on the allow-list.
            if not is_file:
                raise
    adapter = load_config(Path(name))
    _apply_request(recorded_request, adapter)
    return adapter


def _build_config(
    dataset: AnnotatedDataset, request: TrainRequest, compute_budget: float
) -> ConfigAdapter:
    if (name := request.get_config_name()) not in PRESETS:
        return load_config(resolve_config_path(name))
    weights = read_weights(request.weights) if request.weights else None
    parent = weights.metadata if weights and name == DEFAULT_PRESET_NAME else None
    # A preset's model is planned again for the new data. Any other keeps its own config.
    if preset := find_preset(parent.config) if parent else PRESETS[name]:
        depth = _get_resnet_depth(weights) if weights else 18
        adapter = build_auto_config(dataset, compute_budget, preset, depth)
    else:
        assert parent is not None
        adapter = restore_config(parent.config)
    adapter.cap_warmup()
    adapter.set_options(minutes=DEFAULT_MINUTES, seed=0, patience=0)
    return adapter


def _get_resnet_depth(weights: WeightFile) -> int:
    """Only ResNet-34 has a sixth block at stride 16, in timm's names or Detectron2's."""
    return 34 if any("layer3.5." in key or "res4.5." in key for key in weights.tensors) else 18


def _apply_request(request: TrainRequest, adapter: ConfigAdapter) -> None:
    if request.iterations or request.minutes:
        adapter.cap_warmup()
    if adapter.options.seed < 0:
        adapter.set_options(seed=0)
    if request.iterations:
        adapter.set_run_length(request.iterations)
    names = {"minutes", "weights", "seed", "patience"}
    adapter.set_options(**request.model_dump(include=names, exclude_none=True))
