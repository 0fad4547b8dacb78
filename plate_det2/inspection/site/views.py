"""From the file of a frame to its view, its registration and the crops of its cells."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import cv2
import numpy as np

from plate_det2.errors import InputError
from plate_det2.images import ThermalImage, read_image
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.site.rectification import Rectifier, correct_dead_pixels, to_grayscale
from plate_det2.inspection.site.registration import FrameRegistrar, Registration
from plate_det2.inspection.site.schema import Site, View, ViewLayout
from plate_det2.utils.image_table import ImageTable


class LayoutExtractor:
    """Extracts the cells from the frames of all views that share a layout."""

    def __init__(self, site: Site, layout: ViewLayout) -> None:
        self.cells = layout.cells
        self.rectifiers = [Rectifier(cell, site.lens, site.crop_size) for cell in layout.cells]
        self.reference = read_frame(site, layout.reference) if layout.reference else None
        self.registrar = FrameRegistrar(
            layout.cells, self.rectifiers, site.frame_size, self.reference
        )

    def extract_cells(self, frame: ThermalImage, registration: Registration) -> list[ThermalImage]:
        """Return the crop of each cell."""
        return [rectifier.warp(frame, registration.matrix) for rectifier in self.rectifiers]

    @cached_property
    def reference_crops(self) -> list[ThermalImage]:
        """The crops of the reference frame. Empty if there is none."""
        return self.extract_cells(self.reference, Registration()) if self.reference else []


@dataclass(frozen=True)
class ExtractedFrame:
    """A frame and the crops of its layout's cells, which are invalid if there is a `failure`."""

    image: ThermalImage
    view: View
    layout_extractor: LayoutExtractor
    registration: Registration
    crops: list[ThermalImage]

    @property
    def failure(self) -> Reason | None:
        """Why the frame cannot be inspected, or None."""
        if self.is_blank:
            return Reason(ReasonCode.BLANK_FRAME, "the frame is blank, as behind a closed shutter")
        return self.registration.failure

    @cached_property
    def is_blank(self) -> bool:
        """Whether the frame is almost only noise, as behind a closed shutter."""
        pixels = to_grayscale(self.image)[::4, ::4]
        noise = np.abs(np.diff(pixels, axis=0)).mean()
        signal = cv2.blur(pixels, (5, 5)).std()
        return bool(signal < 1 if self.image.celsius is not None else signal <= noise / 2)


class CellExtractor:
    """Assigns frames to the views of a site, and extracts their cells."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self._views = {view.name.casefold(): view for view in site.views}
        self._manifest = ImageTable(site.manifest, "view") if site.manifest else None
        self._layouts = {id(layout): layout for layout in site.layouts}
        # A plant with fixed cameras has one layout for each, which is too many to keep in memory.
        self._get_layout_extractor = lru_cache(4)(
            lambda key: LayoutExtractor(site, self._layouts[key])
        )
        for layout in site.layouts:
            if layout.reference and not layout.reference.is_file():
                raise InputError(f"The site file's reference {layout.reference} does not exist.")

    def exclude_references(self, paths: list[Path]) -> list[Path]:
        """Remove each reference frame from `paths`, unless it is the only frame of a view."""
        references = {
            layout.reference.resolve() for layout in self.site.layouts if layout.reference
        }
        names = [view.name if (view := self._find_view(path)) else None for path in paths]
        frame_counts = Counter(names)
        return [
            path
            for path, name in zip(paths, names, strict=True)
            if (name and frame_counts[name] == 1) or path.resolve() not in references
        ]

    def get_view(self, path: Path) -> View:
        """Return the view by the manifest, the pattern or the file name, or raise `InputError`."""
        if view := self._find_view(path):
            return view
        if self._manifest:
            cause = f"{self.site.manifest} gives it no view of the site file"
        elif self.site.view_pattern:
            cause = "view_pattern finds no view of the site file in its name"
        else:
            cause = f"its name does not start with a view, such as {self.site.views[0].name}"
        raise InputError(f"{path}: {cause}")

    def _find_view(self, path: Path) -> View | None:
        if self._manifest:
            names = [self._manifest.get(path) or ""]
        elif self.site.view_pattern:
            match = self.site.view_pattern.search(path.absolute().as_posix())
            names = [match[1] or ""] if match else []
        else:
            separators = [match.start() for match in re.finditer(r"[\W_]|$", path.stem)]
            names = [path.stem[:end] for end in reversed(separators)]
        return next(filter(None, (self._views.get(name.casefold()) for name in names)), None)

    def extract_frame(self, path: Path, view: View) -> ExtractedFrame:
        """Read and register a frame of `view`, and extract its cells."""
        frame = read_frame(self.site, path)
        frame = replace(frame, captured_at=self.site.parse_capture_time(path) or frame.captured_at)
        layout_extractor = self._get_layout_extractor(id(view.layout))
        registration = layout_extractor.registrar.register_frame(frame)
        return ExtractedFrame(
            frame,
            view,
            layout_extractor,
            registration,
            layout_extractor.extract_cells(frame, registration),
        )


def read_frame(site: Site, path: Path) -> ThermalImage:
    """Read a frame with the site's temperature scale, and correct its dead pixels."""
    frame = read_image(path, site.temperature)
    if frame.size != site.frame_size:
        raise InputError(
            f"{path}: the frame is {list(frame.size)} pixels, but the site file's frame_size is "
            f"{list(site.frame_size)}"
        )
    return correct_dead_pixels(frame)
