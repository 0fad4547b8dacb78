"""Detectron2's own configs and scripts, from the installed package, with tiny sizes."""

from importlib.util import find_spec
from pathlib import Path

import pytest

_PACKAGE_DIRECTORY = Path(find_spec("detectron2").origin).parent

# A ResNet-50 of an eighth of the width, with small heads.
TINY_RESNET = """
    MODEL.RESNETS.STEM_OUT_CHANNELS 8 MODEL.RESNETS.WIDTH_PER_GROUP 8
    MODEL.RESNETS.RES2_OUT_CHANNELS 32 MODEL.FPN.OUT_CHANNELS 32 MODEL.ROI_BOX_HEAD.FC_DIM 16
    MODEL.RPN.PRE_NMS_TOPK_TRAIN 50 MODEL.RPN.PRE_NMS_TOPK_TEST 50
""".split()  # noqa: SIM905


def _find_file(description, *relative_paths):
    """The package that is installed has the first path, and a source checkout the second."""
    for path in (_PACKAGE_DIRECTORY / relative_path for relative_path in relative_paths):
        if path.is_file():
            return path.resolve()
    pytest.fail(f"This installation of Detectron2 lacks {description}")


def find_stock_config(name):
    return _find_file(name, f"model_zoo/configs/{name}", f"../configs/{name}")


def find_stock_script(name):
    return _find_file(name, f"../tools/{name}")
