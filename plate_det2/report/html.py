"""Rendering of the Jinja templates in `report/templates`."""

import base64
from pathlib import Path

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from plate_det2 import __version__
from plate_det2.utils.file_io import atomic_write


def encode_data_uri(image: np.ndarray, lossless: bool = False, quality: int = 85) -> str:
    """Encode an image for the `src` attribute of an `<img>`.

    Args:
        image: (H, W, 3) uint8 BGR.
        lossless: Encode as PNG, which suits charts, instead of JPEG.
        quality: The JPEG quality, from 0 to 100.
    """
    subtype, parameters = ("png", []) if lossless else ("jpeg", [cv2.IMWRITE_JPEG_QUALITY, quality])
    encoded = cv2.imencode(f".{subtype}", image, parameters)[1]
    return f"data:image/{subtype};base64,{base64.b64encode(encoded.tobytes()).decode()}"


def write_page(path: Path, template_name: str, **context: object) -> None:
    """Render a template to `path` atomically, as UTF-8. An HTML template escapes every value.

    HTML templates extend base.html and fill its blocks `title`, `style` and `body`. The
    `data_uri` filter embeds an image.
    """
    environment = Environment(
        loader=PackageLoader("plate_det2.report"),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["data_uri"] = encode_data_uri
    chunks = environment.get_template(template_name).generate(version=__version__, **context)
    with (
        atomic_write(path) as temp_path,
        temp_path.open("w", encoding="utf-8", errors="replace") as file,
    ):
        file.writelines(chunks)
