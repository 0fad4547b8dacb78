"""The findings of one image of equipment: its exceptions, and the temperatures of each device."""

import statistics
from dataclasses import dataclass, field

import cv2
import numpy as np

from plate_det2.images import ThermalImage
from plate_det2.inspection.equipment.ambient import check_ambient
from plate_det2.inspection.equipment.devices import (
    DeviceRegion,
    build_regions,
    compare_sections,
    find_spot_device,
    find_warmest_section,
)
from plate_det2.inspection.equipment.hot_spots import (
    MIN_PART_RISE_KELVIN,
    HotSpot,
    find_hot_spots,
    find_over_range_spots,
)
from plate_det2.inspection.equipment.limits import NORMAL, NOT_ASSESSED, EquipmentLimits
from plate_det2.inspection.equipment.scene import estimate_scene_levels, is_blank
from plate_det2.inspection.equipment.sun import find_sun, get_glare_mask, may_be_occluded_sun
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.results import DeviceFinding
from plate_det2.inspection.site.rectification import correct_dead_pixels, get_box_slices
from plate_det2.structures.detections import Detections

HOT_SPOT_LABEL = "hot spot"
# The values of the column `reference`.
SURROUNDINGS, SCENE, SIMILAR_DEVICES = "surroundings", "scene", "similar devices"
MAX_MISSING_PIXEL_FRACTION = 0.1
_MIN_BACKGROUND_EXCESS_KELVIN = 1.0
_DEFAULT_LIMITS = EquipmentLimits()
_NO_TEMPERATURES = Reason(ReasonCode.NO_TEMPERATURES, "the image holds no temperatures")
_SATURATED = Reason(ReasonCode.SATURATED, "the sensor saturated, so the true peak is higher")


@dataclass
class Assessment:
    """The result of `assess_image`.

    Attributes:
        image: The image with its dead pixels corrected, and the sun clipped to `max_celsius`.
        devices: One finding for each detection, in the same order.
        hot_spots: The exceptions that no finding in `devices` describes.
        max_celsius: The highest temperature, apart from the sun.
        failure_reasons: Why the absence of exceptions would not show healthy equipment.
        remarks: Other notes on the whole image.
    """

    image: ThermalImage
    devices: list[DeviceFinding]
    hot_spots: list[DeviceFinding] = field(default_factory=list)
    max_celsius: float | None = None
    failure_reasons: list[Reason] = field(default_factory=list)
    remarks: list[Reason] = field(default_factory=list)


def assess_devices(
    image: ThermalImage,
    detections: Detections,
    ambient: float | None = None,
    limits: EquipmentLimits | None = None,
) -> list[DeviceFinding]:
    """Return one finding for each detection, in the same order.

    `assess_image` documents the arguments, and also returns the heat outside the devices.
    """
    return assess_image(image, detections, ambient, limits).devices


def assess_image(
    image: ThermalImage,
    detections: Detections | None = None,
    ambient: float | None = None,
    limits: EquipmentLimits | None = None,
) -> Assessment:
    """Find and grade the exceptions of an image, and measure its devices.

    Args:
        image: Without temperatures, its devices are not assessed.
        detections: The devices, in the pixels of `image`. None without a model.
        ambient: The air temperature in Celsius.
        limits: By default, the NETA bands.

    Raises:
        InputError: If the scene contradicts `ambient`.
    """
    corrected = correct_dead_pixels(image)
    devices, regions = [], []
    if detections is not None:
        regions = build_regions(detections, image.size)
        devices = [
            _create_finding(image, str(label), float(score), box.tolist())
            for label, score, box in zip(
                detections.labels, detections.scores, detections.boxes, strict=True
            )
        ]
    for device, region in zip(devices, regions, strict=True):
        device.device = device.label
        if image.saturated is not None:
            device.saturated = bool(image.saturated[region.mask].any())
    assessment = Assessment(corrected, devices)
    if image.celsius is None:
        assessment.failure_reasons.append(_NO_TEMPERATURES)
        for device in devices:
            device.reasons.append(_NO_TEMPERATURES)
        return assessment

    if (missing_fraction := np.isnan(image.celsius).mean()) > MAX_MISSING_PIXEL_FRACTION:
        message = f"{missing_fraction:.0%} of the pixels have no temperature"
        assessment.failure_reasons.append(Reason(ReasonCode.PIXELS_MISSING, message))
    _Assessor(assessment, ambient, limits or _DEFAULT_LIMITS).fill_assessment(regions)
    return assessment


