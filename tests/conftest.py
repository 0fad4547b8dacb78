import io
import shutil
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from plate_det2.checkpoint.resolve import resolve_model_path
from plate_det2.cli.app import app
from plate_det2.cli.error_handling import handle_cli_errors
from plate_det2.simulate import simulate_cells, simulate_substation

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


# These run first, so that no xdist worker is left with a long module at the end.
SLOW_PATHS = ("tests/test_install.py", "tests/engine/", "tests/export/", "tests/cli/")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW_PATHS))


@pytest.fixture(scope="session")
def build_once(tmp_path_factory, worker_id):
    """Call `build(directory)` once per test run, across xdist workers, and return the directory.

    All tests share the result, so none may modify it.
    """
    base_directory = tmp_path_factory.getbasetemp()
    root = (base_directory if worker_id == "master" else base_directory.parent) / "built-once"
    root.mkdir(exist_ok=True)

    def build_directory(name, build):
        directory, stamp_path = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not stamp_path.exists():
                shutil.rmtree(directory, ignore_errors=True)
                build(directory)
                stamp_path.touch()
        return directory

    return build_directory


@pytest.fixture(scope="session")
def external_data_directory():
    """The optional directory of real camera and label files, next to the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip(f"{directory} does not exist")
    return directory


@pytest.fixture(scope="session")
def cell_dataset_directory(build_once):
    return build_once("electrolyzer", partial(simulate_cells, count=100, seed=5))


@pytest.fixture(scope="session")
def substation_dataset_directory(build_once):
    return build_once("power_equipment", partial(simulate_substation, count=36, seed=5))


@pytest.fixture(scope="session")
def cell_model(cell_dataset_directory, build_once):
    """The path of the default model, trained briefly on simulated cells."""
    from plate_det2.engine.train import train_from_directory
    from plate_det2.inspection.plates.calibration import PlateCalibrator

    train = partial(
        train_from_directory,
        cell_dataset_directory,
        iterations=80,
        build_calibrator=PlateCalibrator,
    )
    return resolve_model_path(build_once("run", train))


@pytest.fixture
def run_cli():
    """Run a command in this process, and return its exit status, stdout and stderr."""

    def run(*arguments):
        stdout, stderr = io.StringIO(), io.StringIO()
        with (
            redirect_stdout(stdout),
            redirect_stderr(stderr),
            pytest.raises(SystemExit) as exit_info,
            handle_cli_errors(),
        ):
            app([str(argument) for argument in arguments])
        return exit_info.value.code, stdout.getvalue(), stderr.getvalue()

    return run


@pytest.fixture(scope="module")
def open_page():
    """Open a file in offline Chromium, and fail on any further request or console message."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def open_page(path):
            page, events = browser.new_page(offline=True), []
            page.on("request", lambda request: events.append(request.url))
            page.on("console", lambda message: events.append(message.text))
            page.goto(path.as_uri())
            assert events == [path.as_uri()]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page

        yield open_page
