"""One round of a tankhouse: radiometric frames, their site file and the ground truth."""

import json
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from plate_det2.errors import InputError
from plate_det2.images import ImageKind, ThermalImage, write_image
from plate_det2.simulate.cells.parameters import MARGINS, PLATES, Orientation, validate_ranges
from plate_det2.simulate.common.dataset import MAX_COUNT, parse_choice, validate_count_and_seed
from plate_det2.simulate.common.sensor import COUNTS_SCALE, to_counts
from plate_det2.simulate.tankhouse.conditions import Condition
from plate_det2.simulate.tankhouse.plant import Anomaly, Tankhouse
from plate_det2.utils.file_io import atomic_directory
from plate_det2.utils.logger import track_progress

MAX_CELLS_PER_FRAME = 12
ROUND_START = datetime(2024, 3, 4, 8)
FRAME_INTERVAL = timedelta(seconds=9)
CLIP_KELVIN = 12.0  # Over the base temperature of the plant.


def simulate_frames(
    directory: Path | str,
    count: int = 20,
    seed: int = 0,
    *,
    cells_per_frame: int = 6,
    mishaps: float = 0.25,
    unphotographed: int = 0,
    plates: tuple[int, int] = PLATES,
    margins: tuple[int, int] = MARGINS,
    orientation: str = "lying",
    anodes: bool | None = None,
    condition: str | None = None,
) -> None:
    """Write `frames/` with one frame of each view, `site.toml`, `reference.tiff` and `truth.json`.

    Args:
        directory: A new or empty directory.
        count: The number of photographed views.
        seed: The same seed gives the same files.
        cells_per_frame: The number of cells in each view.
        mishaps: The fraction of the frames that have an anomaly.
        unphotographed: The number of additional views in the site file, which have no frame.
        plates: The inclusive range of the cathode count.
        margins: The range of the distance from each end to the plates, in pixels of a crop.
        orientation: "lying" (horizontal) or "standing" (vertical).
        anodes: Whether anode bars are visible. By default, they are in every second cell.
        condition: A value of `Condition`, which applies to the whole round.
    """
    validate_count_and_seed(count, seed)
    validate_ranges(plates, margins)
    for parameter, value, min_value, max_value in (
        ("number of cells per frame", cells_per_frame, 1, MAX_CELLS_PER_FRAME),
        ("rate of mishaps", mishaps, 0, 1),
        ("number of unphotographed views", unphotographed, 0, MAX_COUNT),
    ):
        if not min_value <= value <= max_value:
            raise InputError(
                f"The {parameter} must be from {min_value} to {max_value}, got {value}."
            )
    if parse_choice(Orientation, orientation, "orientation") is Orientation.MIXED:
        raise InputError("Frames share one camera, so their orientation is lying or standing.")
    round_condition = parse_choice(Condition, condition, "condition") if condition else None

    rng = np.random.default_rng([seed, 0])
    plant = Tankhouse(rng, cells_per_frame, orientation == "standing", plates, margins, anodes)
    views = [f"V{number:03d}" for number in range(1, count + unphotographed + 1)]
    truth: list[dict[str, Any]] = []
    with atomic_directory(Path(directory)) as staging_directory:
        site_text = _format_site_file(plant, views, round_condition)
        (staging_directory / "site.toml").write_text(site_text, encoding="utf-8")
        reference = plant.capture_reference(rng)
        _write_frame(staging_directory / "reference.tiff", to_counts(reference), ROUND_START)
        first_pixels = None
        for number, view in enumerate(track_progress(views[:count], "Simulating frames"), 1):
            frame_rng = np.random.default_rng([seed, number])
            frame = plant.capture_frame(frame_rng, _get_anomaly(number, mishaps), round_condition)
            pixels = _encode_frame(frame.celsius, plant, number, round_condition)
            path = staging_directory / "frames" / f"{view}.tiff"
            captured_at = ROUND_START + number * FRAME_INTERVAL
            source = {"view": view, "image": path.name, "captured_at": captured_at.isoformat()}
            first_pixels = pixels if first_pixels is None else first_pixels
            if round_condition is Condition.FROZEN and number > 1:
                pixels = first_pixels
                for cell in frame.cells:
                    cell["status"] = "could not be inspected"
            elif round_condition is Condition.UNTIMED:
                healthy = to_counts(plant.capture_reference(frame_rng))
                _write_frame(path.with_stem(f"{view}_old"), healthy, None)
            elif round_condition is Condition.LATE_SHUTTER:
                shutter = to_counts(plant.capture_frame(frame_rng, Anomaly.SHUTTER).celsius)
                _write_frame(
                    path.with_stem(f"{view}_new"), shutter, captured_at + timedelta(days=1)
                )
                for cell in frame.cells:
                    cell["status"] = "faulty" if cell["faults"] else "could not be inspected"
            _write_frame(
                path, pixels, None if round_condition is Condition.UNTIMED else captured_at
            )
            truth += [
                {"cell": _format_cell_name(view, position)} | source | cell
                for position, cell in enumerate(frame.cells)
            ]
        truth += [
            {
                "cell": _format_cell_name(view, position),
                "view": view,
                "status": "not photographed",
                "faults": [],
            }
            for view in views[count:]
            for position in range(cells_per_frame)
        ]
        text = json.dumps({"simulated": True, "cells": truth}, indent=1)
        (staging_directory / "truth.json").write_text(text, encoding="utf-8")


