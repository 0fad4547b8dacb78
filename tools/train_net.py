#!/usr/bin/env python
"""Train or evaluate a .yaml config or a LazyConfig. This is `plate-det2 train-net`."""

import sys

from plate_det2.cli.error_handling import handle_cli_errors
from plate_det2.cli.train_net import run_arguments
from plate_det2.utils.logger import setup_logger


def main() -> None:
    """Run the command line in `sys.argv`."""
    setup_logger()
    run_arguments(sys.argv[1:], "train_net.py")


if __name__ == "__main__":
    with handle_cli_errors():
        main()
