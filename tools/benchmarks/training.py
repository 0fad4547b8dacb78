"""Train each benchmarked model on one dataset, unless its result is stored."""

import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.environment import run_in_baseline_environment
from benchmarks.results import Result, get_hardware_directory, load_or_measure
from benchmarks.scoring import evaluate_split
from plate_det2 import Detector
from plate_det2.datasets import load_dataset

PLATE_DET2_CONFIGS = {
    "auto": "auto",
    "fast": "fast",
    "r50-fpn": "electrolyzer/baseline_R_50_FPN.yaml",
}
YOLO_GROUPS = {
    "yolo": ["yolo11n", "yolo26n"],
    "yolo-resnet18": ["yolo11n-resnet18", "yolo26n-resnet18"],
}
TRIAL_MINUTES, LONG_MINUTES = 1.5, 20


@dataclass
class TrainingBenchmark:
    """Trains and evaluates models on one dataset, and stores the results."""

    dataset_directory: Path
    results_directory: Path
    runs_directory: Path

    def get_result(self, model: str, minutes: float) -> Result:
        """Return the result of `model` at a budget of `minutes`, and train it if necessary."""
        signature = {"dataset": self.dataset_directory.name, "model": model, "minutes": minutes}
        run_name = self._get_run_path(model, minutes).name
        path = get_hardware_directory(self.results_directory) / f"{run_name}.json"
        return load_or_measure(path, lambda: signature | self._train(model, minutes))

    def get_run_directory(self, model: str, minutes: float) -> Path:
        """Return the run directory. Stored results have no weights, so this can train again."""
        self.get_result(model, minutes)
        if not self._get_run_path(model, minutes).exists():
            self._train(model, minutes)
        return self._get_run_path(model, minutes)

    def select_best_model(self, group: str) -> str:
        """Return the model of `YOLO_GROUPS[group]` with the best validation AP in a short trial."""
        return max(
            YOLO_GROUPS[group], key=lambda name: self.get_result(name, TRIAL_MINUTES)["val"]["AP"]
        )

    def _get_run_path(self, model: str, minutes: float) -> Path:
        return self.runs_directory / f"{self.dataset_directory.name}-{model}-{minutes:g}min"

    def _train(self, model: str, minutes: float) -> Result:
        # An interrupted run restarts, because its elapsed time would not be comparable.
        directory = self._get_run_path(model, minutes)
        staging_directory = directory.with_name(f"{directory.name}.partial")
        shutil.rmtree(staging_directory, ignore_errors=True)
        if model in PLATE_DET2_CONFIGS:
            result = self._train_plate_det2(PLATE_DET2_CONFIGS[model], minutes, staging_directory)
        else:
            request = {"name": model, "minutes": minutes, "is_trial": minutes == TRIAL_MINUTES}
            result = run_in_baseline_environment(
                "benchmarks.yolo_training",
                **request,
                data=self.dataset_directory,
                output=staging_directory,
            )
        shutil.rmtree(directory, ignore_errors=True)
        staging_directory.rename(directory)
        return result

    def _train_plate_det2(self, config: str, minutes: float, output_directory: Path) -> Result:
        options = ["--config", config, "--minutes", f"{minutes}", "--output", str(output_directory)]
        start_time = time.monotonic()
        subprocess.run(["plate-det2", "train", str(self.dataset_directory), *options], check=True)
        seconds = time.monotonic() - start_time
        detector, dataset = Detector.load(output_directory), load_dataset(self.dataset_directory)
        metrics = {split: evaluate_split(detector, dataset, split) for split in ("val", "test")}
        return {"seconds_taken": seconds, **metrics}
