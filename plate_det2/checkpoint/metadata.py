"""The metadata that a model file stores. Reading it needs no torch and executes no code."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError
from safetensors import SafetensorError, safe_open

from plate_det2.errors import InputError
from plate_det2.images import IntensityNormalizer, TemperatureScale, ThermalImage
from plate_det2.structures.resize import ResizeSpec
from plate_det2.utils.stored_keys import reject_unknown_keys

FORMAT_VERSION = 2
METADATA_KEY = "plate_det2"

# The fields whose key in the file differs from their Python name.
STORED_KEYS = {
    "is_tall": "tall",
    "log_std": "spread",
    "median_rise_kelvin": "usual",
    "nms_iou_threshold": "verdict_iou",
    "normalizer": "scaling",
    "score_threshold": "threshold",
    "severity_prior": "grade_rises",
}


class StrictModel(BaseModel):
    """A stored record that rejects unknown keys. To rename a field, extend `STORED_KEYS`."""

    model_config = ConfigDict(
        extra="forbid",
        alias_generator=lambda name: STORED_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class StoredConfig(StrictModel):
    """A yacs config or a LazyConfig as plain JSON, without local paths."""

    style: Literal["yacs", "lazy"]
    values: dict[str, Any]


class FittedAnchors(StrictModel):
    """Anchors fitted to the training boxes.

    Attributes:
        is_tall: Whether most boxes are taller than they are wide.
        shapes: For each feature level, the [width, height] of each anchor in input pixels.
    """

    is_tall: bool
    shapes: list[list[list[float]]]


class SeverityPrior(StrictModel):
    """A log-normal distribution of the peak temperature rise for each severity.

    Attributes:
        median_rise_kelvin: The medians of F1, F2 and F3.
        log_std: The standard deviation of the logarithm of the rise, common to all three.
    """

    median_rise_kelvin: list[PositiveFloat] = Field(min_length=3, max_length=3)
    log_std: PositiveFloat


class TrainingRecord(StrictModel):
    """The size and duration of the run that produced a model."""

    images: int
    iterations: int
    seconds: float
    seed: int
    device: str


class ModelMetadata(StrictModel):
    """Everything that a model file stores besides its weights.

    Attributes:
        normalizer: Maps pixel values to the 8-bit range that the model was trained on.
        temperature_scale: The scale of the training images, and the default for new images.
        framing: How an image is resized and oriented.
        score_threshold: The minimum score of a reported detection.
        nms_iou_threshold: The IoU threshold of the final, class-agnostic NMS.
        fault_threshold: The minimum summed probability of F1, F2 and F3 for a faulty plate.
        metrics: Percentages on the validation images, which also selected the three thresholds.
        simulated_only: Whether all training images of this task were simulated.
    """

    format_version: int = FORMAT_VERSION
    config: StoredConfig
    class_names: list[str] = Field(min_length=1)
    normalizer: IntensityNormalizer
    temperature_scale: TemperatureScale | None = None
    framing: ResizeSpec
    has_masks: bool
    anchors: FittedAnchors | None = None
    score_threshold: float = 0.5
    nms_iou_threshold: float = 0.4
    fault_threshold: float | None = None
    severity_prior: SeverityPrior | None = None
    metrics: dict[str, float] = {}
    simulated_only: bool = False
    training: TrainingRecord | None = None

    def preprocess_image(self, image: ThermalImage) -> np.ndarray:
        """Normalize and resize `image` into the (H, W) or (H, W, 3) input of a backend."""
        return self.framing.get_transform(*image.size).apply_image(self.normalizer.apply(image))


def parse_metadata(text: str, path: Path) -> ModelMetadata:
    """Parse the JSON `text` of a model's metadata. `path` is used in error messages."""
    try:
        fields = json.loads(text)
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format_version {version} and comes from a newer plate-det2; "
                f"this version reads up to {FORMAT_VERSION}. Upgrade to open it."
            )
        return ModelMetadata.model_validate(fields)
    except ValidationError as error:
        error_types = {".".join(map(str, item["loc"])): item["type"] for item in error.errors()}
        extra_keys = [key for key, name in error_types.items() if name == "extra_forbidden"]
        reject_unknown_keys(extra_keys, (), f"The metadata of {path}")
        raise InputError(
            f"The metadata of {path} is damaged: missing or invalid {', '.join(error_types)}."
        ) from error
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(
            f"The metadata of {path} is damaged: expected a JSON object with a format_version."
        ) from error


def find_metadata(path: Path) -> ModelMetadata | None:
    """Return the metadata of a .safetensors file, or None if it contains only weights."""
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} is an export. This needs the .safetensors that it was made from.")
    try:
        with safe_open(path, "np") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a valid .safetensors file. Convert a .pth with: plate-det2 export"
        ) from error
    return None if text is None else parse_metadata(text, path)


def read_metadata(path: Path) -> ModelMetadata:
    """Return the metadata of a .safetensors file. Raise `InputError` if it has none."""
    if (metadata := find_metadata(path)) is None:
        raise InputError(f"{path} holds weights but no detector. Train from it with --weights.")
    return metadata
