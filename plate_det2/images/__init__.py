"""Reading, normalization, writing and visualization of thermal images, without torch."""

from plate_det2.images.camera import CameraSettings
from plate_det2.images.dead_pixels import inpaint_dead_pixels
from plate_det2.images.discovery import find_images
from plate_det2.images.image import ImageKind, TemperatureScale, ThermalImage
from plate_det2.images.iteration import UnreadableImage, iter_images, try_read_image
from plate_det2.images.normalization import IntensityNormalizer
from plate_det2.images.previews import render_preview, write_crop_with_preview
from plate_det2.images.readers.registry import (
    as_image,
    read_image,
    read_image_size,
    read_visible_image,
)
from plate_det2.images.visualizer import draw_detections
from plate_det2.images.writers import write_image, write_preview

__all__ = [
    "CameraSettings",
    "ImageKind",
    "IntensityNormalizer",
    "TemperatureScale",
    "ThermalImage",
    "UnreadableImage",
    "as_image",
    "draw_detections",
    "find_images",
    "inpaint_dead_pixels",
    "iter_images",
    "read_image",
    "read_image_size",
    "read_visible_image",
    "render_preview",
    "try_read_image",
    "write_crop_with_preview",
    "write_image",
    "write_preview",
]
