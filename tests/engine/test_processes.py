"""Training in subprocesses: with SIGKILL at random times, and with two ranks."""

import pickle
import random
import socket
import time

import pytest
import safetensors.torch
import torch
from detectron2.utils.serialize import PicklableWrapper
from torch import distributed, multiprocessing

from plate_det2.engine import trainer
from plate_det2.engine.build import build_training_job
from plate_det2.engine.hooks import checkpoint as checkpoints
from plate_det2.engine.launch import run_process, train
from plate_det2.engine.run_directory import RunDirectory
from tests.helpers.configs import FAST, load_small_config, load_small_dataset

# The server imports torch once, and each process starts from it in moments.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["plate_det2.engine.launch"])


def build_job(data, output, *overrides):
    torch.set_num_threads(1)
    return build_training_job(load_small_config(FAST, output, *overrides), load_small_dataset(data))


def resume_training(data, output, ready):
    checkpoints.MIN_INTERVAL_SECONDS, checkpoints.MAX_OVERHEAD_FRACTION = (
        0,
        0.8,
    )  # Kills then hit writes.
    job = build_job(data, output, "SOLVER.MAX_ITER", "56", "TEST.EVAL_PERIOD", "8")
    ready.set()
    train(job, resume=True)


def test_resume_after_random_kills_equals_uninterrupted_run(cell_dataset_directory, tmp_path):
    def run(name, seconds):
        process = processes.Process(
            target=resume_training, args=(cell_dataset_directory, tmp_path / name, ready)
        )
        ready.clear()
        process.start()
        assert ready.wait(120)
        process.join(seconds)
        process.kill()
        process.join()
        return process.exitcode

    ready, rng = processes.Event(), random.Random(0)
    start_time = time.monotonic()
    assert run("uninterrupted", 300) == 0
    max_seconds = min(time.monotonic() - start_time, 6) / 4
    statuses = [run("killed", rng.uniform(0, max_seconds)) for _ in range(8)]
    assert statuses.count(-9) >= 2
    assert set(statuses) <= {-9, 0}
    assert run("killed", 300) == 0
    models = (
        safetensors.torch.load_file(RunDirectory(tmp_path / n).model)
        for n in ("killed", "uninterrupted")
    )
    torch.testing.assert_close(*models, atol=0, rtol=0)
    assert not list((tmp_path / "killed").glob("*.partial"))


def run_rank(rank, port, data, output, box_loss):
    distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    trainer.MIN_ITERATIONS_BEFORE_NORM_FREEZE = 1
    options = ("SOLVER.MINUTES", "0.06", "SOLVER.FIX_NORMS_AT", "0.0", "SOLVER.ROUNDS", "2")
    job = build_job(data, output, *options, "MODEL.RPN.BBOX_REG_LOSS_TYPE", box_loss)
    job = pickle.loads(pickle.dumps(PicklableWrapper(job)))  # as `launch` would send it
    steps = []
    job.model.backbone.register_forward_pre_hook(
        lambda module, inputs: (
            steps.append(inputs[0].sum().item()) if torch.is_grad_enabled() else None
        )
    )
    # By its own clock, the second process has no time left.
    run_process(job, time.monotonic() - 1000 * rank)
    result = {"images": steps, "weights": job.model.state_dict()}
    torch.save(result, output / f"rank{rank}.pth")
    distributed.barrier()


@pytest.mark.skipif(not distributed.is_gloo_available(), reason="torch was built without gloo")
@pytest.mark.parametrize("box_loss", ["g2iou", "giou"], ids=["static step", "dynamic step"])
def test_two_processes_follow_one_time_budget_with_equal_weights(
    cell_dataset_directory, tmp_path, box_loss
):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    multiprocessing.start_processes(
        run_rank,
        (port, cell_dataset_directory, tmp_path, box_loss),
        nprocs=2,
        start_method="forkserver",
    )
    first, second = (torch.load(tmp_path / f"rank{rank}.pth") for rank in (0, 1))
    assert len(first["images"]) == len(second["images"]) > 1
    assert first["images"] != second["images"]
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert RunDirectory(tmp_path).model.is_file()
