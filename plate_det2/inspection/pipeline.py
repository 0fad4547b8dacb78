"""The interface between `Inspector` and the inspection of plates or of equipment."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from plate_det2.images import ThermalImage
from plate_det2.inspection.reasons import Reason
from plate_det2.inspection.results import CellResult, FrameResult, Status
from plate_det2.utils.file_io import compute_file_digest

FRAME_ID_LENGTH = 24


class FramePipeline(Protocol):
    """Inspects images of one subject."""

    def inspect_frames(self, named_paths: Iterable[tuple[str, Path]]) -> Iterator[FrameResult]:
        """Yield the results in input order. An unusable image sets `FrameResult.failure`.

        Args:
            named_paths: Each file, with the name that its cell has if there is no site file.
        """


def create_frame_result(path: Path, view: str, image: ThermalImage | None) -> FrameResult:
    """Return a result without cells that identifies a frame.

    Args:
        path: The file.
        view: See `FrameResult.view`.
        image: The decoded image, or None if the file could not be decoded.
    """
    captured_at = image.captured_at if image else None
    if image:
        content_digest = hashlib.sha256(np.ascontiguousarray(image.pixels).data).hexdigest()
    else:
        content_digest = ""
        with suppress(OSError):
            content_digest = compute_file_digest(path)
    identity = f"{view}\n{captured_at and captured_at.isoformat()}\n{content_digest}"
    return FrameResult(
        id=hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:FRAME_ID_LENGTH],
        image=str(path),
        view=view,
        captured_at=captured_at,
        content_digest=content_digest,
    )


def reject_frame(frame: FrameResult, failure: Reason) -> FrameResult:
    """Return a copy of `frame` in which no cell is inspected, because of `failure`."""
    cells = [
        CellResult(
            replace(
                cell.record,
                status=Status.NOT_INSPECTED,
                worst="",
                findings=0,
                plates_seen=None,
                reasons=[failure],
            )
        )
        for cell in frame.cells
    ]
    if not failure.message.startswith(frame.image):
        failure = Reason(failure.code, f"{frame.image}: {failure.message}")
    return replace(frame, cells=cells, failure=failure)
