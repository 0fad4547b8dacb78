"""Checks that the cells of a frame are the cells of its view.

Registration cannot tell, since a row of cells looks almost the same when it is shifted by one cell
or mirrored.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.pitch import EPSILON
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.site.views import ExtractedFrame

SIGNATURE_SIZE = (48, 8)
MIN_CORRELATION_GAIN = 0.15  # Of the cells with the reference's, when they are shifted by one.
MIN_MIRROR_GAIN = 0.05  # The same, when they are reversed.
MIN_MATCH_GAIN = 2  # In cells whose measured plate count matches, when they are reordered.
_SHIFTED = Reason(ReasonCode.VIEW_MOVED, "the view has moved by a whole cell")
_MIRRORED = Reason(
    ReasonCode.MIRRORED_FRAME, "the plate counts are in reverse order, as in a mirrored frame"
)


def check_cell_identities(
    frame: ExtractedFrame, cells: Sequence[CellImage], references: Sequence[CellImage]
) -> Reason | None:
    """Return why the crops of `frame` show other cells than the view's, or None.

    Args:
        frame: The registered frame.
        cells: Its cells, in the order of the layout.
        references: The same cells in the reference frame. Empty if there is none.
    """
    if len(cells) < 2:
        return None
    centers = np.array([region.corners for region in frame.view.layout.cells]).mean(axis=1)
    order = np.argsort(centers[:, np.ptp(centers, axis=0).argmax()])
    cells = [cells[index] for index in order]
    for outer, inner, opposite in ((0, 1, -1), (-1, -2, 0)):
        # The row has left the region at one side, and continues beyond the region at the other.
        step = centers[order[outer]] - centers[order[inner]]
        if not len(cells[opposite].visible_row) and _has_new_bars(frame, order[outer], step):
            return _SHIFTED
    if references:
        return _compare_with_references(cells, [references[index] for index in order])
    measured = np.array([len(cell.visible_row) for cell in cells])
    matches = np.abs(measured[:, None] - [cell.plates for cell in cells]) <= 1
    required = np.trace(matches) + MIN_MATCH_GAIN
    if max(np.trace(matches, offset) for offset in (-1, 1)) >= required:
        return _SHIFTED
    return _MIRRORED if np.trace(matches[::-1]) >= required else None


def _compare_with_references(
    cells: Sequence[CellImage], references: Sequence[CellImage]
) -> Reason | None:
    signatures, expected = _compute_signatures(cells), _compute_signatures(references)
    correlations = np.einsum("isx,jsx->ij", signatures, expected)
    direct = np.diagonal(correlations)
    gains = np.diagonal(correlations, 1) - direct[:-1], np.diagonal(correlations, -1) - direct[1:]
    if np.median(gains, axis=1).max() > MIN_CORRELATION_GAIN:
        return _SHIFTED
    # A frame that is mirrored along the cells keeps their order, and reverses each of them.
    if (
        np.median(np.einsum("isx,isx->i", signatures[..., ::-1], expected) - direct)
        > MIN_MIRROR_GAIN
    ):
        return Reason(ReasonCode.MIRRORED_FRAME, "the cells are mirror images of the reference's")
    return None


def _has_new_bars(frame: ExtractedFrame, index: int, step: np.ndarray) -> bool:
    """Return whether the frame, but not its reference, has bars at `step` from a cell's region."""
    extractor = frame.layout_extractor
    images = [(frame.image, frame.registration.matrix), (extractor.reference, np.eye(2, 3))]
    has_bars = [
        image is not None
        and CellImage(
            extractor.rectifiers[index].warp(image, matrix + np.c_[np.zeros((2, 2)), step]), None
        ).bars
        is not None
        for image, matrix in images
    ]
    return has_bars[0] and not has_bars[1]


def _compute_signatures(cells: Sequence[CellImage]) -> np.ndarray:
    """Return (cells, strips, length) thumbnails, each with zero median and unit norm."""
    small = np.array(
        [cv2.resize(cell.strips, SIGNATURE_SIZE, interpolation=cv2.INTER_AREA) for cell in cells]
    )
    small -= np.median(small, axis=(1, 2), keepdims=True)
    return small / (np.linalg.norm(small, axis=(1, 2), keepdims=True) + EPSILON)
