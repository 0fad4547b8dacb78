"""The names that users' scripts and files rely on. A release may add to them, but not remove."""

import pytest
import yaml
from detectron2.utils.registry import locate

from tests import released
from tests.released import FIXTURES, collect_key_paths

EXPECTED = released.read_json(FIXTURES / "interfaces.json")


@pytest.mark.parametrize("command", EXPECTED["commands"])
def test_commands_keep_their_arguments_and_options(command):
    actual, expected = released.collect_command_parameters()[command], EXPECTED["commands"][command]
    assert {key: actual.get(key) for key in expected} == expected
    assert not [key for key in actual.keys() - expected.keys() if actual[key].endswith("required")]


@pytest.mark.parametrize("subject", EXPECTED["inspect"])
def test_inspect_keeps_its_csv_headers_and_json_keys(subject, tmp_path):
    files = released.collect_inspection(subject, tmp_path / "output")
    for name, expected in EXPECTED["inspect"][subject].items():
        if name.endswith(".csv"):
            assert files[name][0][: len(expected)] == expected
        else:
            assert collect_key_paths(files[name]) >= set(expected)


def test_predict_keeps_its_json_keys(tmp_path):
    predictions = released.collect_predictions(tmp_path / "output")
    assert collect_key_paths(predictions) >= set(EXPECTED["predictions"])


@pytest.mark.parametrize("style", EXPECTED["evaluate"])
def test_evaluate_keeps_its_json_keys(style, tmp_path):
    metrics = released.collect_evaluation(style, tmp_path)
    assert collect_key_paths(metrics) >= set(EXPECTED["evaluate"][style])


def test_onnx_export_keeps_its_names_and_metadata_keys(tmp_path):
    path, expected = tmp_path / "model.onnx", EXPECTED["onnx"]
    released.run_command("export", FIXTURES / "models/lazy.safetensors", "--output", path)
    actual = released.collect_onnx_interface(path)
    assert (actual["inputs"], actual["outputs"]) == (expected["inputs"], expected["outputs"])
    for name, keys in expected["metadata"].items():
        assert set(actual["metadata"][name]) >= set(keys)


def test_allow_list_keeps_its_names_parameters_and_import_paths():
    actual = released.collect_allow_list()
    for name, expected in EXPECTED["allow_list"].items():
        assert actual[name]["parameters"].items() >= expected["parameters"].items(), name
        if expected["import_path"]:
            assert locate(expected["import_path"]) is locate(actual[name]["import_path"])


def test_import_paths_in_an_exported_yaml_resolve():
    events = list(yaml.parse((FIXTURES / "models/lazy.yaml").read_text()))
    scalars = [getattr(event, "value", None) for event in events]
    paths = {scalars[index + 1] for index, value in enumerate(scalars) if value == "_target_"}
    assert "plate_det2.modeling.dense_rpn.DenseRPN" in paths
    assert all(callable(locate(path)) for path in paths)
