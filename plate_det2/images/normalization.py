"""Intensity normalization from an image's values to the 0-255 input range of a model.

The temperature rise determines the label, so all images have the same gain. The absolute level
varies with the weather and the sensor, so each image's median is subtracted.
"""

from collections.abc import Iterable
from typing import Self

import cv2
import numpy as np
from pydantic import ConfigDict, Field

from plate_det2.errors import InputError
from plate_det2.images.dead_pixels import inpaint_dead_pixels
from plate_det2.images.image import ImageKind, ThermalImage
from plate_det2.utils.parsing import StrictModel

_SAMPLED_PIXEL_COUNT = 4096
_COMPRESSION_KNEE = 64.0  # The excess over 0-255, in levels, at which the slope has halved.
# Out-of-distribution limits. A span is the range of values that maps to 0-255.
_MAX_DRIFT_KELVIN = 60.0
_MAX_DRIFT_SPANS = 8
_MAX_CONTRAST_RATIO = 10
# Above this ratio between the contrasts of the training images, contrast channels are added.
_MAX_SINGLE_CHANNEL_CONTRAST_RATIO = 4
_DETAIL_KERNEL_SIZE = (31, 31)
_CONTRAST_CHANNEL_RANGE = (-60, 400)
_MIN_CONTRAST_LEVELS = 1e-3


