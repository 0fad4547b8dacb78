"""A tankhouse whose views share one layout, and the frames of its crane camera."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.random import Generator

from plate_det2.simulate.cells.faults import Fault, sample_faults
from plate_det2.simulate.cells.parameters import LENGTH, WIDTH, CellDesign, sample_design
from plate_det2.simulate.cells.scene import draw_cell, draw_emptied_cell
from plate_det2.simulate.common.primitives import (
    band,
    blend,
    generate_smooth_noise,
    get_pixel_centers,
)
from plate_det2.simulate.common.sensor import apply_sensor_model
from plate_det2.simulate.tankhouse.camera_model import FLOOR_MARGIN, CraneCamera, FloorPlan
from plate_det2.simulate.tankhouse.conditions import (
    Condition,
    apply_cell_condition,
    sample_condition_faults,
)

FAULT_PROBABILITY = 0.45
MAX_DRIFT_PIXELS = 3.0  # Always limited to under half a pitch.
MAX_DRIFT_DEGREES = 0.15
MAX_ROTATED_DEGREES, MAX_ROTATED_ZOOM = 3.0, 0.04
RESAMPLING_BLUR = 0.4  # The Gaussian sigma that is equivalent to bilinear interpolation.


class Anomaly(StrEnum):
    """A disturbance of one frame. The values are stored in truth.json."""

    HIDDEN_END = "hidden_end"
    PITCH_SHIFT = "pitch_shift"
    STEAM = "steam"
    EMPTIED = "emptied"
    SHUTTER = "shutter"


@dataclass(frozen=True)
class CellPosition:
    """The cell at one position of every view."""

    design: CellDesign
    mirrored: bool  # Whether the inlet is at the far end.


@dataclass(frozen=True)
class SimulatedFrame:
    """An (H, W) frame in Celsius, and its ground truth."""

    celsius: np.ndarray
    cells: list[dict[str, Any]]  # The ground truth of each cell.


class Tankhouse:
    """A simulated plant with `cells` cells in each view."""

    def __init__(
        self,
        rng: Generator,
        cells: int,
        is_vertical: bool,
        plates: tuple[int, int],
        margins: tuple[int, int],
        anodes: bool | None,
    ) -> None:
        self.is_vertical = is_vertical
        self.base = rng.uniform(38, 50)
        self.blur = rng.uniform(0.5, 1.0)
        self.plan = FloorPlan(cells, gap=int(rng.integers(8, 24)))
        # The designs vary more than in a real plant, so that one plant tests several.
        self.positions = [
            CellPosition(
                sample_design(
                    rng, plates, margins, position % 2 == 1 if anodes is None else anodes
                ),
                mirrored=bool(rng.random() < 0.5),
            )
            for position in range(cells)
        ]
        widest_pitch = max(position.design.pitch for position in self.positions)
        self.camera = CraneCamera(rng, self.plan, is_vertical, max_offset=widest_pitch)
        self.floor = self._draw_floor(rng)

    def get_inlet_side(self, position: CellPosition) -> str:
        """Return the side of the frame that the inlet of `position` is on."""
        return (("top", "bottom") if self.is_vertical else ("left", "right"))[position.mirrored]

    def _draw_floor(self, rng: Generator) -> np.ndarray:
        """Draw a walkway grating, and a pipe beyond each end of the cells."""
        y, x = (get_pixel_centers(side) for side in self.plan.shape)
        floor = (
            self.base - rng.uniform(12, 18) + 0.6 * generate_smooth_noise(rng, self.plan.shape, 25)
        )
        floor += 0.5 * np.sin(y / rng.uniform(1.5, 4))[:, None]
        for pipe in (
            FLOOR_MARGIN - rng.uniform(14, 26),
            FLOOR_MARGIN + LENGTH + rng.uniform(14, 26),
        ):
            floor += rng.uniform(3, 12) * band(x, pipe - 4, pipe + 4, 3)
        return floor

    def capture_reference(self, rng: Generator) -> np.ndarray:
        """Return a frame of healthy cells without drift."""
        floor = self.floor.copy()
        for index in range(len(self.positions)):
            self._add_cell(rng, floor, index, None, faulty=False)
        return apply_sensor_model(rng, self.camera.render_frame(floor), self.blur)

    def capture_frame(
        self, rng: Generator, anomaly: Anomaly | None, condition: Condition | None = None
    ) -> SimulatedFrame:
        """Return a frame with random faults and drift."""
        floor = self.floor + 0.8 * generate_smooth_noise(rng, self.plan.shape, 90)
        affected_index = int(rng.integers(len(self.positions)))
        cells = []
        for index in range(len(self.positions)):
            affected = index == affected_index or anomaly in (Anomaly.SHUTTER, Anomaly.PITCH_SHIFT)
            cell_anomaly = anomaly if affected else None
            has_condition = condition and condition.affects_cell(index, affected_index)
            faulty = rng.random() < FAULT_PROBABILITY
            cell_condition = condition if has_condition and not cell_anomaly else None
            cells.append(self._add_cell(rng, floor, index, cell_anomaly, faulty, cell_condition))
        if anomaly is Anomaly.STEAM:
            self._add_steam_plume(rng, floor, affected_index)
        if anomaly is Anomaly.SHUTTER:
            floor = self.base - 12 + 0.1 * generate_smooth_noise(rng, self.plan.shape, 300)

        pitch = self.positions[affected_index].design.pitch
        along, across = (rng.uniform(-1, 1, 2) * min(MAX_DRIFT_PIXELS, 0.35 * pitch)).tolist()
        if anomaly is Anomaly.PITCH_SHIFT:
            # The bars of that cell align as if there were no shift.
            along = pitch * rng.choice([-1, 1])
        degrees, zoom = rng.uniform(-MAX_DRIFT_DEGREES, MAX_DRIFT_DEGREES), 1.0
        if condition is Condition.ROTATED:
            degrees = rng.uniform(-MAX_ROTATED_DEGREES, MAX_ROTATED_DEGREES)
            zoom += rng.uniform(-MAX_ROTATED_ZOOM, MAX_ROTATED_ZOOM)
        elif condition is Condition.CELL_SHIFT:
            across += (WIDTH + self.plan.gap) * rng.choice([-1, 1])
        motion = (along, across), degrees, zoom
        for index, cell in enumerate(cells):
            corners = self.camera.project_points(self.plan.get_cell_corners(index), *motion)
            cell["corners"] = corners.round(2).tolist()
        sensor_offset = rng.normal(0, 1)
        celsius = apply_sensor_model(
            rng, self.camera.render_frame(floor, *motion) + sensor_offset, self.blur
        )
        return SimulatedFrame(celsius, cells)

    def _add_cell(
        self,
        rng: Generator,
        floor: np.ndarray,
        index: int,
        anomaly: Anomaly | None,
        faulty: bool,
        condition: Condition | None = None,
    ) -> dict[str, Any]:
        position = self.positions[index]
        # The row is never loaded at exactly the same position.
        row_offset = rng.uniform(-0.12, 0.12) * position.design.pitch
        margins = position.design.margins[0] + row_offset, position.design.margins[1] - row_offset
        design = replace(position.design, base=self.base + rng.normal(0, 1.5), margins=margins)
        hidden = {}
        if anomaly is Anomaly.HIDDEN_END:
            sides = (["In"], ["Out"], ["In", "Out"])[rng.integers(3)]
            hidden = {end: int(rng.integers(1, 4)) for end in sides}
        faults = sample_faults(rng, design) if faulty and anomaly is not Anomaly.EMPTIED else []
        first, last = 1 + hidden.get("In", 0), design.plates - hidden.get("Out", 0)
        faults = [fault for fault in faults if first <= fault.plate <= last]
        if condition:
            faults = sample_condition_faults(rng, design, faults, condition)

        if anomaly is Anomaly.EMPTIED:
            celsius = draw_emptied_cell(rng, design)
        else:
            blur = float(np.hypot(self.blur / self.camera.scale, RESAMPLING_BLUR))
            celsius, _ = draw_cell(rng, design, faults, blur, hidden)
        truth = _create_truth(design, faults, anomaly)
        truth |= {"inlet": self.get_inlet_side(position), "hidden": hidden}
        if condition:
            plates = apply_cell_condition(rng, design, celsius, condition)
            truth |= _create_condition_truth(truth, condition, plates)
        floor[self.plan.compute_area(index)] = celsius[:, ::-1] if position.mirrored else celsius
        return truth

    def _add_steam_plume(self, rng: Generator, floor: np.ndarray, index: int) -> None:
        rows, _ = self.plan.compute_area(index)
        y, x = (get_pixel_centers(side) for side in self.plan.shape)
        turbulence = generate_smooth_noise(rng, self.plan.shape, 45)
        plume = band(y[:, None] + 3 * turbulence, rows.start - 8, rows.start + WIDTH + 8, 12)
        plume *= band(x + 10 * turbulence, FLOOR_MARGIN - 25, FLOOR_MARGIN + LENGTH + 25, 30)
        blend(
            floor,
            self.base + 3 + 1.5 * generate_smooth_noise(rng, self.plan.shape, 60),
            0.995 * plume,
        )


def _create_truth(
    design: CellDesign, faults: list[Fault], anomaly: Anomaly | None
) -> dict[str, Any]:
    is_obscured = anomaly in (Anomaly.STEAM, Anomaly.EMPTIED, Anomaly.SHUTTER)
    return {
        "status": "could not be inspected" if is_obscured else "faulty" if faults else "healthy",
        "mishap": anomaly,
        "plates": design.plates,
        "anodes": design.anode_contrast_ratio > 0,
        "margins": [round(margin, 2) for margin in design.margins],
        "faults": [
            {"plate": fault.plate, "label": fault.label, "rise": round(fault.rise, 1)}
            for fault in ([] if is_obscured else faults)
        ],
    }


def _create_condition_truth(
    truth: dict[str, Any], condition: Condition, plates: list[int]
) -> dict[str, Any]:
    """Return the changes to the `truth` of a cell. `plates` are its cold or covered plates."""
    changes: dict[str, Any] = {"condition": condition}
    if condition in (Condition.HOT_CELL, Condition.COLD_PLATES):
        changes |= {"status": "faulty", "cold_plates": plates}
    elif condition in (Condition.COVERED, Condition.COVERED_END):
        faults = [fault for fault in truth["faults"] if fault["plate"] not in plates]
        status = "faulty" if faults else "partly inspected"
        changes |= {"status": status, "faults": faults, "covered_plates": plates}
    elif condition in (
        Condition.ANODES_ONLY,
        Condition.CELL_SHIFT,
        Condition.MIRRORED,
        Condition.BLACK_HOT,
    ):
        changes["status"] = "could not be inspected"
    return changes
