"""Train and evaluate every variant and seed that has no result yet."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from benchmarks.results import write_metrics

from ablation_study.metrics import evaluate_variant
from ablation_study.variants import BUILTIN_VARIANTS, GROUPS, Variant, find_variants
from plate_det2.autoconfig.input_plan import plan_input
from plate_det2.config import ConfigAdapter, load_config
from plate_det2.datasets import AnnotatedDataset, load_dataset
from plate_det2.engine.build import build_training_job
from plate_det2.engine.launch import train
from plate_det2.errors import InputError

logger = logging.getLogger("plate_det2.ablation")

LEAN_ITERATIONS, LEAN_BATCH_SIZE = 1000, 4


@dataclass(frozen=True)
class Run:
    """One variant with one seed. If `iterations` is None, the config specifies them."""

    dataset_directory: Path
    digest: str
    variant: Variant
    seed: int
    size: str
    iterations: int | None
    output_directory: Path

    @property
    def name(self) -> str:
        """The stem of the result file and the name of the run directory."""
        return f"{self.dataset_directory.name}-{self.variant.name}-{self.seed}"

    @property
    def result_path(self) -> Path:
        """The JSON file that stores the metrics."""
        return self.output_directory / f"{self.name}.json"

    def get_signature(self) -> dict[str, Any]:
        """Return the values that identify the run in its result file."""
        signature = {
            "dataset": self.dataset_directory.name,
            "variant": self.variant.name,
            "seed": self.seed,
        }
        if self.variant.name not in BUILTIN_VARIANTS:  # a user's file may change between runs
            signature["config"] = hashlib.sha256(self.variant.lean.read_bytes()).hexdigest()[:12]
        return {
            **signature,
            "labels": self.digest,
            "size": self.size,
            "iterations": self.iterations,
        }


def list_runs(
    dataset_directory: Path,
    names: Sequence[str],
    seed_count: int,
    size: str,
    iterations: int | None,
    output_directory: Path,
) -> list[Run]:
    """Validate the variants and return their runs. The default variants suit the labels."""
    dataset = load_dataset(dataset_directory)
    if not {"val", "test"} <= dataset.splits.keys():
        raise InputError(f"The ablation needs val and test splits in {dataset_directory}.")
    variants = [variant for name in names for variant in find_variants(name)]
    variants = variants or GROUPS["se" if dataset.has_masks else "plates"]
    if size == "lean":
        iterations = iterations or LEAN_ITERATIONS
    elif lean_only_names := [variant.name for variant in variants if variant.paper is None]:
        raise InputError(f"{lean_only_names[0]} has no full-size config. Add --size lean.")
    digest = dataset.digest()
    runs = [
        Run(dataset_directory.resolve(), digest, variant, seed, size, iterations, output_directory)
        for seed in range(seed_count)
        for variant in dict.fromkeys(variants)
        if not (variant.is_single_seed and seed)
    ]
    # Reject an invalid variant before any training starts.
    for run in runs:
        model = build_run_config(run, dataset).build_model() if run.seed == 0 else None
        if model and model.roi_heads.mask_on and not dataset.has_masks:
            raise InputError(
                f"{run.variant.name} needs masks, but {dataset_directory} has no polygons."
            )
    return runs


def run_pending(runs: Sequence[Run], job_count: int) -> None:
    """Run what has no result file, in `job_count` processes that share the cores."""
    directories = {run.output_directory for run in runs}
    saved = {
        path: json.loads(path.read_bytes())
        for directory in directories
        for path in directory.glob("*.json")
    }
    for run in runs:
        _check_comparable(run, saved)
    pending = [run for run in runs if not run.result_path.exists()]
    thread_count = max(1, (os.cpu_count() or 1) // job_count)
    with ProcessPoolExecutor(
        job_count, get_context("spawn"), _init_worker, (thread_count,)
    ) as pool:
        # Submit only as many runs as can start: the pool would run queued ones after Ctrl-C.
        running: dict[Future, Run] = {}
        while pending or running:
            while pending and len(running) < job_count:
                run = pending.pop(0)
                running[pool.submit(_train_and_evaluate, run)] = run
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                name = running.pop(future).name
                logger.info(f"Done: {name}. {len(pending) + len(running)} remaining.")


def build_run_config(run: Run, dataset: AnnotatedDataset) -> ConfigAdapter:
    """Return the config of `run`, with its seed, output directory and iteration count."""
    variant = run.variant
    if run.size == "lean":
        adapter = load_config(variant.lean, variant.overrides)
        adapter.apply_input_plan(plan_input(dataset)._replace(batch_size=LEAN_BATCH_SIZE))
    else:
        assert variant.paper is not None
        adapter = load_config(variant.paper, variant.overrides)
    adapter.set_class_count(len(dataset.class_names))
    adapter.set_options(output_dir=run.output_directory / "runs" / run.name, seed=run.seed)
    # Evaluate the final weights, so that all variants have the same number of iterations.
    adapter.cap_warmup()
    adapter.set_run_length(max_iter := run.iterations or adapter.options.max_iter)
    adapter.set_options(eval_period=max_iter, checkpoint_period=0)
    return adapter


def _check_comparable(run: Run, results: dict[Path, dict[str, Any]]) -> None:
    """Require equal labels and budgets within a table, and equal configs within a row."""
    signature = run.get_signature()
    for path, saved in results.items():
        if saved["dataset"] == signature["dataset"]:
            keys = ["labels", "size", "iterations"]
            keys += ["config"] if saved["variant"] == signature["variant"] else []
            if changed := [key for key in keys if saved.get(key) != signature.get(key)]:
                raise InputError(
                    f"{path} has another value of '{changed[0]}'. Use another --output."
                )


def _init_worker(thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    logging.getLogger("plate_det2").setLevel(logging.ERROR)


def _train_and_evaluate(run: Run) -> None:
    dataset = load_dataset(run.dataset_directory)
    # The trainer's single validation selects nothing, so a few images suffice.
    val_records = [image for image in dataset.splits["val"] if image.annotations][:4]
    training_dataset = replace(dataset, splits={**dataset.splits, "val": val_records})
    directory = train(
        build_training_job(build_run_config(run, dataset), training_dataset), resume=True
    )
    write_metrics(
        run.result_path,
        {**run.get_signature(), "scores": evaluate_variant(directory.model, dataset)},
    )