class IntensityNormalizer(StrictModel):
    """The statistics of a model's training images, and the normalization that they determine.

    Attributes:
        kind: The kind of the training images.
        level: The output value of an image's median.
        gain: Output levels per count or kelvin. With a gain, a gray model accepts temperatures.
        medians: The lowest and highest median of the training images, in their unit.
        contrasts: The lowest and highest difference between the 5th and 95th percentiles.
        accepts_gray: Whether a color model was also trained on gray images.
        has_contrast_channels: Whether `add_contrast_channels` is applied.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    kind: ImageKind
    level: float = 0.0
    gain: float | None = None
    medians: tuple[float, float] | None = None
    contrasts: tuple[float, float] | None = None
    accepts_gray: bool = Field(
        default=False, validation_alias="takes_grey", serialization_alias="takes_grey"
    )
    has_contrast_channels: bool = Field(
        default=False, validation_alias="adds_relief", serialization_alias="adds_relief"
    )

    @classmethod
    def fit(cls, images: Iterable[ThermalImage], grey_range: float | None = None) -> Self:
        """Estimate the normalization from the training images.

        Args:
            images: Consumed one at a time.
            grey_range: The kelvin from black to white, if the images are 8-bit gray.
        """
        example_names: dict[ImageKind, str] = {}
        statistics = []
        for image in images:
            example_names.setdefault(image.kind, image.display_name)
            extremes = (0, 0) if image.kind.is_8_bit else _compute_robust_range(image.pixels)
            statistics.append((*_compute_median_and_contrast(image.pixels), *extremes))
        kind = get_common_kind(example_names)
        if kind is ImageKind.COLOR:
            return cls(kind=kind, accepts_gray=ImageKind.GRAY in example_names)
        medians, contrasts, minima, maxima = np.array(statistics, dtype=float).T
        if kind is ImageKind.GRAY:
            gain = 255 / grey_range if grey_range else None
            return cls(kind=kind, level=float(np.median(medians)), gain=gain)
        # With a percentile, one image of a furnace does not reduce the contrast of all the others.
        span_below, span_above = np.percentile([medians - minima, maxima - medians], 80, axis=1).T
        gain = 255 / (float(span_below + span_above) or 255)
        low_contrast, high_contrast = np.percentile(contrasts, (10, 90))
        return cls(
            kind=kind,
            level=span_below * gain,
            gain=gain,
            medians=(medians.min(), medians.max()),
            contrasts=(contrasts.min(), contrasts.max()),
            has_contrast_channels=bool(
                high_contrast > _MAX_SINGLE_CHANNEL_CONTRAST_RATIO * low_contrast
            ),
        )

    def apply(self, image: ThermalImage) -> np.ndarray:
        """Normalize an image.

        Returns:
            (H, W), or (H, W, 3) for color or with contrast channels. An 8-bit image stays uint8,
            and any other becomes float32.

        Raises:
            InputError: The image is of another kind, or far from the training distribution.
        """
        levels = self._compute_levels(image)
        return add_contrast_channels(levels) if self.has_contrast_channels else levels

    def _compute_levels(self, image: ThermalImage) -> np.ndarray:
        if image.kind is self.kind and self.kind.is_8_bit:
            return image.pixels
        if image.kind is ImageKind.GRAY and self.accepts_gray:
            return cv2.cvtColor(image.pixels, cv2.COLOR_GRAY2BGR)
        emulates_gray = self.kind is ImageKind.GRAY and image.kind is ImageKind.CELSIUS
        if self.gain is None or not (image.kind is self.kind or emulates_gray):
            if self.gain is not None:
                image.check_decoded()
            raise InputError(self._format_kind_mismatch(image))

        median, contrast = _compute_median_and_contrast(image.pixels)
        self._check_in_distribution(image, median, contrast, span=255 / self.gain)
        levels = np.subtract(image.pixels, median, dtype=np.float32)
        levels *= self.gain
        levels += self.level
        if levels.min() >= 0 and levels.max() <= 255:  # False if any pixel is NaN.
            return levels
        levels = inpaint_dead_pixels(levels)
        return levels.clip(0, 255) if emulates_gray else _compress_outliers(levels)

    def _format_kind_mismatch(self, image: ThermalImage) -> str:
        remedy = "Give it images of that kind, or train a model on these."
        if image.kind is ImageKind.COUNTS and self.gain is not None:
            remedy = "State their unit, or their gain and offset."
        elif image.kind is ImageKind.CELSIUS and self.kind is ImageKind.COUNTS:
            remedy = "Use the same temperature scale for training as here."
        return (
            f"{image.display_name} holds {image.kind.description}, but the model was trained on "
            f"{self.kind.description}. {remedy}"
        )

    def _check_in_distribution(
        self, image: ThermalImage, median: float, contrast: float, span: float
    ) -> None:
        min_median, max_median = self.medians or (median, median)
        min_contrast, max_contrast = self.contrasts or (0, span)
        drift = max(min_median - median, median - max_median)
        max_drift = (
            _MAX_DRIFT_KELVIN if image.kind is ImageKind.CELSIUS else _MAX_DRIFT_SPANS * span
        )
        # Low contrast at a training level is a closed shutter. At another level it is another unit.
        has_low_contrast = 0 < contrast < min_contrast / _MAX_CONTRAST_RATIO
        if drift > max_drift or (drift > span / 2 and has_low_contrast):
            cause = f"its median is {median:.5g} (training: {min_median:.5g} to {max_median:.5g})"
        elif contrast > _MAX_CONTRAST_RATIO * max(max_contrast, span / 4):
            cause = f"its values spread over {contrast:.5g} (training: up to {max_contrast:.5g})"
        else:
            return
        raise InputError(
            f"{image.display_name} is far outside the model's training range: {cause}. "
            "Check that the camera and the unit are the same as in training."
        )


def add_contrast_channels(levels: np.ndarray) -> np.ndarray:
    """Add two channels in which a low-contrast scene is as distinct as a high-contrast one.

    Args:
        levels: (H, W) float32 normalized values.

    Returns:
        (H, W, 3): `levels`, their per-image contrast stretch, and their standardized high-pass.
    """
    median, peak = np.percentile(levels[::3, ::3], (50, 99.9)).tolist()
    stretched = 90 + (levels - median) * (150 / max(peak - median, _MIN_CONTRAST_LEVELS))
    detail = levels - cv2.blur(levels, _DETAIL_KERNEL_SIZE)
    detail = 128 + detail * (30 / max(float(detail.std()), _MIN_CONTRAST_LEVELS))
    return np.dstack(
        [levels, stretched.clip(*_CONTRAST_CHANNEL_RANGE), detail.clip(*_CONTRAST_CHANNEL_RANGE)]
    )


def get_common_kind(example_names: dict[ImageKind, str]) -> ImageKind:
    """Return the model kind for a mix of image kinds, each given with one file name for errors."""
    if not example_names:
        raise InputError("There are no images to train on.")
    if example_names.keys() == {ImageKind.GRAY, ImageKind.COLOR}:
        return ImageKind.COLOR
    if len(example_names) > 1:
        kinds = "; ".join(
            f"{kind.description}, such as {name}" for kind, name in example_names.items()
        )
        raise InputError(f"One model cannot be trained on mixed kinds of image: {kinds}.")
    return next(iter(example_names))


def _compute_median_and_contrast(pixels: np.ndarray) -> tuple[float, float]:
    # An odd stride does not alias with the sensor's columns.
    sample = pixels.ravel()[:: pixels.size // _SAMPLED_PIXEL_COUNT | 1]
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        sample = inpaint_dead_pixels(pixels).ravel()
    low, median, high = np.sort(sample)[(sample.size * np.array([0.05, 0.5, 0.95])).astype(int)]
    return float(median), float(high) - float(low)


def _compute_robust_range(pixels: np.ndarray) -> np.ndarray:
    # The median filter also removes dead rows, dead columns and small clusters.
    return np.percentile(cv2.medianBlur(inpaint_dead_pixels(pixels), 3), (0.5, 99.9))


def _compress_outliers(levels: np.ndarray) -> np.ndarray:
    """Compress the values outside 0-255 logarithmically, in place. Their order is preserved."""
    indices = np.flatnonzero((levels < 0) | (levels > 255))
    values = levels.flat[indices]
    clipped = values.clip(0, 255)
    excess = values - clipped
    levels.flat[indices] = clipped + np.sign(excess) * _COMPRESSION_KNEE * np.log1p(
        np.abs(excess) / _COMPRESSION_KNEE
    )
    return levels
