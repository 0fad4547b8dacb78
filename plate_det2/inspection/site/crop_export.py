"""The `cut` command: crops for labeling, and previews for checking the site file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from plate_det2.errors import InputError
from plate_det2.images import (
    ImageKind,
    draw_detections,
    find_images,
    render_preview,
    write_crop_with_preview,
    write_preview,
)
from plate_det2.inspection.site.schema import Site, load_site
from plate_det2.inspection.site.views import CellExtractor, ExtractedFrame
from plate_det2.utils.file_io import NameAllocator, atomic_directory
from plate_det2.utils.logger import track_progress

# Previews share one range, centered on each crop's median as the model's input is.
KELVIN_BELOW, KELVIN_ABOVE = 15, 35
REGION_COLOR, INLET_COLOR = (90, 255, 90), (255, 200, 60)


@dataclass
class CropSummary:
    """The crop count, the paths of the region previews, and a message for each skipped frame."""

    crops: int = 0
    outlines: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def cut(
    images: str | Path | Iterable[str | Path],
    site: Site | str | Path,
    output: str | Path,
    value_range: tuple[float, float] | None = None,
) -> CropSummary:
    """Write the crops to `images/` and `previews/`, and the cell regions to `outlines/`.

    Args:
        images: Frames, or directories of them.
        site: The site file.
        output: A new or empty directory.
        value_range: The limits of the previews' palette, in Celsius or counts.
    """
    if value_range and not value_range[0] < value_range[1]:
        raise InputError(f"Expected LOW < HIGH for --range, got {value_range}.")
    extractor, result = CellExtractor(load_site(site)), CropSummary()
    names = NameAllocator()
    drawn_layouts: set[int] = set()
    span = None
    with atomic_directory(Path(output)) as staging_directory:
        for path in track_progress(extractor.exclude_references(find_images(images)), "Cutting"):
            try:
                frame = extractor.extract_frame(path, extractor.get_view(path))
            except InputError as error:
                result.problems.append(str(error))
                continue
            if frame.is_blank:
                result.problems.append(f"{path}: the frame is blank")
                continue
            if frame.registration.failure or id(frame.view.layout) not in drawn_layouts:
                result.outlines.append(Path("outlines", _allocate_name(path.stem, names) + ".png"))
                write_preview(staging_directory / result.outlines[-1], draw_cell_regions(frame))
            if frame.registration.failure:
                result.problems.append(f"{path}: {frame.registration.failure.message}")
                continue
            drawn_layouts.add(id(frame.view.layout))
            below, above = span = span or _get_palette_span(frame)
            for name, crop in zip(frame.view.cell_names, frame.crops, strict=True):
                median = float(np.median(crop.pixels[::4, ::4]))
                limits = value_range or (median - below, median + above)
                write_crop_with_preview(
                    staging_directory, _allocate_name(f"{path.stem}_{name}", names), crop, limits
                )
                result.crops += 1
        if not result.outlines:
            raise InputError(
                f"No frame could be cut. {(result.problems or ['None was given.'])[0]}"
            )
    result.outlines = [Path(output, path) for path in result.outlines]
    return result


def _get_palette_span(frame: ExtractedFrame) -> tuple[float, float]:
    """Return the palette's extent below and above the median, in the units of `frame`."""
    if frame.image.kind is ImageKind.CELSIUS:
        return KELVIN_BELOW, KELVIN_ABOVE
    low, high = np.quantile(frame.image.pixels, (0.02, 0.98))
    return 0.6 * float(high - low), 1.4 * float(high - low)


def _allocate_name(name: str, names: NameAllocator) -> str:
    """Return an unused file stem that is valid on every operating system."""
    stem = re.sub(r"[^\w.-]+", "_", name).strip(".")[:100]
    return names.allocate(f"{stem}.png").removesuffix(".png")


def draw_cell_regions(frame: ExtractedFrame) -> np.ndarray:
    """Return a BGR preview with the region and name of each cell, and a blue line at its inlet."""
    preview = render_preview(frame.image)
    centers = []
    for cell, rectifier in zip(
        frame.view.layout.cells, frame.layout_extractor.rectifiers, strict=True
    ):
        polygon = cv2.transform(rectifier.get_polygon()[None], frame.registration.matrix)[0]
        cv2.polylines(
            preview, [polygon.round().astype(np.int32)], True, REGION_COLOR, 1, cv2.LINE_AA
        )
        if cell.inlet:
            corners = np.array([cell.corners[:2] if cell.inlet_first else cell.corners[2:]])
            inlet_edge = cv2.transform(corners, frame.registration.matrix)[0]
            cv2.polylines(
                preview, [inlet_edge.round().astype(np.int32)], False, INLET_COLOR, 4, cv2.LINE_AA
            )
        centers.append(polygon.mean(axis=0))
    captions = [
        f"{name}: {cell.plates} plates" + (f", inlet {cell.inlet}" if cell.inlet else "")
        for name, cell in zip(frame.view.cell_names, frame.view.layout.cells, strict=True)
    ]
    return draw_detections(preview, np.hstack([centers, np.add(centers, 1)]), captions)
