"""Convert expected exceptions to a message and an exit status."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from plate_det2.errors import InputError, RunError

INSTALL_HINTS = {
    "cv2": "OpenCV. Install it with: pip install opencv-python-headless",
    **dict.fromkeys(
        ("onnx", "onnxruntime", "openvino"),
        "ONNX and its runtimes. Install them with: pip install onnx onnxruntime openvino",
    ),
    **dict.fromkeys(
        ("detectron2", "torch", "torchvision", "fvcore"),
        "Detectron2. Start it with tools/run from a checkout, or install Detectron2 with: "
        "conda install -c conda-forge detectron2 (on Windows, inside WSL2). "
        "A model that was exported to .onnx runs without it.",
    ),
}


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Exit with 2 on bad input or a missing package, 1 on a failed run, and 130 on Ctrl-C."""
    try:
        yield
    except InputError as error:
        _exit_with_error(error, 2)
    except (RunError, OSError) as error:
        _exit_with_error(error, 1)
    except ModuleNotFoundError as error:
        if (hint := INSTALL_HINTS.get((error.name or "").partition(".")[0])) is None:
            raise
        _exit_with_error(f"This command needs {hint}", 2)
    except KeyboardInterrupt:
        sys.exit(130)


def exit_if_skipped(reasons: Sequence[str]) -> None:
    """Print why each input was skipped, and exit with status 3 if any was."""
    for reason in reasons:
        print(f"Skipped: {reason}", file=sys.stderr)
    if reasons:
        sys.exit(3)


def _exit_with_error(message: object, status: int) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)
