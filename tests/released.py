"""The files that commit 00b4b0f wrote, and the outputs of the current code on them."""

import csv
import inspect
import io
import json
from contextlib import redirect_stdout
from enum import EnumType
from pathlib import Path
from typing import Literal, get_args, get_origin

import onnx
import pytest
from typer.main import get_command

from plate_det2 import Detector
from plate_det2.cli.app import app

FIXTURES = Path(__file__).parent / "fixtures/00b4b0f"
DATASETS = {
    "yacs": FIXTURES / "datasets/electrolyzer",
    "lazy": FIXTURES / "datasets/power_equipment",
}
INSPECT_ARGUMENTS = {
    "plates": (
        *(FIXTURES / "models/yacs.safetensors", FIXTURES / "site/frames"),
        *("--site", FIXTURES / "site/site.toml"),
    ),
    "equipment": (FIXTURES / "models/lazy.safetensors", DATASETS["lazy"] / "test"),
}


def read_json(path):
    return json.loads(path.read_bytes())


def read_csv_rows(path):
    """Return the rows, with the paths of fixtures made relative."""
    text = path.read_text("utf-8-sig").replace(f"{FIXTURES}/", "")
    return list(csv.reader(text.splitlines()))


def run_command(*arguments):
    """Run a command that must succeed, and return its stdout."""
    with redirect_stdout(io.StringIO()) as stdout, pytest.raises(SystemExit) as exit_info:
        app([str(argument) for argument in arguments])
    assert exit_info.value.code == 0
    return stdout.getvalue()


def collect_detections(model_path, style):
    detector = Detector.load(model_path, device="cpu")
    (image_path,) = (DATASETS[style] / "test").iterdir()
    results = {}
    for name, all_candidates in (("default", False), ("all_candidates", True)):
        detections = detector(image_path, all_candidates=all_candidates)
        results[name] = {
            "labels": list(map(str, detections.labels)),
            "boxes": detections.boxes.astype(float).round(3).ravel().tolist(),
            "scores": detections.scores.astype(float).round(6).tolist(),
            "mask_areas": [] if style == "yacs" else [int(m.sum()) for m in detections.masks],
        }
    return results


def collect_evaluation(style, output_directory):
    model_path, page_path = FIXTURES / f"models/{style}.safetensors", output_directory / "page.html"
    arguments = (model_path, DATASETS[style], "--split", "train", "--page", page_path)
    return json.loads(run_command("evaluate", *arguments, "--json"))


def collect_inspection(subject, output_directory):
    """Return the rows of each CSV file and the content of each JSON file, by file name."""
    run_command("inspect", *INSPECT_ARGUMENTS[subject], "--output", output_directory)
    return {path.name: read_csv_rows(path) for path in sorted(output_directory.glob("*.csv"))} | {
        path.name: read_json(path) for path in sorted(output_directory.glob("*.json"))
    }


def collect_predictions(output_directory):
    model_path = FIXTURES / "models/lazy.safetensors"
    run_command("predict", model_path, DATASETS["lazy"] / "test", "--output", output_directory)
    return read_json(output_directory / "predictions.json")


def collect_key_paths(value, prefix=""):
    """Return the dotted path of each key in a JSON value. List indices are omitted."""
    if isinstance(value, list):
        return {path for item in value for path in collect_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    nested = (collect_key_paths(item, f"{prefix}{key}.") for key, item in value.items())
    return {f"{prefix}{key}" for key in value}.union(*nested)


def format_type(annotation):
    """Format an annotation. An Enum and a Literal both give their choices."""
    if isinstance(annotation, EnumType):
        return "|".join(member.value for member in annotation)
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    arguments = ", ".join(map(format_type, get_args(annotation)))
    return annotation.__name__ + (f"[{arguments}]" if arguments else "")


def collect_command_parameters():
    """Describe each command's arguments by position, and its options by flag."""
    commands = {}
    for command_name, command in get_command(app).commands.items():
        parameters = commands[command_name] = {}
        arguments = [item for item in command.params if item.param_type_name == "argument"]
        for parameter in command.params:
            flags = "/".join(parameter.opts + parameter.secondary_opts)
            key = f"argument {arguments.index(parameter)}" if parameter in arguments else flags
            type_name = format_type(parameter.type_descriptor.annotation)
            default = "required" if parameter.required else f"default={parameter.default}"
            parameters[key] = f"{type_name} {default}"
    return commands


def collect_allow_list():
    """Describe each plate_det2 target by the parameters and defaults that a config can rely on."""
    from plate_det2.modeling.recipes import _ALLOWED

    targets = {}
    for name, target in _ALLOWED.items():
        targets[name] = {"import_path": None, "parameters": {}}
        if target.__module__.startswith("plate_det2"):
            targets[name]["import_path"] = f"{target.__module__}.{target.__qualname__}"
            targets[name]["parameters"] = {
                key: "required" if parameter.default is parameter.empty else repr(parameter.default)
                for key, parameter in inspect.signature(target).parameters.items()
                if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            }
    return targets


def collect_onnx_interface(path):
    model = onnx.load(path)
    return {
        "inputs": [value.name for value in model.graph.input],
        "outputs": [value.name for value in model.graph.output],
        "metadata": {entry.key: sorted(json.loads(entry.value)) for entry in model.metadata_props},
    }
