"""Reading of whole frames and of crops into the cell images that the analyzer takes."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path

import numpy as np

from plate_det2.errors import InputError
from plate_det2.images import TemperatureScale, ThermalImage, read_image
from plate_det2.inspection.pipeline import create_frame_result, reject_frame
from plate_det2.inspection.plates.analyzer import PlateAnalyzer
from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.context import CellContext
from plate_det2.inspection.plates.validation import (
    check_polarity,
    check_temperatures,
    is_auto_ranged,
)
from plate_det2.inspection.plates.view_check import check_cell_identities
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.results import CellRecord, CellResult, FrameResult, Status
from plate_det2.inspection.site.rectification import correct_dead_pixels
from plate_det2.inspection.site.schema import Side, View
from plate_det2.inspection.site.views import CellExtractor, ExtractedFrame, LayoutExtractor

MIN_CROP_SIDE = 16
FLOOR_QUANTILE = 0.05


@dataclass
class CellObservation:
    """One cell in one frame, and the record to complete for it."""

    record: CellRecord
    context: CellContext


@dataclass
class FrameObservation:
    """A frame's identity and its cells. Without `cells`, `result` is final."""

    result: FrameResult
    cells: list[CellObservation] = field(default_factory=list)

    def reject(self, failure: Reason) -> FrameResult:
        """Return the result in which no cell is inspected, because of `failure`."""
        return _reject_frame(self.result, [cell.record for cell in self.cells], failure)


def _reject_frame(result: FrameResult, records: list[CellRecord], failure: Reason) -> FrameResult:
    return reject_frame(replace(result, cells=list(map(CellResult, records))), failure)


class SiteFrameReader:
    """Reads the frames of a site."""

    def __init__(self, extractor: CellExtractor, analyzer: PlateAnalyzer) -> None:
        self._extractor, self._analyzer = extractor, analyzer
        self.max_cells_per_frame = max(len(layout.cells) for layout in extractor.site.layouts)
        self._get_references = lru_cache(4)(self._create_references)

    def read_frame(self, name: str, path: Path) -> FrameObservation:
        """Read a frame and extract its cells, which the site file names."""
        try:
            view = self._extractor.get_view(path)
        except InputError as error:
            failure = Reason(ReasonCode.UNKNOWN_VIEW, str(error))
            return FrameObservation(_reject_frame(create_frame_result(path, "", None), [], failure))
        records = create_cell_records(view, Status.NOT_INSPECTED, path)
        try:
            frame = self._extractor.extract_frame(path, view)
            frame.image.check_decoded()
        except InputError as error:
            result = create_frame_result(path, view.name, None)
            failure = Reason(ReasonCode.INVALID_IMAGE, str(error))
            return FrameObservation(_reject_frame(result, records, failure))

        result = create_frame_result(path, view.name, frame.image)
        for record in records:
            record.captured_at = result.captured_at
        if frame.failure:
            return FrameObservation(_reject_frame(result, records, frame.failure))
        for record in records:
            record.drift_pixels = round(frame.registration.drift_pixels, 1)
        regions, references = frame.view.layout.cells, self._get_references(frame.layout_extractor)
        is_stretched = is_auto_ranged(frame.image)
        cells = [
            self._analyzer.create_cell(crop, region.plates, region.inlet_first, is_stretched)
            for crop, region in zip(frame.crops, regions, strict=True)
        ]
        if (
            reason := check_temperatures(cells)
            or check_polarity(cells)
            or check_cell_identities(frame, cells, references)
        ):
            return FrameObservation(_reject_frame(result, records, reason))
        pairs = list(zip_longest(cells, references))
        floor_change = _measure_floor_change(frame)
        contexts = [
            CellContext(cell, reference, pairs[:index] + pairs[index + 1 :], floor_change)
            for index, (cell, reference) in enumerate(pairs)
        ]
        return FrameObservation(result, list(map(CellObservation, records, contexts)))

    def _create_references(self, extractor: LayoutExtractor) -> list[CellImage]:
        is_stretched = extractor.reference is not None and is_auto_ranged(extractor.reference)
        return [
            self._analyzer.create_cell(crop, region.plates, region.inlet_first, is_stretched)
            for crop, region in zip(extractor.reference_crops, extractor.cells, strict=False)
        ]


def _measure_floor_change(frame: ExtractedFrame) -> float:
    """Return the kelvin by which the coolest part of `frame` is warmer than its reference's."""
    reference = frame.layout_extractor.reference
    if reference is None or reference.celsius is None or frame.image.celsius is None:
        return 0.0
    levels = [
        np.quantile(item[::8, ::8], FLOOR_QUANTILE)
        for item in (frame.image.celsius, reference.celsius)
    ]
    return float(levels[0] - levels[1])


def create_cell_records(view: View, status: Status, path: Path | None = None) -> list[CellRecord]:
    """Return a record with `status` for each cell of `view`."""
    image = str(path or "")
    return [
        CellRecord(cell=name, status=status, plates=cell.plates, view=view.name, image=image)
        for name, cell in zip(view.cell_names, view.layout.cells, strict=True)
    ]


@dataclass
class CropReader:
    """Reads images that each show one rectified cell."""

    plates: int
    inlet: Side | None
    scale: TemperatureScale | None
    analyzer: PlateAnalyzer
    max_cells_per_frame = 1

    def read_frame(self, name: str, path: Path) -> FrameObservation:
        """Read the crop of the cell `name`."""
        record = CellRecord(
            cell=name, status=Status.NOT_INSPECTED, plates=self.plates, image=str(path)
        )
        try:
            image = correct_dead_pixels(read_image(path, self.scale))
            image.check_decoded()
            inlet_first = _resolve_inlet_side(image, self.inlet)
        except InputError as error:
            failure = Reason(ReasonCode.INVALID_IMAGE, str(error))
            result = create_frame_result(path, name, None)
            return FrameObservation(_reject_frame(result, [record], failure))
        record.captured_at = image.captured_at
        result = create_frame_result(path, name, image)
        cell = self.analyzer.create_cell(image, self.plates, inlet_first)
        if reason := check_temperatures([cell]) or check_polarity([cell]):
            return FrameObservation(_reject_frame(result, [record], reason))
        return FrameObservation(result, [CellObservation(record, CellContext(cell))])


def _resolve_inlet_side(image: ThermalImage, inlet: Side | None) -> bool | None:
    width, height = image.size
    if min(width, height) < MIN_CROP_SIDE:
        raise InputError(f"{image.path}: {width}x{height} pixels are too few for a cell")
    sides = ("top", "bottom") if height > width else ("left", "right")
    if inlet and inlet not in sides:
        raise InputError(f"{image.path}: its inlet can be {' or '.join(sides)}, but not {inlet}")
    return inlet == sides[0] if inlet else None
