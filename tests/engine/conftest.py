import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from plate_det2.data.catalog import register_builtin_datasets
from plate_det2.model_zoo import CONFIGS
from plate_det2.simulate import simulate_cells, simulate_substation
from tests.helpers.configs import get_small_overrides


@pytest.fixture(scope="session")
def datasets(build_once):
    def simulate(root):
        simulate_cells(root / "electrolyzer", count=20, seed=1, orientation="standing")
        simulate_substation(root / "power_equipment", count=12, seed=1)

    return build_once("small_datasets", simulate)


@pytest.fixture
def catalog(datasets, tmp_path, monkeypatch):
    """Register only the two small datasets, and change to an empty directory."""
    for registry in (DatasetCatalog, MetadataCatalog):
        monkeypatch.setattr(registry, "data", {})
    monkeypatch.setenv("DETECTRON2_DATASETS", str(datasets))
    monkeypatch.chdir(tmp_path)
    register_builtin_datasets()


@pytest.fixture
def train_net(catalog, run_cli, monkeypatch):
    """Run train-net with small sizes, into ./run. Return the exit status, stdout and stderr."""
    monkeypatch.setattr("detectron2.engine.defaults.collect_env_info", lambda: "")

    def run(config, *overrides, flags=(), status=0):
        config = str(CONFIGS / config)
        # Untrained heads may score every box below the default threshold.
        defaults = ["OUTPUT_DIR", "run", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.0"]
        if config.endswith(".py"):
            defaults = [
                "train.output_dir=run",
                "model.roi_heads.box_predictor.test_score_thresh=0.0",
            ]
        options = [*get_small_overrides(config), *defaults, *overrides]
        actual_status, stdout, stderr = run_cli(
            "train-net", "--config-file", config, *flags, *options
        )
        assert actual_status == status, stderr
        return stdout, stderr

    return run
