"""A crane's camera over a row of cells: the projection from a floor plan to a frame.

As in OpenCV and the site file, the center of the first pixel is (0, 0).
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from plate_det2.inspection.site.schema import Lens
from plate_det2.simulate.cells.parameters import LENGTH, WIDTH

FLOOR_MARGIN = 160  # Pixels of floor around the cells on the plan.
FRAME_MARGIN = 30  # Pixels of frame around the cells, in addition to `max_offset`.


def _get_corners(left: float, top: float, width: float, height: float) -> np.ndarray:
    unit = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    return np.array([left, top]) - 0.5 + unit * (width, height)


@dataclass(frozen=True)
class FloorPlan:
    """An orthographic view of the floor, with `cells` horizontal cells `gap` pixels apart."""

    cells: int
    gap: int

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width, in pixels."""
        return self.cells * (
            WIDTH + self.gap
        ) - self.gap + 2 * FLOOR_MARGIN, LENGTH + 2 * FLOOR_MARGIN

    def compute_area(self, cell: int) -> tuple[slice, slice]:
        """Return the rows and columns of the cell with index `cell`."""
        top = FLOOR_MARGIN + cell * (WIDTH + self.gap)
        return slice(top, top + WIDTH), slice(FLOOR_MARGIN, FLOOR_MARGIN + LENGTH)

    def get_cell_corners(self, cell: int) -> np.ndarray:
        """Return the (4, 2) corners of the cell with index `cell`."""
        return _get_corners(FLOOR_MARGIN, self.compute_area(cell)[0].start, LENGTH, WIDTH)


class CraneCamera:
    """A lens and a mounting. The cells stay in the frame up to `max_offset` pixels of drift."""

    def __init__(
        self, rng: Generator, plan: FloorPlan, is_vertical: bool, max_offset: float
    ) -> None:
        self.scale = rng.uniform(0.85, 1)
        height, width = np.subtract(plan.shape, 2 * FLOOR_MARGIN)
        block = _get_corners(FLOOR_MARGIN, FLOOR_MARGIN, width, height)
        image = (block - block.mean(axis=0)) * self.scale
        image = image[:, ::-1] if is_vertical else image
        keystone = rng.uniform(-0.07, 0.07, 2) / np.abs(image).max(axis=0)
        image = image / (1 + image @ keystone)[:, None]
        image = image @ cv2.getRotationMatrix2D((0, 0), rng.uniform(-2, 2), 1)[:, :2]

        extent = np.ceil((np.ptp(image, axis=0) + 2 * (FRAME_MARGIN + max_offset)) / 32) * 32
        self.frame_size = int(extent[0]), int(extent[1])
        image += (extent - image.max(axis=0) - image.min(axis=0)) / 2
        self._to_ideal = cv2.getPerspectiveTransform(
            block.astype(np.float32), image.astype(np.float32)
        )
        self.lens = Lens(
            focal_length=round(max(extent) * rng.uniform(0.9, 1.3)),
            center=tuple(np.round(extent / 2 + rng.uniform(-8, 8, 2), 1)),
            k1=round(rng.uniform(-0.16, -0.05), 3),
        )
        self._plan_points = self._trace_pixels()
        self._pivot = tuple(block.mean(axis=0))

    def _trace_pixels(self) -> np.ndarray:
        """Return the (H, W, 2) plan coordinates of the pixels, interpolated from a coarse grid."""
        step, (width, height) = 8, self.frame_size
        xs, ys = (np.arange(-step, side + step, step) + (step - 1) / 2 for side in (width, height))
        grid = np.stack(np.meshgrid(xs, ys), axis=-1)
        ideal = self.lens.undistort(grid.reshape(-1, 2)).reshape(grid.shape)
        coarse = cv2.perspectiveTransform(ideal, np.linalg.inv(self._to_ideal))
        fine = cv2.resize(coarse.astype(np.float32), None, fx=step, fy=step)
        return np.ascontiguousarray(fine[step:-step, step:-step])

    def _get_motion_matrix(
        self, offset: tuple[float, float], degrees: float, zoom: float
    ) -> np.ndarray:
        motion: np.ndarray = cv2.getRotationMatrix2D(self._pivot, degrees, zoom)
        motion[:, 2] += offset
        return motion

    def project_points(
        self,
        points: np.ndarray,
        offset: tuple[float, float] = (0, 0),
        degrees: float = 0,
        zoom: float = 1,
    ) -> np.ndarray:
        """Map (N, 2) plan points to the frame, after a translation, rotation and zoom."""
        moved = cv2.transform(points[None], self._get_motion_matrix(offset, degrees, zoom))
        return self.lens.distort(cv2.perspectiveTransform(moved, self._to_ideal)[0])

    def render_frame(
        self,
        floor: np.ndarray,
        offset: tuple[float, float] = (0, 0),
        degrees: float = 0,
        zoom: float = 1,
    ) -> np.ndarray:
        """Warp `floor` into the frame, consistently with `project_points`."""
        inverse_motion = cv2.invertAffineTransform(self._get_motion_matrix(offset, degrees, zoom))
        xs, ys = cv2.split(cv2.transform(self._plan_points, inverse_motion))
        return cv2.remap(floor, xs, ys, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
