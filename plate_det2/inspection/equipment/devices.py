"""The regions of detected devices, and the comparison of the same sections of similar ones."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from plate_det2.inspection.equipment.hot_spots import HotSpot
from plate_det2.inspection.site.rectification import get_box_slices
from plate_det2.structures.detections import Detections

# Devices of one class within this ratio in size are likely the phases of one circuit.
MAX_SIZE_RATIO = 1.5
# Detections that overlap by more than this fraction of the smaller one are the same device.
_MAX_OVERLAP_FRACTION = 0.5
# A predicted mask is accurate to about this fraction of the image's long side.
_MASK_TOLERANCE_FRACTION = 0.01
# Heat of which less than this fraction is on a device lies behind or beside it.
_MIN_SPOT_FRACTION = 0.5
SECTION_COUNT = 3
_MIN_SECTION_PIXELS = 8
_BORDER_PIXELS = 2


class Section(NamedTuple):
    """A third of a device's length: its median, an (x, y) pixel of that value, its pixel count."""

    celsius: float
    point: tuple[int, int]
    area: int


@dataclass(eq=False)
class DeviceRegion:
    """The pixels of one detection.

    Attributes:
        slices: The rows and columns of its box.
        mask: (H, W) bool. Without a predicted mask, it is the whole box.
    """

    label: str
    slices: tuple[slice, slice]
    mask: np.ndarray
    has_mask: bool

    @property
    def long_side(self) -> int:
        """The longer side of the box, in pixels."""
        return max(self.mask[self.slices].shape)

    @cached_property
    def dilated_mask(self) -> np.ndarray:
        """`mask`, enlarged by the tolerance of a predicted mask."""
        radius = max(2, round(_MASK_TOLERANCE_FRACTION * max(self.mask.shape)))
        kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
        return cv2.dilate(self.mask.view(np.uint8), kernel).view(bool)

    @property
    def is_truncated(self) -> bool:
        """Whether the box reaches the border of the image."""
        return any(
            axis.start < _BORDER_PIXELS or axis.stop > length - _BORDER_PIXELS
            for axis, length in zip(self.slices, self.mask.shape, strict=True)
        )

    def is_distinct_peer(self, other: "DeviceRegion") -> bool:
        """Return whether `other` is another device of the same class."""
        if other.label != self.label:
            return False
        overlap = np.count_nonzero(self.mask[self.slices] & other.mask[self.slices])
        min_area = min(np.count_nonzero(self.mask), np.count_nonzero(other.mask))
        return bool(overlap <= _MAX_OVERLAP_FRACTION * min_area)

    def has_similar_size(self, other: "DeviceRegion") -> bool:
        """Return whether the long sides are within `MAX_SIZE_RATIO` of each other."""
        return 1 / MAX_SIZE_RATIO <= other.long_side / self.long_side <= MAX_SIZE_RATIO


def build_regions(detections: Detections, size: tuple[int, int]) -> list[DeviceRegion]:
    """Return the region of each detection in an image of `size` (width, height)."""
    regions = []
    for index, (box, label) in enumerate(zip(detections.boxes, detections.labels, strict=True)):
        slices, mask = get_box_slices(box, size), np.zeros(size[::-1], bool)
        if detections.masks is not None:
            mask[slices] = detections.masks[index][slices]
        if not (has_mask := bool(mask[slices].any())):
            mask[slices] = True
        regions.append(DeviceRegion(str(label), slices, mask, has_mask))
    return regions


def find_spot_device(spot: HotSpot, regions: list[DeviceRegion]) -> int | None:
    """Return the index of the region that `spot` lies on, or None."""
    overlaps = {
        index: np.count_nonzero(region.mask[spot.slices][spot.mask])
        for index, region in enumerate(regions)
        if region.dilated_mask[spot.slices][spot.mask].mean() >= _MIN_SPOT_FRACTION
    }
    index = max(overlaps, key=lambda index: overlaps[index], default=None)
    return index if index is not None and overlaps[index] else None


def measure_sections(
    celsius: np.ndarray, region: DeviceRegion, is_valid: np.ndarray, axis: np.ndarray
) -> list[Section | None]:
    """Divide a device into `SECTION_COUNT` sections of equal length, and measure each.

    Args:
        celsius: (H, W) temperatures.
        region: The device.
        is_valid: (H, W) bool, False where the heat belongs to something else.
        axis: The (x, y) unit vector along which the sections are ordered.

    Returns:
        None for a section that is too thin to measure. Edge pixels mix with the background, and
        are left out.
    """
    mask = region.mask[region.slices].astype(np.uint8)
    core = cv2.erode(mask, np.ones((3, 3), np.uint8), borderValue=(0,)).view(bool)
    origin = region.slices[1].start, region.slices[0].start
    points = np.argwhere(core & is_valid[region.slices])[:, ::-1] + origin
    if not len(points):
        return [None] * SECTION_COUNT
    positions = points @ axis
    section_indices = ((positions - positions.min()) / (np.ptp(positions) + 1) * SECTION_COUNT) // 1
    sections: list[Section | None] = []
    for index in range(SECTION_COUNT):
        xs, ys = points[section_indices == index].T
        if len(xs) < _MIN_SECTION_PIXELS:
            sections.append(None)
            continue
        median_index = np.argsort(celsius[ys, xs])[len(xs) // 2]
        x, y = int(xs[median_index]), int(ys[median_index])
        sections.append(Section(float(celsius[y, x]), (x, y), len(xs)))
    return sections


def compute_main_axis(region: DeviceRegion) -> np.ndarray:
    """Return the (x, y) unit vector along the length of a device."""
    moments = cv2.moments(region.mask[region.slices].astype(np.uint8), binaryImage=True)
    angle = np.arctan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"]) / 2
    return np.array([np.cos(angle), np.sin(angle)])


def find_warmest_section(
    celsius: np.ndarray, region: DeviceRegion, is_valid: np.ndarray
) -> Section | None:
    """Return the warmest section of a device. See `measure_sections` for the arguments."""
    sections = measure_sections(celsius, region, is_valid, compute_main_axis(region))
    return max(filter(None, sections), default=None)


def compare_sections(
    celsius: np.ndarray, region: DeviceRegion, regions: list[DeviceRegion], is_valid: np.ndarray
) -> tuple[Section, Section] | None:
    """Find the section of `region` that most exceeds the same section of similar devices.

    The reference is the lower median of those devices, so that two hot phases are both measured
    against the third. See `measure_sections` for the arguments.

    Returns:
        The section and its reference, or None if no device is comparable.
    """
    axis = compute_main_axis(region)
    peer_sections = []
    for peer in regions:
        if peer.has_mask and region.is_distinct_peer(peer) and region.has_similar_size(peer):
            sections = measure_sections(celsius, peer, is_valid, axis)
            if region.is_truncated or peer.is_truncated:
                # The sections do not correspond, so compare with the peer's warmest.
                sections = [max(filter(None, sections), default=None)] * SECTION_COUNT
            peer_sections.append(sections)
    pairs = []
    for index, section in enumerate(measure_sections(celsius, region, is_valid, axis)):
        if section is None:
            continue
        # A much smaller section is another part, or is so thin that the sky makes it appear cold.
        references = sorted(
            reference
            for sections in peer_sections
            if (reference := sections[index]) and reference.area >= section.area / MAX_SIZE_RATIO**2
        )
        if references:
            pairs.append((section, references[(len(references) - 1) // 2]))
    return max(pairs, key=lambda pair: pair[0].celsius - pair[1].celsius, default=None)