class _Assessor:
    """The steps of `assess_image` that need temperatures."""

    def __init__(
        self, assessment: Assessment, ambient: float | None, limits: EquipmentLimits
    ) -> None:
        self.assessment, self.ambient, self.limits = assessment, ambient, limits
        self.image, self.celsius = assessment.image, assessment.image.pixels
        self.levels = estimate_scene_levels(self.celsius, ambient)
        if ambient is not None:
            check_ambient(ambient, self.levels, self.image.display_name)
        # False where the heat belongs to no device: the sun's glare, or a hot background.
        self.is_valid = np.ones(self.celsius.shape, bool)
        self.saturated = self.image.saturated
        self.has_over_range_markers = False

    def fill_assessment(self, regions: list[DeviceRegion]) -> None:
        assessment, devices = self.assessment, self.assessment.devices
        spots = find_hot_spots(self.celsius, self.levels, self.limits.min_spot_rise)
        spots = self._add_saturated_spots(self._remove_sun(spots))
        assessment.max_celsius = round(float(self.celsius.max()), 1)
        if not spots and is_blank(self.celsius):
            message = "the image is uniform, as with a closed shutter or a lens cap"
            assessment.failure_reasons.append(Reason(ReasonCode.BLANK_FRAME, message))

        device_indices = [find_spot_device(spot, regions) for spot in spots]
        for spot, index in zip(spots, device_indices, strict=True):
            if index is None:
                self.is_valid[spot.slices] &= ~spot.mask
        for device, region in zip(devices, regions, strict=True):
            self._measure_device(device, region)
        for spot, index in zip(spots, device_indices, strict=True):
            self._record_spot(spot, None if index is None else devices[index])
        for device, region in zip(devices, regions, strict=True):
            device.rise_over_like_kelvin = _compute_peak_rise(device, region, devices, regions)
            if region.has_mask:
                self._compare_sections(device, region, regions)
        for finding in devices + assessment.hot_spots:
            self._classify_severity(finding)

    def _remove_sun(self, spots: list[HotSpot]) -> list[HotSpot]:
        if (sun := find_sun(self.celsius, self.levels, spots)) is None:
            return spots
        self.is_valid = ~get_glare_mask(self.celsius.shape, sun)
        np.minimum(self.celsius, self.celsius[self.is_valid].max(), out=self.celsius)
        if self.saturated is not None:
            self.saturated = self.saturated & self.is_valid
        message = f"the sun is in view at x={sun.peak_x}, y={sun.peak_y}, and is not a fault"
        self.assessment.remarks.append(Reason(ReasonCode.SUN_IN_VIEW, message))
        return [spot for spot in spots if self.is_valid[spot.peak_y, spot.peak_x]]

    def _add_saturated_spots(self, spots: list[HotSpot]) -> list[HotSpot]:
        if self.saturated is None or not self.saturated.any():
            return spots
        is_in_spot = np.zeros(self.celsius.shape, bool)
        for spot in spots:
            is_in_spot[spot.slices] |= spot.mask
        # An isolated saturated pixel outside every spot is stuck.
        counts = cv2.boxFilter(self.saturated.view(np.uint8), -1, (3, 3), normalize=False)
        self.saturated = saturated = self.saturated & ((counts > 1) | is_in_spot)
        if not saturated.any():
            return spots
        self.assessment.failure_reasons.append(_SATURATED)
        # Clipped pixels exceed all others. Pixels that do not are markers, such as +inf, whose
        # stored value says nothing about how far they are above the measurement range.
        unsaturated_max = self.celsius.max(where=~saturated, initial=-np.inf)
        self.has_over_range_markers = bool(self.celsius[saturated].max() <= unsaturated_max)
        if not self.has_over_range_markers:
            return spots
        return spots + find_over_range_spots(self.celsius, self.levels, saturated & ~is_in_spot)

    def _measure_device(self, device: DeviceFinding, region: DeviceRegion) -> None:
        ys, xs = np.nonzero(region.mask & self.is_valid)
        if not len(xs):
            message = "it cannot be separated from the heat around it"
            device.reasons.append(Reason(ReasonCode.HOTTER_BACKGROUND, message))
            return
        values = self.celsius[ys, xs]
        device.peak_x, device.peak_y = x, y = int(xs[values.argmax()]), int(ys[values.argmax()])
        device.peak_celsius = round(float(values.max()), 1)
        device.mean_celsius = round(float(values.mean()), 1)
        if self.saturated is not None:
            device.saturated = bool(self.saturated[ys, xs].any())
        neighborhood = get_box_slices(np.array([x - 1, y - 1, x + 2, y + 2]), self.image.size)
        if self.celsius[neighborhood].max() > values.max() + _MIN_BACKGROUND_EXCESS_KELVIN:
            message = "its peak touches something hotter, which may lie behind it"
            device.reasons.append(Reason(ReasonCode.HOTTER_BACKGROUND, message))

    def _record_spot(self, spot: HotSpot, device: DeviceFinding | None) -> None:
        """Describe the first spot on a device in that device's row, and any other in a new row."""
        if device and device.rise_kelvin is None:
            finding = device
            finding.reasons.clear()
        else:
            rise = max(0, spot.peak_celsius - spot.reference_celsius)
            score = rise / (rise + self.limits.min_spot_rise)
            finding = _create_finding(self.image, HOT_SPOT_LABEL, score, list(spot.box))
            finding.found_by, finding.device = "rules", device.label if device else ""
            finding.mean_celsius = round(float(self.celsius[spot.slices][spot.mask].mean()), 1)
            self.assessment.hot_spots.append(finding)
        finding.peak_x, finding.peak_y = spot.peak_x, spot.peak_y
        finding.peak_celsius = round(spot.peak_celsius, 1)
        if self.saturated is not None:
            finding.saturated = bool(self.saturated[spot.slices][spot.mask].any())
        reference = SURROUNDINGS if spot.reference_point else SCENE
        _set_reference(
            finding, spot.peak_celsius, reference, spot.reference_celsius, spot.reference_point
        )
        if device is None and self.assessment.devices:
            message = "it is not on a detected device"
            finding.reasons.append(Reason(ReasonCode.OUTSIDE_DEVICES, message))
        if device is None and may_be_occluded_sun(self.celsius, self.levels, spot):
            message = "it may be the sun behind a structure; confirm it from another position"
            finding.reasons.append(Reason(ReasonCode.POSSIBLE_SUN, message))

    def _compare_sections(
        self, device: DeviceFinding, region: DeviceRegion, regions: list[DeviceRegion]
    ) -> None:
        """Make `device` an exception if a whole section is warm, by more than any spot on it."""
        spot_rise = device.rise_kelvin or 0
        min_rise = max(self.limits.min_like_rise, spot_rise)
        pair = compare_sections(self.celsius, region, regions, self.is_valid)
        if pair and pair[0].celsius - pair[1].celsius >= min_rise:
            _set_reference(device, pair[0].celsius, SIMILAR_DEVICES, pair[1].celsius, pair[1].point)
            return
        if not (warmest := find_warmest_section(self.celsius, region, self.is_valid)):
            return

        # Peers at other distances do not correspond section by section, and the sky can make them
        # appear cold. So the device must exceed their warmest sections, and the scene as well.
        peer_sections = sorted(
            section
            for peer in regions
            if peer.has_mask and region.is_distinct_peer(peer)
            if (section := find_warmest_section(self.celsius, peer, self.is_valid))
        )
        baseline = self.levels.baseline_celsius
        reference = peer_sections[(len(peer_sections) - 1) // 2] if peer_sections else None
        surface = self.levels.surface_celsius
        if reference and warmest.celsius - reference.celsius >= min_rise:
            # A large device sets the scene's level itself.
            surface = estimate_scene_levels(
                np.where(region.mask, np.inf, self.celsius)
            ).surface_celsius
        if reference and warmest.celsius - max(reference.celsius, surface) >= min_rise:
            if reference.celsius < surface:
                _set_reference(device, warmest.celsius, SCENE, surface, None)
            else:
                _set_reference(
                    device, warmest.celsius, SIMILAR_DEVICES, reference.celsius, reference.point
                )
        elif warmest.celsius - baseline >= max(MIN_PART_RISE_KELVIN, spot_rise):
            # All phases are equally hot.
            _set_reference(device, warmest.celsius, SCENE, baseline, None)

    def _classify_severity(self, finding: DeviceFinding) -> None:
        if finding.peak_celsius is None:
            return
        if self.ambient is not None:
            finding.ambient_celsius = self.ambient
            finding.rise_over_ambient_kelvin = round(finding.peak_celsius - self.ambient, 1)
        severities = [NORMAL]
        if finding.rise_kelvin is not None:
            severities.append(self.limits.over_like.classify_rise(finding.rise_kelvin))
            if (rise := finding.rise_over_ambient_kelvin) is not None:
                severities.append(self.limits.over_ambient.classify_rise(rise))
        if finding.saturated:
            finding.reasons.append(_SATURATED)
            severities.append(NOT_ASSESSED)
            if self.has_over_range_markers and finding.rise_kelvin is not None:
                severities.append(self.limits.severities[-1])
        finding.severity = max(severities, key=self.limits.get_rank)


def _create_finding(
    image: ThermalImage, label: str, score: float, box: list[float]
) -> DeviceFinding:
    x1, y1, x2, y2 = (round(float(value), 1) for value in box)
    return DeviceFinding(
        image=str(image.path or ""),
        label=label,
        score=round(score, 3),
        severity=NOT_ASSESSED,
        captured_at=image.captured_at,
        emissivity=image.emissivity and round(image.emissivity, 3),
        x1=x1,
        y1=y1,
        x2=x2,
        y2=y2,
    )


def _set_reference(
    finding: DeviceFinding,
    measured_celsius: float,
    reference: str,
    reference_celsius: float,
    reference_point: tuple[int, int] | None,
) -> None:
    finding.reference, finding.reference_celsius = reference, round(reference_celsius, 1)
    # The difference of the rounded values, so that the printed numbers agree.
    finding.rise_kelvin = round(round(measured_celsius, 1) - finding.reference_celsius, 1)
    finding.reference_x, finding.reference_y = reference_point or (None, None)


def _compute_peak_rise(
    device: DeviceFinding,
    region: DeviceRegion,
    devices: list[DeviceFinding],
    regions: list[DeviceRegion],
) -> float | None:
    """Return the peak of `device` over the lower median of its peers' peaks."""
    peers = [
        (peer.peak_celsius, region.has_similar_size(peer_region))
        for peer, peer_region in zip(devices, regions, strict=True)
        if peer.peak_celsius is not None and region.is_distinct_peer(peer_region)
    ]
    peaks = [peak for peak, is_similar in peers if is_similar] or [peak for peak, _ in peers]
    if device.peak_celsius is None or not peaks:
        return None
    return round(device.peak_celsius - statistics.median_low(peaks), 1)
