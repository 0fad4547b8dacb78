"""Users' own hooks, mappers, loaders, evaluators and heads in a LazyConfig."""

import json
from pathlib import Path

import pytest

HEADER = """
from detectron2.config import LazyCall as L
from detectron2.data.samplers import TrainingSampler
from detectron2.engine import HookBase
from detectron2.evaluation import DatasetEvaluator
from plate_det2 import model_zoo
from plate_det2.data import ThermalDatasetMapper
from plate_det2.modeling import PlateROIHeads

_base = model_zoo.get_config("fast/faster_rcnn_slim.py")
model, dataloader, train = _base.model, _base.dataloader, _base.train
optimizer, lr_multiplier = _base.optimizer, _base.lr_multiplier

def record(text):
    with open("events.txt", "a") as file:
        print(text, file=file)
"""


@pytest.fixture
def run_experiment(train_net, tmp_path):
    def run(source, *overrides, **options):
        (path := tmp_path / "slim_experiment.py").write_text(HEADER + source)
        return train_net(path, *overrides, **options)[1]

    return run


def read_events():
    return Path("events.txt").read_text().splitlines()


@pytest.mark.parametrize("name", ["hooks", "train.hooks"])
def test_hooks_run(run_experiment, name):
    source = """
class Hook(HookBase):
    def after_step(self):
        record(f"{self.trainer.iter} of {self.trainer.max_iter}")
"""
    run_experiment(f"{source}\n{name} = [L(Hook)()]")
    assert read_events() == ["0 of 2", "1 of 2"]


def test_evaluator_runs_periodically_and_at_end(run_experiment):
    source = """
class Evaluator(DatasetEvaluator):
    def reset(self):
        self.image_count = 0
    def process(self, inputs, outputs):
        self.image_count += len(outputs)
    def evaluate(self):
        return {"custom": {"images": self.image_count}}
dataloader.evaluator = L(Evaluator)()
"""
    run_experiment(source, "train.eval_period=1")
    rows = [json.loads(line) for line in Path("run/metrics.json").read_text().splitlines()]
    assert [row["iteration"] for row in rows if row.get("custom/images")] == [0, 1]


def test_mapper_feeds_static_step(run_experiment):
    source = """
class Mapper(ThermalDatasetMapper):
    def __call__(self, dataset_dict):
        record(dataset_dict["image_id"])
        return super().__call__(dataset_dict)
dataloader.train.mapper._target_ = Mapper
"""
    assert "static shapes" in run_experiment(source)
    assert len(read_events()) == 4


def test_loader_with_custom_sampler_runs(run_experiment):
    source = "dataloader.train.update(sampler=L(TrainingSampler)(size=3), num_workers=0)"
    assert "the loader is custom" in run_experiment(source)


def test_custom_heads_train_and_evaluate_with_early_warning(run_experiment):
    source = "class Heads(PlateROIHeads):\n    pass\nmodel.roi_heads._target_ = Heads"
    stderr = run_experiment(source)
    assert stderr.index("allow_target") < stderr.index("Training on") < stderr.index("Evaluated on")
    assert "Evaluated on" in run_experiment(source, flags=["--eval-only"])


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ("data = {'augmentation': []}", "data.augmentation"),
        ("dataloader.evaluater = None", "dataloader.evaluater"),
        ("train.max_iters = 5", "train.max_iters"),
        ("train.ddp.fp16_compression = True", "train.ddp.fp16_compression"),
    ],
)
def test_unread_key_is_rejected(run_experiment, source, key):
    assert key in run_experiment(source, status=2)
