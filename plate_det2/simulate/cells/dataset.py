"""A dataset of rectified single-cell crops, like the electrolyzer paper's."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

from plate_det2.datasets import Annotation
from plate_det2.simulate.cells.faults import HEALTHY_PROBABILITY, RISE_RANGES, sample_faults
from plate_det2.simulate.cells.parameters import (
    LENGTH,
    MARGINS,
    PLATES,
    WIDTH,
    Orientation,
    sample_design,
    validate_ranges,
)
from plate_det2.simulate.cells.scene import draw_cell
from plate_det2.simulate.common.dataset import Scene, parse_choice, write_dataset
from plate_det2.simulate.common.sensor import apply_sensor_model

CLASS_NAMES = (*RISE_RANGES, "In", "Out")


def simulate_cells(
    directory: Path | str,
    count: int = 1000,
    seed: int = 0,
    crowded: bool = False,
    image_type: str = "grey",
    *,
    plates: tuple[int, int] = PLATES,
    margins: tuple[int, int] = MARGINS,
    orientation: str = "lying",
    anodes: bool | None = None,
) -> None:
    """Write a dataset of simulated cells, split 64:16:20.

    Args:
        directory: A new or empty directory.
        count: The number of images.
        seed: The same seed gives the same files.
        crowded: Draw more adjacent faults, with overlapping boxes.
        image_type: "grey" for 8-bit PNG, or "radiometric" for 16-bit PNG in centikelvin.
        plates: The inclusive range of the cathode count.
        margins: The range of the distance from each end to the plates, in pixels.
        orientation: "lying" (horizontal), "standing" (vertical) or "mixed".
        anodes: Whether anode bars are visible. By default, they are in some cells.
    """
    validate_ranges(plates, margins)
    sample_scene = partial(
        sample_cell_scene,
        crowded=crowded,
        plates=plates,
        margins=margins,
        orientation=parse_choice(Orientation, orientation, "orientation"),
        anodes=anodes,
    )
    write_dataset(
        directory,
        sample_scene,
        stem="cell",
        class_names=CLASS_NAMES,
        split_weights=(64, 16, 20),
        count=count,
        seed=seed,
        image_type=image_type,
    )


def sample_cell_scene(
    rng: Generator,
    crowded: bool = False,
    plates: tuple[int, int] = PLATES,
    margins: tuple[int, int] = MARGINS,
    orientation: Orientation = Orientation.HORIZONTAL,
    anodes: bool | None = None,
) -> Scene:
    """Sample one cell. `simulate_cells` documents the arguments."""
    design = sample_design(rng, plates, margins, anodes)
    faults = [] if rng.random() < HEALTHY_PROBABILITY else sample_faults(rng, design, crowded)
    blur = rng.uniform(0.5, 1.4)
    celsius, annotations = draw_cell(rng, design, faults, blur)
    celsius = apply_sensor_model(rng, celsius, blur)

    mirrored, flip_vertical, sampled_is_vertical = (rng.random(3) < 0.5).tolist()
    is_vertical = sampled_is_vertical if orientation == "mixed" else orientation == "standing"
    celsius = celsius[:: -1 if flip_vertical else 1, :: -1 if mirrored else 1]
    sides = ("top", "bottom") if is_vertical else ("left", "right")
    return Scene(
        np.ascontiguousarray(celsius.T if is_vertical else celsius),
        black_celsius=design.base - rng.uniform(10, 26),
        annotations=[
            _orient_annotation(item, mirrored, flip_vertical, is_vertical) for item in annotations
        ],
        extra={
            "plates": design.plates,
            "inlet": sides[mirrored],
            "anodes": design.anode_contrast_ratio > 0,
        },
    )


def _orient_annotation(
    annotation: Annotation, mirrored: bool, flip_vertical: bool, is_vertical: bool
) -> Annotation:
    left, top, right, bottom = annotation.box
    if mirrored:
        left, right = LENGTH - right, LENGTH - left
    if flip_vertical:
        top, bottom = WIDTH - bottom, WIDTH - top
    box = (top, left, bottom, right) if is_vertical else (left, top, right, bottom)
    return replace(annotation, box=box)
