"""The output files of an inspection: its tables and its HTML report."""

import base64
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

from plate_det2.inspection.results import (
    PLATE_LABELS,
    CellRecord,
    CellResult,
    DeviceFinding,
    FrameResult,
    Inspection,
    PlateFinding,
)
from plate_det2.inspection.thumbnails import get_palette_colors
from plate_det2.report.equipment import write_equipment_page
from plate_det2.report.html import write_page
from plate_det2.report.tables import write_tables
from plate_det2.utils.file_io import atomic_directory


class ReportWriter:
    """Collects frames, and writes the output files of their `Inspection`.

    The JPEG data of the thumbnails is spooled to disk, so that it does not accumulate in memory.
    """

    def __init__(self, directory: Path, spool: IO[bytes]) -> None:
        self._directory, self._spool = directory, spool
        self._results: dict[tuple[str, str], CellResult] = {}
        self._spool_ranges: dict[tuple[str, str], tuple[int, int]] = {}

    def add_frame(self, frame: FrameResult) -> FrameResult:
        """Move the JPEG data of the thumbnails of `frame` to disk, and return `frame`."""
        for result in frame.cells:
            key = frame.id, result.record.cell
            self._results[key] = result
            if result.thumbnail:
                offset = self._spool.seek(0, os.SEEK_END)
                self._spool_ranges[key] = offset, self._spool.write(result.thumbnail.jpeg)
                result.thumbnail = replace(result.thumbnail, jpeg=b"")
        return frame

    def write_files(self, inspection: Inspection) -> None:
        """Write the tables and the report of an inspection of the added frames."""
        finding_type = DeviceFinding if inspection.is_equipment else PlateFinding
        write_tables(self._directory / "findings", finding_type.COLUMNS, inspection.findings)
        columns = CellRecord.EQUIPMENT_COLUMNS if inspection.is_equipment else CellRecord.COLUMNS
        write_tables(self._directory / "cells", columns, inspection.cells)

        results = {
            cell.cell: self._results.get((cell.frame_id, cell.cell)) or CellResult(cell)
            for cell in inspection.cells
        }
        if inspection.is_equipment:
            page_path = self._directory / "report.html"
            write_equipment_page(page_path, inspection, results, self._read_data_uri)
            return
        # A cell's findings can come from several frames.
        findings_by_cell = defaultdict(list)
        for finding in inspection.findings:
            findings_by_cell[finding.cell].append(finding)
        results = {
            name: replace(result, findings=findings_by_cell[name])
            for name, result in results.items()
        }
        cells_by_urgency = dict.fromkeys(finding.cell for finding in inspection.findings)
        write_page(
            self._directory / "report.html",
            "tankhouse.html",
            inspection=inspection,
            results=results,
            read_data_uri=self._read_data_uri,
            # Cell names are users' text, so anchors are numbered.
            anchors={name: f"image-{number}" for number, name in enumerate(cells_by_urgency, 1)},
            period=inspection.capture_period,
            palette=get_palette_colors(),
            labels=PLATE_LABELS,
        )

    def _read_data_uri(self, record: CellRecord) -> str:
        offset, length = self._spool_ranges[record.frame_id, record.cell]
        self._spool.seek(offset)
        return f"data:image/jpeg;base64,{base64.b64encode(self._spool.read(length)).decode()}"


@contextmanager
def open_report(directory: Path) -> Iterator[ReportWriter]:
    """Yield a writer for `directory`, which must be new or empty and is filled only on success."""
    with (
        atomic_directory(directory) as staging_directory,
        tempfile.TemporaryFile(dir=staging_directory) as spool,
    ):
        yield ReportWriter(staging_directory, spool)
