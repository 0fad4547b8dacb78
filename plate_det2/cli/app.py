"""The plate-det2 command. Each command imports its job lazily, so that --help is fast."""

import sys
from importlib import import_module
from io import TextIOWrapper

import typer

from plate_det2.cli.error_handling import handle_cli_errors
from plate_det2.utils.logger import setup_logger

# Module names, in workflow order. Module `x` defines `run_x`.
COMMANDS = (
    *("simulate", "import_", "check", "train", "train_net", "evaluate"),
    *("predict", "cut", "inspect", "export"),
)

app = typer.Typer(
    help="Find faults in infrared images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    callback=setup_logger,
)
for module_name in COMMANDS:
    command_name = module_name.rstrip("_")
    module = import_module(f"plate_det2.cli.{module_name}")
    context_settings = getattr(module, "CONTEXT_SETTINGS", None)
    register = app.command(command_name.replace("_", "-"), context_settings=context_settings)
    register(getattr(module, f"run_{command_name}"))


def main() -> None:
    """Run the command that `sys.argv` specifies."""
    if isinstance(sys.stdout, TextIOWrapper):  # a pipe on Windows cannot encode every label
        sys.stdout.reconfigure(errors="backslashreplace")
    with handle_cli_errors():
        app()
