"""Rectification of the cells of a frame, and pixel helpers for inspection."""

from dataclasses import replace

import cv2
import numpy as np

from plate_det2.images import ThermalImage, inpaint_dead_pixels
from plate_det2.inspection.site.schema import CellRegion, Lens

_GRID_STEP = 4  # The mapping is smooth, so it is interpolated from a coarse grid.


class Rectifier:
    """Maps a frame to the crop of one cell, with the cell's first end on the left or at the top."""

    def __init__(self, cell: CellRegion, lens: Lens | None, crop_size: tuple[int, int]) -> None:
        self._lens = lens
        self._size = width, height = crop_size
        corners = np.array(cell.corners)
        clockwise = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
        self._to_ideal = cv2.getPerspectiveTransform(
            np.roll(clockwise, int(width > height), axis=0),
            (lens.undistort(corners) if lens else corners).astype(np.float32),
        )
        xs, ys = ((np.arange(-1, side // _GRID_STEP + 2) + 0.5) * _GRID_STEP for side in crop_size)
        grid = np.stack(np.meshgrid(xs, ys), axis=-1)
        self._coarse = self.to_frame(grid.reshape(-1, 2)).reshape(grid.shape).astype(np.float32)

    def to_frame(self, points: np.ndarray) -> np.ndarray:
        """Map (N, 2) points of the crop, whose outer corner is (0, 0), to the frame."""
        ideal = cv2.perspectiveTransform(points[None].astype(np.float64), self._to_ideal)[0]
        return self._lens.distort(ideal) if self._lens else ideal

    def get_polygon(self) -> np.ndarray:
        """Return (N, 2) boundary points in the frame, dense enough to follow the distortion."""
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * self._size
        sides = np.linspace(corners[:-1], corners[1:], 8, endpoint=False, axis=1)
        return self.to_frame(sides.reshape(-1, 2))

    def warp(self, frame: ThermalImage, matrix: np.ndarray) -> ThermalImage:
        """Return the crop, in the frame's units. `matrix` is `Registration.matrix`."""
        (width, height), step = self._size, _GRID_STEP
        fine = cv2.resize(cv2.transform(self._coarse, matrix), None, fx=step, fy=step)
        sources = fine[step : step + height, step : step + width]

        def resample(values: np.ndarray) -> np.ndarray:
            # Bilinear interpolation cannot overshoot, so it creates no false peak.
            return cv2.remap(values, sources, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)  # type: ignore[call-overload]

        saturated = None
        if frame.saturated is not None and frame.saturated.any():
            saturated = resample(frame.saturated.view(np.uint8)) > 0
        return replace(frame, pixels=resample(frame.pixels), saturated=saturated)


def correct_dead_pixels(image: ThermalImage) -> ThermalImage:
    """Inpaint dead pixels, which resampling would spread into small hot spots."""
    if image.kind.is_8_bit:
        return image
    pixels = inpaint_dead_pixels(image.pixels).astype(image.pixels.dtype, copy=False)
    return replace(image, pixels=pixels)


def to_grayscale(image: ThermalImage) -> np.ndarray:
    """Return (H, W) float32 in the image's units. False color keeps only its spatial structure."""
    pixels = image.pixels
    gray = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY) if pixels.ndim == 3 else pixels
    return gray.astype(np.float32, copy=False)


def get_box_slices(box: np.ndarray, size: tuple[int, int]) -> tuple[slice, slice]:
    """Return the rows and columns that an XYXY box touches in an image of `size`, never empty."""
    left, top = np.clip(np.floor(box[:2]), 0, np.subtract(size, 1)).astype(int)
    right, bottom = np.maximum(np.ceil(box[2:]).astype(int), (left + 1, top + 1))
    return slice(top, bottom), slice(left, right)
