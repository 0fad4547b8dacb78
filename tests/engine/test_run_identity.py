import shutil

import pytest

from plate_det2.datasets import load_dataset
from plate_det2.datasets.dataset import SOURCE_DIGEST_PREFIX
from plate_det2.engine.run_identity import build_identity, check_identity
from plate_det2.errors import InputError
from tests.helpers.configs import LEAN, load_small_config


def test_digest_marks_only_source_directories(cell_dataset_directory, tmp_path):
    shutil.copytree(cell_dataset_directory / "val", tmp_path / "images")
    shutil.copy(cell_dataset_directory / "val.json", tmp_path / "images/export.json")
    assert load_dataset(tmp_path).digest().startswith(SOURCE_DIGEST_PREFIX)
    assert not load_dataset(cell_dataset_directory).digest().startswith(SOURCE_DIGEST_PREFIX)


def test_check_identity_accepts_source_labels_from_earlier_readers(tmp_path, caplog):
    adapter, digest = load_small_config(LEAN), f"{SOURCE_DIGEST_PREFIX}aaa"
    check_identity(adapter, digest, build_identity(adapter, "aaa"), tmp_path)
    assert not caplog.text
    check_identity(adapter, digest, build_identity(adapter, "bbb"), tmp_path)
    assert "labels differ" in caplog.text
    with pytest.raises(InputError, match="digest of the labels"):
        check_identity(
            adapter, digest, build_identity(adapter, f"{SOURCE_DIGEST_PREFIX}bbb"), tmp_path
        )
