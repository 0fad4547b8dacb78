"""The temperature field of one horizontal cell with its inlet on the left."""

import numpy as np
from numpy.random import Generator

from plate_det2.datasets import Annotation
from plate_det2.simulate.cells.faults import Fault, create_annotation, render_faults
from plate_det2.simulate.cells.occlusion import SHAPE, add_cloth, add_end_cover
from plate_det2.simulate.cells.parameters import LENGTH, WIDTH, CellDesign, Port
from plate_det2.simulate.common.primitives import (
    add_spot,
    band,
    blend,
    gaussian,
    generate_smooth_noise,
    get_pixel_centers,
    ramp,
)

X, Y = get_pixel_centers(LENGTH), get_pixel_centers(WIDTH)


def draw_cell(
    rng: Generator,
    design: CellDesign,
    faults: list[Fault],
    blur: float,
    hidden: dict[str, int] | None = None,
) -> tuple[np.ndarray, list[Annotation]]:
    """Return the (WIDTH, LENGTH) Celsius before the camera's `blur`, and the annotations.

    `hidden` maps "In" or "Out" to the number of plates that a sheet over that end covers.
    """
    hidden = hidden or {}
    kelvin = _draw_tank(design)
    _add_plates(rng, design, kelvin)
    transmittance = add_cloth(rng, design, kelvin)
    _add_background(rng, design, kelvin)
    _add_hot_contacts(rng, design, kelvin)
    annotations = [create_annotation(design, fault) for fault in faults]
    for label, port in (("In", design.inlet), ("Out", design.outlet)):
        if label in hidden:
            add_end_cover(rng, design, kelvin, label == "In", hidden[label])
        else:
            annotations.append(Annotation(label, _add_port(port, kelvin)))
    if rng.random() < 0.35:
        transmittance *= _add_steam(rng, kelvin)
    kelvin += render_faults(rng, design, faults, transmittance, blur)
    return kelvin + design.base, annotations


def draw_emptied_cell(rng: Generator, design: CellDesign) -> np.ndarray:
    """Return the Celsius of a cell that has no plates and has cooled."""
    kelvin = _draw_tank(design) + 0.7 * generate_smooth_noise(rng, SHAPE, 50)
    kelvin -= rng.uniform(3, 10) * np.outer(band(Y, *design.rows, 4), band(X, 6, LENGTH - 6, 4))
    return kelvin + design.base


def draw_anodes_only(rng: Generator, design: CellDesign) -> np.ndarray:
    """Return the Celsius of a cell whose cathodes are out, and whose anodes still hang."""
    anodes = _sample_bar_profile(
        rng, design, np.arange(design.plates + 1) + 0.5, 0.8 * design.bar_width
    )
    contrast = design.bar_kelvin * (design.anode_contrast_ratio or 0.5)
    return draw_emptied_cell(rng, design) + np.outer(contrast * band(Y, *design.rows, 2), anodes)


def _draw_tank(design: CellDesign) -> np.ndarray:
    """Return the kelvin over `design.base` of the electrolyte, sides, busbars and walls."""
    top, bottom = design.rows
    sides = design.side_kelvin * (1 - band(Y, top, bottom, 2))
    for row, rise, side_width in zip(
        _get_busbar_rows(design), design.busbar_kelvin, design.sides, strict=True
    ):
        sides += rise * band(Y, row - 0.3 * side_width, row + 0.3 * side_width, 1.5)
    kelvin = np.repeat(sides[:, None], LENGTH, axis=1)
    blend(kelvin, design.end_kelvin, 1 - band(X, *design.span, 3))
    wall = design.wall_width
    inside = np.outer(band(Y, wall / 2, WIDTH - wall / 2), band(X, wall, LENGTH - wall))
    blend(kelvin, design.wall_kelvin, 1 - inside)
    return kelvin


def _get_busbar_rows(design: CellDesign) -> tuple[float, float]:
    return 0.65 * design.sides[0], WIDTH - 0.65 * design.sides[1]


