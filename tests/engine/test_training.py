import errno
import json
import os
import signal
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import safetensors.torch
import torch

from plate_det2.checkpoint.metadata import ModelMetadata, read_metadata
from plate_det2.config import restore_config
from plate_det2.engine.build import build_training_job
from plate_det2.engine.launch import train
from plate_det2.engine.run_directory import RunDirectory
from plate_det2.engine.schedule import TrainingSchedule
from plate_det2.engine.train import train_from_directory
from plate_det2.engine.trainer import PlateTrainer
from plate_det2.errors import InputError, RunError
from tests.helpers.configs import FAST, load_small_config, load_small_dataset


@pytest.fixture
def build_job(cell_dataset_directory, tmp_path):
    def build(*overrides, output="run"):
        adapter = load_small_config(FAST, tmp_path / output, "SOLVER.MAX_ITER", "6", *overrides)
        return build_training_job(adapter, load_small_dataset(cell_dataset_directory))

    return build


@pytest.fixture
def before_step(monkeypatch):
    """Call `event(trainer)` once, before a given step."""

    def schedule_event(step, event):
        pending = [event]

        def hook(trainer):
            if trainer.iter == step and pending:
                pending.pop()(trainer)
            super(PlateTrainer, trainer).before_step()

        monkeypatch.setattr(PlateTrainer, "before_step", hook)

    return schedule_event


def read_weights(directory):
    return safetensors.torch.load_file(directory.model)


def send_sigint(trainer):
    os.kill(os.getpid(), signal.SIGINT)


def test_train_writes_model_card_curves_and_metrics(build_job):
    directory = train(build_job("TEST.EVAL_PERIOD", "3"))
    names = {path.name for path in directory.path.glob("[!.]*")}
    assert names == {
        *("model.safetensors", "model_card.md", "curves.png"),
        *("metrics.json", "tensorboard", "run.json"),
    }
    rows = [json.loads(line) for line in (directory.path / "metrics.json").read_text().splitlines()]
    assert [row["iteration"] for row in rows if "val/loss" in row and "val/AP" in row] == [2, 5]
    assert "only simulated" in (directory.path / "model_card.md").read_text()
    assert str(directory.path.parent).encode() not in directory.model.read_bytes()


@pytest.mark.parametrize(("fraction", "update_count"), [("1.0", 6), ("0.5", 3), ("0.0", 2)])
def test_norm_statistics_freeze_at_fix_norms_at(build_job, monkeypatch, fraction, update_count):
    monkeypatch.setattr("plate_det2.engine.trainer.MIN_ITERATIONS_BEFORE_NORM_FREEZE", 2)
    # Without an average, each validation puts the trained model back in training mode.
    validation_options = ("TEST.EVAL_PERIOD", "2", "SOLVER.AVERAGE_WEIGHTS", "False")
    train(job := build_job("SOLVER.FIX_NORMS_AT", fraction, *validation_options))
    assert job.model.backbone.fpn_output3.norm.num_batches_tracked == update_count


def test_train_is_deterministic_for_a_seed(build_job):
    first, second = (read_weights(train(build_job(output=name))) for name in "ab")
    other = read_weights(train(build_job("SEED", "1", output="c")))
    assert all(first[key].equal(second[key]) for key in first)
    assert not all(first[key].equal(other[key]) for key in first)


def test_resume_after_sigint_equals_uninterrupted_run(build_job, before_step):
    expected = read_weights(train(build_job(output="uninterrupted")))
    before_step(2, send_sigint)
    with pytest.raises(KeyboardInterrupt):
        train(build_job())
    with pytest.raises(InputError, match="--resume"):
        train(build_job())
    with pytest.raises(InputError, match=r"SOLVER\.BASE_LR was .* and is now 0\.5"):
        train(build_job("SOLVER.BASE_LR", "0.5"), resume=True)
    before_step(0, lambda trainer: pytest.fail("the run started again"))
    torch.testing.assert_close(
        read_weights(train(build_job(), resume=True)), expected, atol=0, rtol=0
    )


def test_resume_in_later_soup_member_equals_uninterrupted_run(build_job, before_step, monkeypatch):
    monkeypatch.setattr("plate_det2.engine.hooks.ema.UPDATE_PERIOD", 1)
    monkeypatch.setattr("plate_det2.engine.hooks.ema.AVERAGING_WINDOW_FRACTION", 0.4)
    soup_options = (
        "SOLVER.ROUNDS",
        "3",
        "SOLVER.MAX_ITER",
        "11",
        "SOLVER.AVERAGE_WEIGHTS",
        "False",
    )
    expected = read_weights(train(build_job(*soup_options, output="uninterrupted")))
    before_step(6, send_sigint)
    with pytest.raises(KeyboardInterrupt):
        train(build_job(*soup_options))
    resumed = read_weights(train(build_job(*soup_options), resume=True))
    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)


