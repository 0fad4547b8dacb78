"""The HTML report of an inspection of power equipment."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import cv2

from plate_det2.errors import InputError
from plate_det2.images import read_visible_image
from plate_det2.inspection.equipment.limits import NORMAL, NOT_ASSESSED, EquipmentLimits
from plate_det2.inspection.results import CellRecord, CellResult, DeviceFinding, Inspection
from plate_det2.inspection.thumbnails import JPEG_QUALITY, MAX_SIDE_PIXELS, get_palette_colors
from plate_det2.report.html import encode_data_uri, write_page

logger = logging.getLogger(__name__)


def write_equipment_page(
    path: Path,
    inspection: Inspection,
    results: Mapping[str, CellResult],
    read_data_uri: Callable[[CellRecord], str],
) -> None:
    """Write a cover with the summary, a page for each exception, and an index of all images.

    Args:
        path: The HTML file.
        inspection: The findings, in the order of the report.
        results: The result of each image, by its name.
        read_data_uri: Returns the thumbnail of an image.
    """
    limits, defaults = inspection.limits.equipment, EquipmentLimits()
    write_page(
        path,
        "equipment.html",
        inspection=inspection,
        limits=limits,
        exceptions=[
            finding
            for finding in inspection.findings
            if isinstance(finding, DeviceFinding) and finding.severity in limits.severities
        ],
        results=results,
        read_data_uri=read_data_uri,
        read_photo_uri=_read_photo_uri,
        period=inspection.capture_period,
        palette=get_palette_colors(),
        severity_classes=_get_severity_classes(limits),
        has_default_bands=(limits.over_like, limits.over_ambient)
        == (defaults.over_like, defaults.over_ambient),
    )


def _read_photo_uri(record: CellRecord) -> str | None:
    """Return the embedded visible-light photo of an image as a data URI, if it has one."""
    try:
        photo = read_visible_image(record.image)
    except InputError as error:
        logger.warning("The report omits a visible-light photo: %s", error)
        return None
    if photo is None:
        return None
    if (scale := MAX_SIDE_PIXELS / max(photo.shape)) < 1:
        photo = cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return encode_data_uri(photo, quality=JPEG_QUALITY)


def _get_severity_classes(limits: EquipmentLimits) -> dict[str, str]:
    """Return the CSS class of each severity, from the highest to the lowest."""
    severities = enumerate(reversed(limits.severities))
    classes = {severity: f"priority-{min(index, 3) + 1}" for index, severity in severities}
    return classes | {NOT_ASSESSED: "unknown", NORMAL: "normal"}