def _sample_bar_profile(
    rng: Generator, design: CellDesign, numbers: np.ndarray, width: float
) -> np.ndarray:
    """Sample the profile of bars along the cell, with jitter in position and amplitude."""
    centers = design.margins[0] + design.pitch * (numbers - 0.5 + rng.normal(0, 0.02, len(numbers)))
    distances = np.abs(X - centers[:, None].astype(np.float32))
    bars = ramp(width * design.pitch / 2 - distances, design.bar_softness)
    return rng.normal(1, 0.07, len(numbers)).astype(np.float32) @ bars


def _add_plates(rng: Generator, design: CellDesign, kelvin: np.ndarray) -> None:
    cathodes = _sample_bar_profile(rng, design, np.arange(1, design.plates + 1), design.bar_width)
    anodes = _sample_bar_profile(
        rng, design, np.arange(design.plates + 1) + 0.5, 0.8 * design.bar_width
    )
    along = band(Y, *design.rows, 2) * (1 - rng.uniform(0, 0.3) * gaussian(Y, WIDTH / 2, 40))
    kelvin += np.outer(design.bar_kelvin * along, cathodes + design.anode_contrast_ratio * anodes)
    # Cathodes rest on one busbar and anodes on the other.
    columns, far = _get_busbar_rows(design)
    kelvin += np.outer(design.contact_kelvin * gaussian(Y, columns, 2.5), cathodes)
    if design.anode_contrast_ratio:
        kelvin += np.outer(design.contact_kelvin * gaussian(Y, far, 2.5), anodes)


def _add_background(rng: Generator, design: CellDesign, kelvin: np.ndarray) -> None:
    kelvin += rng.uniform(0.2, 1.3) * generate_smooth_noise(rng, SHAPE, rng.uniform(50, 130))
    kelvin += rng.uniform(0, 0.45) * generate_smooth_noise(rng, SHAPE, rng.uniform(5, 14))
    kelvin += rng.uniform(-1, 4) * (0.5 - X / LENGTH)
    # Distractors that are as warm as an F1, but several plates wide.
    for _ in range(rng.poisson(0.8)):
        center = (rng.uniform(*design.span), rng.uniform(*design.rows))
        sigma = (design.pitch * rng.uniform(1.5, 6), rng.uniform(20, 90))
        add_spot(kelvin, center, sigma, rng.uniform(3, 8))


def _add_hot_contacts(rng: Generator, design: CellDesign, kelvin: np.ndarray) -> None:
    """Add busbar distractors as hot as any fault: dirty contacts and heated sections."""
    for _ in range(rng.poisson(1.5)):
        x = design.get_plate_center(int(rng.integers(1, design.plates, endpoint=True)))
        row = _get_busbar_rows(design)[rng.integers(2)]
        sigma_x = rng.uniform(1.8, 5) if rng.random() < 0.75 else rng.uniform(8, 30)
        add_spot(kelvin, (x, row), (sigma_x, rng.uniform(2, 5)), rng.uniform(6, 30))


def _add_steam(rng: Generator, kelvin: np.ndarray) -> np.ndarray:
    """Add steam to `kelvin` in place, and return its transmittance from 0 to 1."""
    steam_density = generate_smooth_noise(
        rng, SHAPE, rng.uniform(35, 90)
    ) + 0.4 * generate_smooth_noise(rng, SHAPE, 16)
    opacity = rng.uniform(0.15, 0.55) * np.clip(0.6 * steam_density, 0, 1)
    blend(kelvin, rng.uniform(-3, 10), opacity)
    return 1 - opacity


def _add_port(port: Port, kelvin: np.ndarray) -> tuple[float, float, float, float]:
    (x, y), (width, height), power = port.center, port.size, port.squareness
    columns = slice(max(0, int(x - width)), int(x + width) + 1)
    across, along = np.abs(Y[:, None] - y) / (height / 2), np.abs(X[columns] - x) / (width / 2)
    radius = (across**power + along**power) ** (1 / power)
    shape = ramp(1 - radius, port.softness) * (1 - port.hollow * ramp(0.55 - radius, 0.3))
    if port.has_pipe:
        start, end = (0, y) if y < WIDTH / 2 else (y, WIDTH)
        pipe = np.outer(band(Y, start, end), band(X[columns], x - width / 7, x + width / 7))
        shape = np.maximum(shape, 0.35 * pipe)
    kelvin[:, columns] += port.kelvin * shape
    add_spot(kelvin, port.center, port.size, 0.08 * port.kelvin)
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