def _get_anomaly(number: int, rate: float) -> Anomaly | None:
    """Space the anomalies evenly and cycle through them, so that a short round has every type."""
    before = int((number - 1) * rate)
    return list(Anomaly)[before % len(Anomaly)] if int(number * rate) > before else None


def _format_cell_name(view: str, position: int) -> str:
    return f"{view}-{position + 1}"


def _encode_frame(
    celsius: np.ndarray, plant: Tankhouse, number: int, condition: Condition | None
) -> np.ndarray:
    """Return the pixels that the camera delivers under `condition`."""
    if condition is Condition.MIRRORED:
        celsius = np.flip(celsius, axis=number % 2)
    elif condition is Condition.BLACK_HOT:
        celsius = 2 * plant.base - celsius
    elif condition is Condition.CLIPPED:
        celsius = np.minimum(celsius, plant.base + CLIP_KELVIN)
    elif condition is Condition.AUTO_RANGED:
        return np.rint((celsius - celsius.min()) * 255 / np.ptp(celsius)).astype(np.uint8)
    return to_counts(celsius)


def _write_frame(path: Path, pixels: np.ndarray, captured_at: datetime | None) -> None:
    kind = ImageKind.GRAY if pixels.dtype == np.uint8 else ImageKind.COUNTS
    write_image(path, ThermalImage(pixels, kind, captured_at=captured_at))


def _format_site_file(plant: Tankhouse, views: list[str], condition: Condition | None) -> str:
    cells = []
    for index, position in enumerate(plant.positions):
        plates = position.design.plates
        if condition is Condition.COUNT_OFF_BY_ONE:
            plates += 1 if index % 4 < 2 else -1
        elif condition is Condition.HALF_COUNT:
            plates //= 2
        elif condition is Condition.WRONG_INLET:
            position = replace(position, mirrored=not position.mirrored)
        corners = plant.camera.project_points(plant.plan.get_cell_corners(index))
        cells.append(
            {
                "name": _format_cell_name("{view}", index),
                "corners": corners.round(1).tolist(),
                "inlet": plant.get_inlet_side(position),
                "plates": plates,
            }
        )
    site = {
        "name": "Simulated tankhouse",
        "frame_size": plant.camera.frame_size,
        "temperature": COUNTS_SCALE.model_dump(exclude_defaults=True),
        "lens": plant.camera.lens.model_dump(exclude_defaults=True),
        "layouts": [{"reference": "reference.tiff", "views": views, "cells": cells}],
    }
    if condition is Condition.AUTO_RANGED:
        del site["temperature"]
    return tomlkit.dumps(site)
