#!/usr/bin/env python
"""Train the `starter` weights, from which `plate-det2 train` starts by default.

The dataset mixes simulated cells, simulated substations and visible-light photos of substations
that are made to resemble infrared frames. MODEL_ZOO.md names the photos' source.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from plate_det2.datasets import Annotation, ImageRecord, load_dataset, write_coco
from plate_det2.images import write_image
from plate_det2.simulate import simulate_cells, simulate_substation
from plate_det2.structures.segmentation import box_to_polygon, segmentation_to_box

CONFIG = Path(__file__).with_name("starter_weights.yaml")
CANVAS_WIDTH, CANVAS_HEIGHT = 384, 288
# Simulated images use these seeds, which no benchmark or test does.
SIMULATION_SEED = 7000
MOSAIC_COUNTS = {"train": 4000, "val": 60}
PHOTO_FRACTION = 0.75
# In the photos, equipment is dark against the sky. In infrared, it is usually bright.
INVERSION_PROBABILITY = 0.7
MAX_DEGREES = 15

load_cached_dataset = cache(load_dataset)


def render_tile(
    record: ImageRecord, is_photo: bool, size: np.ndarray, origin: np.ndarray, random: Generator
) -> tuple[np.ndarray, list[Annotation]]:
    """Fit a rotated, degraded gray copy of an image into a (width, height) tile at `origin`."""
    pixels = np.asarray(cv2.imread(str(record.path), cv2.IMREAD_GRAYSCALE))
    source_size = np.array([record.width, record.height])
    degrees = random.uniform(-MAX_DEGREES, MAX_DEGREES) * random.integers(2)
    rotation = cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2]
    scale = (size / (np.abs(rotation) @ source_size)).min()
    linear = rotation * scale
    shift = (size - linear @ source_size) / 2

    blurred = cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), random.uniform(0.3, 1.0) / scale)
    # Labels count from a pixel's corner, and OpenCV from its center.
    matrix = np.column_stack([linear, shift + linear @ (0.5, 0.5) - 0.5])
    tile = (
        cv2.warpAffine(blurred, matrix, size.tolist(), borderValue=float(np.median(pixels))) / 255
    )
    if is_photo and random.random() < INVERSION_PROBABILITY:
        tile = 1 - tile
    contrast = random.uniform(0.4, 1.2) * 255
    tile = tile.clip(0, 1) ** np.exp(random.uniform(-0.5, 0.5)) * contrast
    tile += random.uniform(0, 1) * (255 - contrast) + random.normal(
        0, random.uniform(0, 3), tile.shape
    )

    annotations = []
    for annotation in record.annotations:
        polygons = [
            (np.reshape(polygon, (-1, 2)) @ linear.T + shift + origin).round(2).ravel().tolist()
            for polygon in annotation.segmentation or box_to_polygon(annotation.box)
        ]
        annotations.append(Annotation(annotation.label, segmentation_to_box(polygons), polygons))
    return tile.clip(0, 255).astype(np.uint8), annotations


def write_mosaic(
    photos: Sequence[ImageRecord], substations: Sequence[ImageRecord], path: Path, seed: int
) -> ImageRecord:
    """Write one tile, or 2x2 tiles of about the size of a handheld camera's frame."""
    random = np.random.default_rng(seed)
    tiles_per_side = int(random.integers(1, 3))
    size = np.array([CANVAS_WIDTH, CANVAS_HEIGHT]) // tiles_per_side
    canvas, annotations = np.zeros((CANVAS_HEIGHT, CANVAS_WIDTH), np.uint8), []
    for position in np.ndindex(tiles_per_side, tiles_per_side):
        is_photo = random.random() < PHOTO_FRACTION
        sources, (x, y) = photos if is_photo else substations, size * position
        record = sources[int(random.integers(len(sources)))]
        tile, tile_annotations = render_tile(record, is_photo, size, np.array([x, y]), random)
        canvas[y : y + size[1], x : x + size[0]] = tile
        annotations += tile_annotations
    write_image(path, canvas)
    return ImageRecord(path, CANVAS_WIDTH, CANVAS_HEIGHT, annotations)


def build_dataset(photo_directory: Path, work_directory: Path, size_factor: float) -> Path:
    """Write the training mix under `work_directory`, and return the dataset's directory."""
    output = work_directory / "mix"
    cell_options: list[dict[str, Any]] = [{}, {}, {"crowded": True}, {"plates": (26, 68)}]
    cell_directories = [work_directory / f"cells{index}" for index in range(len(cell_options))]
    substation_directories = [work_directory / f"substations{index}" for index in range(4)]
    with ProcessPoolExecutor() as pool:
        jobs = []
        for index, options in enumerate(cell_options):
            count, seed = round(500 * size_factor), SIMULATION_SEED + index
            jobs.append(
                pool.submit(simulate_cells, cell_directories[index], count, seed, **options)
            )
            count = round(250 * size_factor)
            jobs.append(
                pool.submit(simulate_substation, substation_directories[index], count, seed)
            )
        for job in jobs:
            job.result()

        splits = {}
        for split, mosaic_count in MOSAIC_COUNTS.items():
            (output / split).mkdir(parents=True)
            photos = load_records([photo_directory], split)
            write = partial(write_mosaic, photos, load_records(substation_directories, split))
            first_seed = MOSAIC_COUNTS["train"] * (split == "val")
            seeds = range(first_seed, first_seed + round(mosaic_count * size_factor))
            paths = [output / split / f"mosaic_{seed}.png" for seed in seeds]
            splits[split] = list(pool.map(write, paths, seeds, chunksize=100))
            for index, cell in enumerate(load_records(cell_directories, split)[: len(seeds) // 2]):
                path = cell.path.rename(output / split / f"cell_{index}.png")
                annotations = [
                    replace(annotation, segmentation=box_to_polygon(annotation.box), plate=None)
                    for annotation in cell.annotations
                ]
                splits[split].append(ImageRecord(path, cell.width, cell.height, annotations))
    labels = {item.label for records in splits.values() for r in records for item in r.annotations}
    for split, records in splits.items():
        # No image here is a real infrared one, so models that start from these weights and train
        # on simulated data must still be reported as simulated only.
        write_coco(output, split, records, sorted(labels), simulated=True)
    return output


def load_records(directories: Sequence[Path], split: str) -> list[ImageRecord]:
    """Return the datasets' `val` images, or for "train" all their other images."""
    return [
        record
        for directory in directories
        for name, records in load_cached_dataset(directory).splits.items()
        if (name == "val") == (split == "val")
        for record in records
    ]


def run_command(*arguments: object) -> None:
    """Run a plate-det2 command."""
    script = "from plate_det2.cli.app import main; main()"
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], check=True)


def main() -> None:
    """Build the dataset, train, and store the weights in float16."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="The substation photos, as a dataset.")
    parser.add_argument("output", type=Path, help="A new .safetensors file.")
    parser.add_argument("--weights", default="resnet18", help="The ImageNet ResNet-18.")
    parser.add_argument("--iterations", type=int, help=f"Overrides the schedule of {CONFIG.name}.")
    parser.add_argument("--size-factor", type=float, default=1.0, help="Scales the image counts.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        dataset = build_dataset(args.photos, Path(work_directory), args.size_factor)
        run_directory = Path(work_directory, "run")
        schedule = ["--iterations", args.iterations] if args.iterations else []
        options = ["--config", CONFIG, "--weights", args.weights, *schedule]
        run_command("train", dataset, "--output", run_directory, *options)
        run_command("export", run_directory, "--output", args.output, "--half")


if __name__ == "__main__":
    main()
