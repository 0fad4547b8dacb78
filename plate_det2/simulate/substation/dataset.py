"""A dataset of substation scenes with masks, for the power-equipment paper's classes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from plate_det2.datasets import Annotation
from plate_det2.simulate.common.dataset import Scene, write_dataset
from plate_det2.simulate.common.primitives import add_spot, generate_smooth_noise
from plate_det2.simulate.common.sensor import apply_sensor_model
from plate_det2.simulate.substation.background import (
    HEIGHT,
    SUPERSAMPLING,
    WIDTH,
    Canvas,
    draw_background,
)
from plate_det2.simulate.substation.devices import (
    DeviceShape,
    sample_circuit_breaker,
    sample_disconnecting_switch,
    sample_distractor,
)

DEVICE_SAMPLERS: dict[str, Callable[[Generator], DeviceShape]] = {
    "circuit_breaker": sample_circuit_breaker,
    "disconnecting_switch": sample_disconnecting_switch,
}
OVERHEATED_FRACTION = 0.15
MIN_VISIBLE_AREA = 60  # In pixels. A device with a smaller visible area is not annotated.


@dataclass(frozen=True)
class Pole:
    """One phase of a three-phase set, which is one annotation.

    Attributes:
        label: The class name, or None for a distractor.
        origin: The (x, y) position of the base, in image pixels.
        axes: (2, 2) matrix from the units of `shape` to image pixels.
        load_rise_kelvin: The rise of a healthy live part over the ambient.
    """

    label: str | None
    shape: DeviceShape
    origin: np.ndarray
    axes: np.ndarray
    load_rise_kelvin: float

    @property
    def height(self) -> float:
        """The height in image pixels."""
        return float(np.linalg.norm(self.axes[1]))

    def to_image_coords(self, points: np.ndarray | tuple[float, float]) -> np.ndarray:
        """Map (..., 2) points from the units of `shape` to image pixels."""
        return self.origin + np.asarray(points) @ self.axes


def simulate_substation(
    directory: Path | str, count: int = 600, seed: int = 0, image_type: str = "grey"
) -> None:
    """Write a simulated dataset with a mask for each pole of switchgear, split 10:1:1.

    Args:
        directory: A new or empty directory.
        count: The number of images.
        seed: The same seed gives the same files.
        image_type: "grey" for 8-bit PNG, or "radiometric" for 16-bit PNG in centikelvin.
    """
    write_dataset(
        directory,
        sample_substation_scene,
        stem="substation",
        class_names=list(DEVICE_SAMPLERS),
        split_weights=(10, 1, 1),
        count=count,
        seed=seed,
        image_type=image_type,
    )


def sample_substation_scene(rng: Generator) -> Scene:
    """Sample a scene. Its `extra` has the "ambient" in Celsius and the "hot_spots"."""
    canvas = draw_background(rng)
    poles = sorted(_sample_poles(rng), key=lambda pole: pole.height)  # Farthest first.
    for instance_id, pole in enumerate(poles, 1):
        _draw_pole(rng, canvas, pole, instance_id)
    kelvin: np.ndarray = cv2.resize(canvas.kelvin, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
    kelvin += 0.35 * generate_smooth_noise(rng, kelvin.shape, 12)

    annotations, hot_spots = [], []
    for instance_id, pole in enumerate(poles, 1):
        polygons = canvas.extract_polygons(instance_id) if pole.label else []
        if (
            pole.label
            and sum(cv2.contourArea(polygon.astype(np.float32)) for polygon in polygons)
            >= MIN_VISIBLE_AREA
        ):
            corners = np.concatenate(polygons)
            (left, top), (right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
            segmentation = [polygon.ravel().tolist() for polygon in polygons]
            annotations.append(Annotation(pole.label, (left, top, right, bottom), segmentation))
        if pole.shape.joints and rng.random() < OVERHEATED_FRACTION:
            x, y = pole.to_image_coords(
                pole.shape.joints[rng.integers(len(pole.shape.joints))]
            ).tolist()
            is_in_view = 0 <= x < WIDTH and 0 <= y < HEIGHT
            if (
                is_in_view
                and canvas.instance_ids[int(y * SUPERSAMPLING), int(x * SUPERSAMPLING)]
                == instance_id
            ):
                rise = float(np.exp(rng.uniform(np.log(3), np.log(60))))
                sigma = max(1.2, pole.height * rng.uniform(0.01, 0.028))
                add_spot(kelvin, (x, y), (sigma, sigma), rise)
                spot = {"x": round(x, 1), "y": round(y, 1), "rise": round(rise, 1)}
                hot_spots.append(spot | {"label": pole.label})

    ambient = round(rng.uniform(0, 35), 1)
    celsius = apply_sensor_model(rng, kelvin + ambient, rng.uniform(0.4, 1.0))
    extra = {"ambient": ambient, "hot_spots": hot_spots}
    return Scene(celsius, ambient - rng.uniform(18, 30), annotations, extra)


def _sample_poles(rng: Generator) -> list[Pole]:
    near_label, far_label = rng.choice(list(DEVICE_SAMPLERS), 2).tolist()
    roll = rng.normal(0, 0.04)
    poles = []
    if rng.random() < 0.95:
        poles += _sample_three_phases(rng, near_label, rng.uniform(105, 210), roll)
    if rng.random() < 0.5:
        poles += _sample_three_phases(rng, far_label, rng.uniform(55, 95), roll)
    for _ in range(rng.poisson(0.8)):
        poles += _sample_three_phases(rng, None, rng.uniform(45, 130), roll)
    return poles


def _sample_three_phases(
    rng: Generator, label: str | None, height: float, roll: float
) -> list[Pole]:
    """Sample three identical poles in a row that recedes from the camera."""
    shape = DEVICE_SAMPLERS[label](rng) if label else sample_distractor(rng)
    horizontal_scale = rng.uniform(0.55, 1) * rng.choice([-1, 1])  # Negative mirrors it.
    axes = np.array(
        [
            [horizontal_scale * np.cos(roll), horizontal_scale * np.sin(roll)],
            [np.sin(roll), -np.cos(roll)],
        ]
    )
    spacing = (
        max(shape.width * abs(horizontal_scale) * rng.uniform(0.75, 1.4), rng.uniform(0.28, 0.6))
        * height
    )
    step = np.array([min(spacing, 0.34 * WIDTH) * rng.choice([-1, 1]), 0])
    perspective_scale = rng.uniform(0.85, 1)
    step[1] = (1 - perspective_scale) * height * rng.uniform(-0.9, 0.4)
    max_offset = max(WIDTH / 2 - abs(step[0]) - 20, 20)
    base_y = rng.uniform(max(height + 15, 0.55 * HEIGHT), min(height + 0.55 * HEIGHT, HEIGHT))
    center = np.array([WIDTH / 2 + rng.uniform(-max_offset, max_offset), base_y])
    load_rise_kelvin = rng.uniform(4, 14)
    return [
        Pole(
            label,
            shape,
            center + phase * step,
            axes * height * perspective_scale**phase,
            load_rise_kelvin,
        )
        for phase in (-1, 0, 1)
    ]


def _draw_pole(rng: Generator, canvas: Canvas, pole: Pole, instance_id: int) -> None:
    load_rise_kelvin = pole.load_rise_kelvin + rng.normal(0, 0.2)
    for terminal in pole.shape.terminals:
        wire_end = np.sign(terminal[0] or -1) * rng.uniform(0.3, 1.5), rng.uniform(0.6, 2.5)
        canvas.draw_wire(
            pole.to_image_coords(terminal),
            pole.to_image_coords(wire_end),
            rng.uniform(3, 20),
            0.5 * load_rise_kelvin,
        )
    for part in pole.shape.support:
        canvas.fill_polygon(
            pole.to_image_coords(part.get_polygon()), part.rise_fraction * load_rise_kelvin
        )
    for part in pole.shape.parts:
        # At grazing angles a cylinder has a lower emissivity, and reflects the sky.
        canvas.fill_polygon(
            pole.to_image_coords(part.get_polygon()),
            0.75 * part.rise_fraction * load_rise_kelvin,
            instance_id,
        )
        core = replace(part, radius=0.55 * part.radius)
        canvas.fill_polygon(
            pole.to_image_coords(core.get_polygon()),
            part.rise_fraction * load_rise_kelvin,
            instance_id,
        )
