"""Batched inspection of cells, and the status of each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from plate_det2.errors import InputError
from plate_det2.inference.detector import get_inference_batch_size
from plate_det2.inspection.plates.analyzer import CellAnalysis, PlateAnalyzer
from plate_det2.inspection.plates.context import CellContext
from plate_det2.inspection.plates.observations import (
    CellObservation,
    CropReader,
    FrameObservation,
    SiteFrameReader,
)
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.results import PLATE_LABELS, CellResult, FrameResult, Status
from plate_det2.inspection.thumbnails import render_thumbnail
from plate_det2.structures.detections import Detections
from plate_det2.utils.concurrency import map_batch_with_errors, prefetch_batches

MIN_CELLS_PER_BATCH = 18
MIN_VISIBLE_FRACTION = 0.7  # For a cell without findings to be partly inspected.
# Of the expected contrast. Steam that dims the bars so much would hide a fault.
MIN_CONTRAST_RATIO = 0.15
MIN_PATTERN_CORRELATION = 0.3


class PlatePipeline:
    """The `FramePipeline` for electrolysis cells."""

    def __init__(
        self, reader: SiteFrameReader | CropReader, analyzer: PlateAnalyzer, thumbnails: bool
    ) -> None:
        self._reader, self._analyzer, self._thumbnails = reader, analyzer, thumbnails

    def inspect_frames(self, named_paths: Iterable[tuple[str, Path]]) -> Iterator[FrameResult]:
        """See `FramePipeline.inspect_frames`."""
        frames = (self._reader.read_frame(name, path) for name, path in named_paths)
        cell_count = max(MIN_CELLS_PER_BATCH, get_inference_batch_size(self._analyzer.model))
        batch_size = max(1, cell_count // self._reader.max_cells_per_frame)
        # Three threads read, detect and analyze at the same time.
        detected_batches = (
            (batch, map_batch_with_errors(self._detect_in_frames, batch))
            for batch in prefetch_batches(frames, batch_size)
        )
        for ((batch, outputs),) in prefetch_batches(detected_batches, 1):
            for frame, output in zip(batch, outputs, strict=True):
                if isinstance(output, InputError):
                    yield frame.reject(Reason(ReasonCode.INVALID_IMAGE, str(output)))
                elif not frame.cells:
                    yield frame.result
                else:
                    yield replace(
                        frame.result,
                        cells=list(map(self._inspect_cell, frame.cells, output)),
                        notices=self._analyzer.get_notices(frame.cells[0].context.cell),
                    )

    def _detect_in_frames(self, frames: Sequence[FrameObservation]) -> list[list[Detections]]:
        cells = [observation.context.cell for frame in frames for observation in frame.cells]
        detections = iter(self._analyzer.detect(cells))
        return [[next(detections) for _ in frame.cells] for frame in frames]

    def _inspect_cell(self, observation: CellObservation, detections: Detections) -> CellResult:
        context, record = observation.context, observation.record
        cell = context.cell
        assert cell.plates
        analysis = self._analyzer.analyze_cell(cell, detections, context)
        findings, coverage = analysis.findings, analysis.coverage
        for finding in findings:
            finding.cell = record.cell
        obstruction = self._find_obstruction(context, analysis)
        if obstruction:  # A mild rise is not distinguishable from steam or from anode bars.
            findings = [finding for finding in findings if finding.label != "F1"]
        record.plates_seen, record.findings = coverage.visible_count, len(findings)
        record.worst = max((item.label for item in findings), key=PLATE_LABELS.index, default="")
        record.reasons = [
            *([obstruction] if obstruction else coverage.reasons),
            *analysis.conflicts,
        ]
        visible_plates = [] if obstruction else coverage.visible_plates
        if not findings:
            if obstruction or coverage.visible_count < MIN_VISIBLE_FRACTION * cell.plates:
                record.status, visible_plates = Status.NOT_INSPECTED, []
            elif coverage.visible_count < cell.plates:
                record.status = Status.PARTLY_INSPECTED
            else:
                record.status, visible_plates = Status.HEALTHY, list(range(1, cell.plates + 1))
            return CellResult(record, visible_plates=visible_plates)

        record.status = Status.FAULTY
        thumbnail = None
        if self._thumbnails:
            thumbnail = render_thumbnail(
                cell.image, cell.is_vertical, analysis.inlet_first is False
            )
        return CellResult(
            record,
            list(findings),
            thumbnail,
            is_inlet_known=analysis.inlet_first is not None,
            visible_plates=visible_plates,
        )

    def _find_obstruction(self, context: CellContext, analysis: CellAnalysis) -> Reason | None:
        """Return why no plate of the cell can be called sound, or None."""
        cell = context.cell
        if not cell.bars or not (analysis.coverage.visible_count or analysis.coverage.reasons):
            message = "no hanger bars are visible: steam, an emptied cell or a closed shutter"
            return Reason(ReasonCode.NO_BARS, message)
        if any(finding.label != "F1" for finding in analysis.findings):
            return None
        if cell.slots.contrast < MIN_CONTRAST_RATIO * context.get_expected_contrast():
            message = "the hanger bars are far fainter than expected, as through steam"
            return Reason(ReasonCode.LOW_CONTRAST, message)
        if (deficit := context.measure_cell_deficit()) >= self._analyzer.limits.hot_cell:
            message = f"the cell is {deficit:.0f} K colder than the others, as if out of service"
            return Reason(ReasonCode.COLD_CELL, message)
        correlation = context.compare_bar_pattern()
        if correlation is not None and correlation < MIN_PATTERN_CORRELATION:
            message = "the bars differ from those of the reference, as if only the anodes hang"
            return Reason(ReasonCode.PATTERN_CHANGED, message)
        return None
