"""`plate-det2 train-net`, which takes the options of Detectron2's train_net.py."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from typer import Context

# Detectron2's own parser reads the arguments, and prints the help.
CONTEXT_SETTINGS = {
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "help_option_names": [],
}


def run_train_net(context: Context) -> None:
    """Train or evaluate a .yaml config or a LazyConfig, as Detectron2's train_net.py does."""
    run_arguments(context.args, "plate-det2 train-net")


def run_arguments(arguments: Sequence[str], program_name: str) -> dict[str, Any]:
    """Run a command line, and return the evaluation results."""
    from detectron2.data.datasets import register_coco_instances
    from detectron2.engine import default_argument_parser

    from plate_det2.config import load_config, resolve_config_path
    from plate_det2.data.catalog import register_dataset, unregister_dataset
    from plate_det2.engine.train_net import run_config
    from plate_det2.inspection.plates.calibration import PlateCalibrator

    parser = default_argument_parser()
    parser.prog = program_name
    parser.add_argument(
        "--register-dataset",
        action="append",
        default=[],
        nargs=2,
        metavar=("NAME", "DIRECTORY"),
        help="register a labeled directory as NAME_train, NAME_val and NAME_test",
    )
    parser.add_argument(
        "--register-coco",
        action="append",
        default=[],
        nargs=3,
        metavar=("NAME", "JSON", "IMAGE_DIRECTORY"),
        help="register a COCO file and its images as NAME",
    )
    args = parser.parse_args(arguments)
    if not args.config_file:
        parser.error("--config-file is required")
    for name, directory in args.register_dataset:
        register_dataset(name, directory)
    for name, json_file, image_directory in args.register_coco:
        unregister_dataset(name)
        register_coco_instances(name, {}, json_file, image_directory)
    args.config_file = str(resolve_config_path(args.config_file))
    return run_config(load_config(Path(args.config_file), args.opts), args, PlateCalibrator)