def test_full_disk_keeps_previous_checkpoint(build_job, before_step, monkeypatch):
    def fill_disk(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before_step(2, send_sigint)
    with pytest.raises(KeyboardInterrupt):
        train(build_job())
    before_step(4, send_sigint)
    with monkeypatch.context() as disk:
        disk.setattr(Path, "write_bytes", fill_disk)
        with pytest.raises(RunError, match=r"No space.*--resume"):
            train(build_job(), resume=True)
    before_step(2, lambda trainer: pytest.fail("the checkpoint was lost"))
    assert read_metadata(train(build_job(), resume=True).model).training.iterations == 6


def test_resume_keeps_better_saved_model(build_job, before_step, monkeypatch):
    ap_values = iter([50.0, 1.0, 2.0])
    monkeypatch.setattr(
        "plate_det2.evaluation.metrics.DetectionMetrics.get_summary",
        lambda self: {"AP": next(ap_values)},
    )
    before_step(2, send_sigint)
    with pytest.raises(KeyboardInterrupt):
        train(build_job("TEST.EVAL_PERIOD", "2"))
    metadata = read_metadata(train(build_job("TEST.EVAL_PERIOD", "2"), resume=True).model)
    assert (metadata.metrics["AP"], metadata.training.iterations) == (50, 2)


def test_train_does_not_modify_finished_run(build_job):
    directory = train(build_job())
    written = directory.model.stat().st_mtime_ns
    with pytest.raises(InputError, match="finished run"):
        train(build_job())
    assert train(build_job(), resume=True).model.stat().st_mtime_ns == written


def test_run_directory_lock_rejects_second_run(build_job, tmp_path):
    second = build_job()
    with (
        RunDirectory(tmp_path / "run").acquire_lock(resume=False),
        pytest.raises(InputError, match="Another run"),
    ):
        train(second, resume=True)


def test_divergence_reports_cause_and_keeps_best_model(build_job, before_step, tmp_path):
    before_step(3, lambda trainer: setattr(trainer, "base_lrs", [1e30] * len(trainer.base_lrs)))
    with pytest.raises(RunError, match=r"diverged at step 4.*learning rate.*best model so far"):
        train(build_job("TEST.EVAL_PERIOD", "3"))
    assert all(
        tensor.isfinite().all() for tensor in read_weights(RunDirectory(tmp_path / "run")).values()
    )


def test_early_stopping_ends_run_after_patience(build_job):
    frozen = ("SOLVER.BASE_LR", "0.0", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.99")
    directory = train(build_job(*frozen, "TEST.EVAL_PERIOD", "1", "SOLVER.PATIENCE", "2"))
    assert len((directory.path / "metrics.json").read_text().splitlines()) == 3


def test_job_holds_out_training_images_without_val_split(cell_dataset_directory):
    dataset = load_small_dataset(cell_dataset_directory, train=20)
    del dataset.splits["val"]
    splits = build_training_job(load_small_config(FAST), dataset).dataset.splits
    assert len({image.path for images in splits.values() for image in images}) == 20
    assert (len(splits["train"]), len(splits["val"])) == (18, 2)


def test_time_budget_reserves_measured_validation_time(
    cell_dataset_directory, tmp_path, monkeypatch
):
    now = [1000.0]

    def add_duration(seconds, function):
        def call(*args):
            now[0] += seconds
            return function(*args)

        return call

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(
        TrainingSchedule, "get_warmup_factor", add_duration(3, TrainingSchedule.get_warmup_factor)
    )
    monkeypatch.setattr(
        ModelMetadata, "preprocess_image", add_duration(0.1, ModelMetadata.preprocess_image)
    )
    dataset = load_small_dataset(cell_dataset_directory)
    dataset.splits["val"] *= 6
    train(build_training_job(load_small_config(FAST, tmp_path, "SOLVER.MINUTES", "1.0"), dataset))
    assert 52 < now[0] - 1000 <= 60


def test_schedule_is_continuous_across_pause_and_resume(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    schedule, samples = TrainingSchedule(1, 100, 1000, start_time=995), []
    schedule.reserved_seconds = 5
    while not schedule.is_finished:
        now[0] += 20.5 if schedule.step_count == 30 else 0.5  # one long validation
        schedule.advance(0.5)
        samples.append((schedule.progress, schedule.get_warmup_factor()))
        if schedule.step_count == 60:
            state = schedule.state_dict()
            now[0] += 3600
            schedule = TrainingSchedule(1, 100, 1000, start_time=now[0] - 3)
            schedule.load_state_dict(state)
    assert 94 <= schedule.elapsed_seconds <= 95
    assert all(0 < after[0] - before[0] < 0.02 for before, after in pairwise(samples))
    assert samples[20][1] == 1


def test_stored_config_has_the_command_options(cell_dataset_directory, tmp_path):
    options = {"config": "fast", "iterations": 2, "seed": 7, "patience": 3}
    metadata = read_metadata(
        train_from_directory(cell_dataset_directory, tmp_path, **options).model
    )
    stored = restore_config(metadata.config).options
    assert (stored.max_iter, stored.minutes, stored.seed, stored.patience) == (2, 0, 7, 3)


def test_job_drops_images_with_only_crowd_annotations(cell_dataset_directory):
    dataset = load_small_dataset(cell_dataset_directory)
    first, second, *others = dataset.splits["train"]
    crowd = [replace(annotation, is_crowd=True) for annotation in first.annotations]
    negative = replace(second, annotations=[])
    dataset.splits["train"] = [replace(first, annotations=crowd), negative, *others]
    job = build_training_job(load_small_config(FAST), dataset)
    assert job.dataset.splits["train"] == [negative, *others]
