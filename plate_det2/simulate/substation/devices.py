"""Switchgear geometry, in units of the device height, with y upward from the base."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

Point = tuple[float, float]


@dataclass(frozen=True)
class Part:
    """A cylinder from `start` to `end`.

    Attributes:
        rise_fraction: Its rise over the ambient, as a fraction of `Pole.load_rise_kelvin`.
        shed_count: The number of insulator sheds (ribs). 0 gives a smooth cylinder.
    """

    start: Point
    end: Point
    radius: float
    rise_fraction: float
    shed_count: int = 0

    def get_polygon(self) -> np.ndarray:
        """Return the (N, 2) vertices of the silhouette."""
        start, end = np.array(self.start), np.array(self.end)
        axis = end - start
        normal = np.array([-axis[1], axis[0]]) / np.linalg.norm(axis)
        steps = np.linspace(0, 1, 2 * self.shed_count + 1 if self.shed_count else 2)[:, None]
        radii = np.full_like(steps, self.radius)
        if self.shed_count:
            radii[::2] *= 0.68
        centerline = start + steps * axis
        return np.concatenate([centerline + radii * normal, (centerline - radii * normal)[::-1]])


@dataclass(frozen=True)
class DeviceShape:
    """The geometry of one pole.

    Attributes:
        parts: The parts that its annotation covers.
        terminals: The attachment points of conductors.
        joints: The contacts that can overheat.
        support: The supporting steelwork, which is not annotated.
    """

    parts: list[Part]
    terminals: list[Point]
    joints: list[Point]
    support: list[Part]

    @property
    def width(self) -> float:
        """The horizontal extent of `parts`."""
        return float(np.ptp(np.concatenate([part.get_polygon() for part in self.parts])[:, 0]))


def _build_insulator(start: Point, end: Point, radius: float, rise_fraction: float) -> list[Part]:
    """Return a porcelain insulator and its two metal flanges."""
    origin, axis = np.array(start), np.subtract(end, start)
    length = float(np.linalg.norm(axis))
    flange = 0.025 * axis / length
    return [
        Part(start, end, radius, rise_fraction, shed_count=max(3, round(length / 0.032))),
        Part(start, tuple(origin + flange), 0.9 * radius, 0.8 * rise_fraction),
        Part(tuple(origin + axis - flange), end, 0.9 * radius, 1.25 * rise_fraction),
    ]


def _build_leg(x: float, radius: float = 0.025) -> Part:
    return Part((x, 0), (x, -0.8), radius, 0.15)


def sample_circuit_breaker(rng: Generator) -> DeviceShape:
    """Sample a live-tank pole: one vertical interrupter on a column, or two in a T or a Y."""
    radius = rng.uniform(0.038, 0.055)
    is_upright = rng.random() < 0.55
    column_height = rng.uniform(0.5, 0.6) if is_upright else rng.uniform(0.72, 0.85)
    parts = [
        *_build_insulator((0, 0.1), (0, column_height), radius, 0.5),
        Part((0, 0), (0, 0.11), radius * rng.uniform(1.3, 2.2), 0.55),
    ]
    if is_upright:
        parts += _build_insulator(
            (0, column_height), (0, 0.97), radius * rng.uniform(1.25, 1.6), 0.95
        )
        parts += [
            Part((0, 0.96), (0, 1), radius, 1.1),
            Part((0, column_height), (0.11, column_height), 0.014, 1),
        ]
        terminals = [(0.0, 0.985), (0.1, column_height)]
    else:
        half_span, arm_elevation = rng.uniform(0.25, 0.36), rng.choice([0, rng.uniform(0.1, 0.2)])
        terminals = [
            (-half_span, column_height + arm_elevation),
            (half_span, column_height + arm_elevation),
        ]
        for terminal in terminals:
            parts += _build_insulator((0, column_height), terminal, 1.15 * radius, 0.95)
        parts.append(Part((0, column_height - 0.06), (0, column_height + 0.06), 1.3 * radius, 0.9))
        terminals = [(0.96 * x, column_height + 0.96 * arm_elevation) for x, _ in terminals]
    return DeviceShape(parts, terminals, terminals, [_build_leg(0, 0.035)])


def sample_disconnecting_switch(rng: Generator) -> DeviceShape:
    """Sample a closed or open blade on two or three posts, which are vertical or form a V."""
    radius, top, half_span = (
        rng.uniform(0.032, 0.046),
        rng.uniform(0.5, 0.7),
        rng.uniform(0.25, 0.42),
    )
    kind = rng.choice(["two posts", "three posts", "vee"], p=(0.55, 0.25, 0.2))
    base_half_span = 0.09 if kind == "vee" else half_span
    parts = []
    for side in (-1, 0, 1) if kind == "three posts" else (-1, 1):
        parts += _build_insulator((side * base_half_span, 0), (side * half_span, top), radius, 0.5)
        parts.append(
            Part((side * half_span, top - 0.01), (side * half_span, top + 0.05), radius, 1)
        )
    blade_y, blade_radius = top + 0.03, rng.uniform(0.013, 0.022)
    terminals = [(-half_span, blade_y), (half_span, blade_y)]
    joints = list(terminals)
    if kind == "two posts" and rng.random() < 0.25:
        angle = rng.uniform(0.6, 1.3)
        tip = (
            -half_span + 1.7 * half_span * np.cos(angle),
            blade_y + 1.7 * half_span * np.sin(angle),
        )
        parts.append(Part(terminals[0], tip, blade_radius, 0.6))
        joints = []  # An open switch carries no current.
    else:
        parts.append(Part(terminals[0], terminals[1], blade_radius, 1))
        parts.append(Part((-0.04, blade_y), (0.04, blade_y), 1.7 * blade_radius, 1.1))
        joints.append((0, blade_y))
    beam = Part((-base_half_span - 0.08, -0.022), (base_half_span + 0.08, -0.022), 0.024, 0.2)
    return DeviceShape(
        parts,
        terminals,
        joints,
        [beam, _build_leg(-0.8 * base_half_span), _build_leg(0.8 * base_half_span)],
    )


def sample_distractor(rng: Generator) -> DeviceShape:
    """Sample an unannotated device: a post insulator, surge arrester or current transformer."""
    radius, top = rng.uniform(0.035, 0.06), rng.uniform(0.5, 0.8)
    parts = _build_insulator((0, 0), (0, top), radius, rng.uniform(0.4, 0.8))
    kind = rng.choice(["post", "arrester", "transformer"])
    if kind == "arrester":
        parts.append(Part((-0.13, top - 0.07), (0.13, top - 0.07), 0.009, 0.4))
    elif kind == "transformer":
        parts.append(Part((0, top), (0, top + 0.15), 2.3 * radius, rng.uniform(0.6, 1.3)))
    return DeviceShape(parts, [(0, top)], [(0, top - 0.01)], [_build_leg(0)])
