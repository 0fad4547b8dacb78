"""Writing simulated scenes as a dataset in the project's layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from plate_det2.datasets import Annotation, ImageRecord, write_coco
from plate_det2.errors import InputError
from plate_det2.images import write_image
from plate_det2.simulate.common.sensor import (
    COUNTS_SCALE,
    GRAY_RANGE,
    ImageType,
    to_counts,
    to_gray,
)
from plate_det2.utils.file_io import atomic_directory
from plate_det2.utils.logger import track_progress

MAX_COUNT = 100_000


@dataclass
class Scene:
    """A simulated (H, W) temperature field, its annotations and its COCO image attributes."""

    celsius: np.ndarray
    black_celsius: float  # The temperature of gray level 0 in an 8-bit image.
    annotations: list[Annotation]
    extra: dict[str, Any] = field(default_factory=dict)


def parse_choice[Choice: StrEnum](choices: type[Choice], value: str, parameter: str) -> Choice:
    """Convert `value` to a member of `choices`, or raise `InputError` naming `parameter`."""
    try:
        return choices(value)
    except ValueError:
        raise InputError(
            f"The {parameter} must be one of {', '.join(choices)}, got {value!r}."
        ) from None


def validate_count_and_seed(count: int, seed: int, min_value: int = 1) -> None:
    """Raise `InputError` if `count` or `seed` is out of range."""
    if not min_value <= count <= MAX_COUNT:
        raise InputError(f"The count must be from {min_value} to {MAX_COUNT:,}, got {count}.")
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, got {seed}.")


def compute_split_sizes(count: int, split_weights: tuple[int, int, int]) -> dict[str, int]:
    """Divide `count` among train, val and test. Val and test get at least one image each."""
    val, test = (max(1, round(count * rate / sum(split_weights))) for rate in split_weights[1:])
    return {"train": count - val - test, "val": val, "test": test}


def write_dataset(
    directory: Path | str,
    sample_scene: Callable[[Generator], Scene],
    *,
    stem: str,
    class_names: Sequence[str],
    split_weights: tuple[int, int, int],
    count: int,
    seed: int,
    image_type: str,
) -> None:
    """Write `count` scenes, split by `split_weights`. Each depends only on `seed` and its index."""
    validate_count_and_seed(count, seed, min_value=3)
    is_gray = parse_choice(ImageType, image_type, "image type") is ImageType.GRAY
    first_index = 0
    with atomic_directory(Path(directory)) as staging_directory:
        for split, split_size in compute_split_sizes(count, split_weights).items():
            (staging_directory / split).mkdir()
            images = []
            for index in track_progress(
                range(first_index, first_index + split_size), f"Simulating {split}"
            ):
                scene = sample_scene(np.random.default_rng([seed, index]))
                pixels = (
                    to_gray(scene.celsius, scene.black_celsius)
                    if is_gray
                    else to_counts(scene.celsius)
                )
                path = staging_directory / split / f"{stem}_{index:05d}.png"
                write_image(path, pixels)
                height, width = pixels.shape
                images.append(ImageRecord(path, width, height, scene.annotations, scene.extra))
            write_coco(
                staging_directory,
                split,
                images,
                list(class_names),
                simulated=True,
                grey_range=GRAY_RANGE if is_gray else None,
                temperature_scale=None if is_gray else COUNTS_SCALE,
            )
            first_index += split_size
