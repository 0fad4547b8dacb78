"""8-bit previews of thermal images, and the mapping between a preview and its original."""

import os
from pathlib import Path

import cv2
import numpy as np

from plate_det2.images.dead_pixels import inpaint_dead_pixels
from plate_det2.images.image import ImageKind, ThermalImage
from plate_det2.images.readers.registry import as_image
from plate_det2.images.writers import write_image, write_preview

PREVIEW_SUFFIX = ".preview.png"
# These are separate because labelme lists every image under the directory that it opens.
_ORIGINAL_DIRECTORY_NAME, _PREVIEW_DIRECTORY_NAME = "images", "previews"


def render_preview(
    image: ThermalImage | np.ndarray, value_range: tuple[float, float] | None = None
) -> np.ndarray:
    """Render an image as (H, W, 3) uint8 BGR. An 8-bit image keeps its values.

    Args:
        image: Counts and temperatures are drawn with the inferno palette.
        value_range: The values at the two limits of the palette. Defaults to the image's range.
    """
    image = as_image(image)
    if image.kind is ImageKind.COLOR:
        return image.pixels.copy()
    if image.kind is ImageKind.GRAY:
        return cv2.cvtColor(image.pixels, cv2.COLOR_GRAY2BGR)
    values = inpaint_dead_pixels(image.pixels)
    low, high = np.percentile(values, (0.5, 99.95)) if value_range is None else value_range
    return apply_palette(values, low, high)


def apply_palette(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map (H, W) finite values from `low` to `high` to the inferno palette, as uint8 BGR."""
    levels = np.clip((values - low) * (255 / ((high - low) or 1)), 0, 255)
    return cv2.applyColorMap(levels.round().astype(np.uint8), cv2.COLORMAP_INFERNO)


def get_paired_paths(directory: Path, file_name: str) -> tuple[Path, Path]:
    """Return the paths in `directory` of an original named `file_name` and of its preview."""
    return directory / _ORIGINAL_DIRECTORY_NAME / file_name, directory / _PREVIEW_DIRECTORY_NAME / (
        file_name + PREVIEW_SUFFIX
    )


def find_original_image(path: Path) -> Path | None:
    """Return the path of a preview's original, which may not exist, or None for any other file."""
    if not path.name.endswith(PREVIEW_SUFFIX):
        return None
    sibling_path = path.with_name(path.name.removesuffix(PREVIEW_SUFFIX))
    if sibling_path.exists():
        return sibling_path
    return Path(os.path.normpath(path.parent / ".." / _ORIGINAL_DIRECTORY_NAME / sibling_path.name))


def write_crop_with_preview(
    directory: Path,
    name: str,
    image: ThermalImage | np.ndarray,
    value_range: tuple[float, float] | None = None,
) -> Path:
    """Write a lossless crop to `directory/images`, and its preview to `directory/previews`.

    Importing `directory` maps the labels that were drawn on a preview to its crop.

    Args:
        directory: The output directory.
        name: A file name without a suffix.
        image: The crop.
        value_range: See `render_preview`. Use one range for all crops, so their colors compare.

    Returns:
        The path of the crop.
    """
    image = as_image(image)
    suffix = ".png" if image.pixels.dtype.kind == "u" else ".tiff"
    crop_path, preview_path = get_paired_paths(directory, name + suffix)
    write_image(crop_path, image)
    write_preview(preview_path, render_preview(image, value_range))
    return crop_path
