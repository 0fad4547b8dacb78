"""Ultralytics is AGPL and sends telemetry, so it runs offline, in a separate environment."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parents[1]
ENVIRONMENT_DIRECTORY = TOOLS.parent / ".conda/baselines"
PACKAGES = ["ultralytics==8.4.190", "onnxslim", "nncf"]


def run_in_baseline_environment(module: str, **request: Any) -> dict[str, Any]:
    """Call `module.run_benchmark(**request)`. The request and the result are passed as JSON."""
    python, stamp = ENVIRONMENT_DIRECTORY / "bin/python", ENVIRONMENT_DIRECTORY / "packages.json"
    if not stamp.exists() or json.loads(stamp.read_bytes()) != PACKAGES:
        # With the system site packages, all models run on the same build of torch.
        venv.create(ENVIRONMENT_DIRECTORY, system_site_packages=True, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
        stamp.write_text(json.dumps(PACKAGES))
    variables = {
        "YOLO_OFFLINE": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",  # NNCF reads it too
        "ORT_DISABLE_TELEMETRY": "1",
        "YOLO_AUTOINSTALL": "0",
        "YOLO_CONFIG_DIR": str(ENVIRONMENT_DIRECTORY),
        "OMP_NUM_THREADS": str(os.cpu_count()),  # Ultralytics would set it to 1
        "PYTHONPATH": os.pathsep.join([str(TOOLS), os.environ.get("PYTHONPATH", "")]),
    }
    with tempfile.TemporaryDirectory() as temp_directory:
        response_path = Path(temp_directory, "response.json")
        command = [python, "-m", __name__, module, json.dumps(request, default=str), response_path]
        subprocess.run(list(map(str, command)), check=True, env=os.environ | variables)
        return json.loads(response_path.read_bytes())


if __name__ == "__main__":
    import importlib

    import ultralytics

    ultralytics.settings.update(sync=False)
    name, request, response_path = sys.argv[1:]
    result = importlib.import_module(name).run_benchmark(**json.loads(request))
    Path(response_path).write_text(json.dumps(result))
