"""Measure hot-spot recall, false alarms and speed on real images of healthy equipment.

The dataset must hold temperatures and device masks. Joints are simulated: each is a Gaussian of
+10 to +40 K and 2 to 6 pixels at half maximum, centered on a random pixel of a random mask.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from tabulate import tabulate

from plate_det2.datasets import ImageRecord, decode_mask, load_dataset
from plate_det2.images import ThermalImage, write_image
from plate_det2.inspection import DeviceFinding, Inspector, Status, assess_image, inspect
from plate_det2.simulate.common.primitives import add_spot

RISE_RANGE_KELVIN, WIDTH_RANGE_PIXELS = (10, 40), (2, 6)
MAX_DISTANCE_PIXELS = 3
FWHM_PER_SIGMA = 2.355
SPEED_FRAME_SIZE, SPEED_FRAME_COUNT, SPEED_NOISE_KELVIN = (640, 512), 300, 0.05

Frame = tuple[ImageRecord, np.ndarray]


def write_frame(path: Path, celsius: np.ndarray) -> None:
    """Write (H, W) temperatures as a TIFF that states its unit."""
    write_image(path, ThermalImage.from_celsius(celsius))


def write_joint_frames(
    directory: Path, frames: Sequence[Frame], joints_per_frame: int
) -> dict[str, tuple[int, int]]:
    """Write copies of each labelled frame with one joint, and return each copy's joint as XY."""
    rng = np.random.default_rng(0)
    positions: dict[str, tuple[int, int]] = {}
    for record, celsius in frames:
        for _ in range(joints_per_frame if record.annotations else 0):
            annotation = record.annotations[rng.integers(len(record.annotations))]
            assert annotation.segmentation, f"{record.path} has an annotation without a mask"
            mask = decode_mask(annotation.segmentation, record.height, record.width)
            mask_pixels = np.argwhere(mask)
            y, x = mask_pixels[rng.choice(len(mask_pixels))].tolist()
            sigma = rng.uniform(*WIDTH_RANGE_PIXELS) / FWHM_PER_SIGMA
            altered = celsius.copy()
            add_spot(altered, (x + 0.5, y + 0.5), (sigma, sigma), rng.uniform(*RISE_RANGE_KELVIN))
            name = f"{len(positions):05d}"
            write_frame(directory / f"{name}.tiff", altered)
            positions[name] = x, y
    return positions


def measure_accuracy(
    model: str, directory: Path, joint_positions: dict[str, tuple[int, int]]
) -> list[str]:
    """Return the table row of `model` on the frames under `directory`."""
    inspector = Inspector(model)
    joints, unaltered = (
        inspector.summarize_frames(inspector.inspect_frames(directory / name))
        for name in ("joints", "unaltered")
    )
    located_names = {
        row.cell
        for row in joints.findings
        if isinstance(row, DeviceFinding)
        and row.severity in inspector.limits.equipment.severities
        and np.hypot(*np.array([row.peak_x, row.peak_y]) - joint_positions[row.cell])
        <= MAX_DISTANCE_PIXELS
    }
    counts = [
        (len(located_names), len(joint_positions)),
        (unaltered.status_counts[Status.FAULTY], len(unaltered.cells)),
        (unaltered.status_counts[Status.NOT_INSPECTED], len(unaltered.cells)),
    ]
    return [Path(model).name, *(f"{n} of {total} ({n / total:.1%})" for n, total in counts)]


def print_speed(directory: Path, frames: Sequence[Frame]) -> None:
    """Print the frame rate of `rules` on `frames`, enlarged and with new sensor noise."""
    rng = np.random.default_rng(0)
    cpu_seconds = 0.0
    for index in range(SPEED_FRAME_COUNT):
        celsius: np.ndarray = cv2.resize(frames[index % len(frames)][1], SPEED_FRAME_SIZE)
        celsius += SPEED_NOISE_KELVIN * rng.standard_normal(celsius.shape, np.float32)
        image = ThermalImage.from_celsius(celsius)
        write_image(directory / f"speed/{index}.tiff", image)
        start_time = time.process_time()
        assess_image(image)
        cpu_seconds += time.process_time() - start_time
    print(f"In memory: {SPEED_FRAME_COUNT / cpu_seconds:.0f} frames per CPU second")
    start_time = time.perf_counter()
    inspect("rules", directory / "speed", directory / "out")
    seconds = time.perf_counter() - start_time
    print(f"With decoding and the report: {SPEED_FRAME_COUNT / seconds:.0f} frames/s")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", help="Models to measure in addition to rules.")
    parser.add_argument("--split", default="test")
    parser.add_argument("--joints-per-frame", type=int, default=10)
    parser.add_argument("--speed", action="store_true", help="Measure speed instead of accuracy.")
    arguments = parser.parse_args()
    dataset = load_dataset(arguments.data)
    frames = []
    for record in dataset.splits[arguments.split]:
        if (celsius := dataset.read(record).celsius) is None:
            parser.error(f"{record.path} holds no temperatures")
        frames.append((record, celsius))

    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        if arguments.speed:
            print_speed(directory, frames)
            return
        for index, (_, celsius) in enumerate(frames):
            write_frame(directory / f"unaltered/{index}.tiff", celsius)
        positions = write_joint_frames(directory / "joints", frames, arguments.joints_per_frame)
        rows = [
            measure_accuracy(name, directory, positions) for name in ("rules", *arguments.models)
        ]
    headers = ["Model", "Simulated joints located", "Unaltered frames faulty", "Not inspected"]
    print(tabulate(rows, headers, tablefmt="github"))


if __name__ == "__main__":
    main()
