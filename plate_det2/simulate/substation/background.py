"""A canvas for substation scenes, and the background clutter behind the switchgear."""

import cv2
import numpy as np
from numpy.random import Generator

from plate_det2.simulate.common.primitives import (
    blend,
    generate_smooth_noise,
    get_pixel_centers,
    ramp,
)

WIDTH, HEIGHT = 384, 288
SUPERSAMPLING = 2  # Canvas pixels per image pixel along each axis, for anti-aliasing.
SUBPIXEL_BITS = 4


def _to_fixed_point(points: np.ndarray) -> list[np.ndarray]:
    return [np.rint((points * SUPERSAMPLING - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)]


class Canvas:
    """A supersampled scene. Methods take (N, 2) points as (x, y) in image pixels.

    Attributes:
        kelvin: (H, W) float32 temperatures relative to the ambient.
        instance_ids: (H, W) uint8 id of the visible device, or 0 for the background.
    """

    def __init__(self, background: np.ndarray) -> None:
        self.kelvin = cv2.resize(background, None, fx=SUPERSAMPLING, fy=SUPERSAMPLING)
        self.instance_ids = np.zeros(self.kelvin.shape, np.uint8)

    def fill_polygon(self, polygon: np.ndarray, kelvin: float, instance_id: int = 0) -> None:
        """Draw an opaque polygon, which occludes the devices drawn before it."""
        points = _to_fixed_point(polygon)
        cv2.fillPoly(self.kelvin, points, float(kelvin), shift=SUBPIXEL_BITS)
        cv2.fillPoly(self.instance_ids, points, instance_id, shift=SUBPIXEL_BITS)

    def draw_polyline(self, points: np.ndarray, kelvin: float, thickness: int) -> None:
        """Draw a line, `thickness` canvas pixels wide, that leaves `instance_ids` unchanged."""
        path = _to_fixed_point(points)
        cv2.polylines(self.kelvin, path, False, float(kelvin), thickness, shift=SUBPIXEL_BITS)

    def draw_wire(self, start: np.ndarray, end: np.ndarray, sag: float, kelvin: float) -> None:
        """Draw a parabolic conductor whose midpoint hangs `sag` pixels below its chord."""
        steps = np.linspace(0, 1, 16)[:, None]
        self.draw_polyline(
            start + steps * (end - start) + 4 * steps * (1 - steps) * (0, sag), kelvin, 2
        )

    def extract_polygons(self, instance_id: int) -> list[np.ndarray]:
        """Return the (N, 2) polygons of the visible regions of a device."""
        mask = (self.instance_ids == instance_id).astype(np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        polygons = [cv2.approxPolyDP(contour, 0.9, True)[:, 0] for contour in contours]
        return [
            (polygon + 0.5) / SUPERSAMPLING
            for polygon in polygons
            if cv2.contourArea(polygon) > 4 * SUPERSAMPLING**2
        ]


def draw_background(rng: Generator) -> Canvas:
    """Return a canvas with a random sky, ground, buildings, steelwork and conductors."""
    canvas = Canvas(_sample_sky_and_ground(rng))
    for _ in range(rng.poisson(0.8)):
        _add_building(rng, canvas)
    for _ in range(rng.poisson(1.8)):
        _add_lattice(rng, canvas)
    for _ in range(rng.integers(0, 7)):
        left, right = rng.uniform(-40, 0.6 * HEIGHT, 2)
        endpoints = np.array([[0, left], [WIDTH, right]])
        canvas.draw_wire(endpoints[0], endpoints[1], rng.uniform(0, 30), rng.uniform(-3, 5))
    return canvas


def _sample_sky_and_ground(rng: Generator) -> np.ndarray:
    shape = (HEIGHT, WIDTH)
    y = get_pixel_centers(HEIGHT)[:, None]
    horizon = rng.uniform(0.45, 1.15) * HEIGHT
    sky_deficit_kelvin = rng.uniform(3, 26)  # From an overcast sky to a clear one.
    kelvin = -sky_deficit_kelvin * (1 - 0.5 * y / horizon) + rng.uniform(
        0, 0.15
    ) * sky_deficit_kelvin * generate_smooth_noise(rng, shape, 70)
    tree_line_y = horizon - rng.uniform(0, 45) * (
        generate_smooth_noise(rng, shape, 60) + 0.3 * generate_smooth_noise(rng, shape, 7)
    )
    blend(
        kelvin,
        rng.uniform(-3, 1) + 0.7 * generate_smooth_noise(rng, shape, 5),
        ramp(y - tree_line_y, 4),
    )
    ground = (
        rng.uniform(-3, 5)
        + generate_smooth_noise(rng, shape, 40)
        + 0.5 * generate_smooth_noise(rng, shape, 3)
    )
    blend(kelvin, ground, ramp(y - horizon, 3))
    return kelvin


def _add_building(rng: Generator, canvas: Canvas) -> None:
    """Draw a control house, or a warm transformer with cooling fins."""
    left, top = rng.uniform(-40, WIDTH), rng.uniform(0.4, 0.85) * HEIGHT
    right = left + rng.uniform(50, 150)
    is_transformer = rng.random() < 0.5
    kelvin = rng.uniform(8, 22) if is_transformer else rng.uniform(-2, 4)
    canvas.fill_polygon(
        np.array([[left, top], [right, top], [right, HEIGHT], [left, HEIGHT]]), kelvin
    )
    for x in np.arange(left + 4, right, rng.uniform(5, 9) if is_transformer else 30):
        canvas.draw_polyline(np.array([[x, top + 8], [x, HEIGHT]]), 0.6 * kelvin, 3)


def _add_lattice(rng: Generator, canvas: Canvas) -> None:
    """Draw a steel tower or a gantry beam."""
    width, kelvin = rng.uniform(8, 26), rng.uniform(-3, 4)
    positions = np.arange(rng.uniform(-60, 100), WIDTH + width, width)
    offsets = rng.uniform(0, WIDTH) + rng.uniform(-0.08, 0.08) * positions
    is_beam = rng.random() < 0.4
    if is_beam:
        offsets *= 0.4
    for offset, thickness in ((0, 3), (width, 3), (width * (np.arange(len(positions)) % 2), 2)):
        points = np.c_[offsets + offset, positions]
        canvas.draw_polyline(points[:, ::-1] if is_beam else points, kelvin, thickness)
