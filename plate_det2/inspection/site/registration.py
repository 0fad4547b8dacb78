"""Registration of a frame with the cell regions of the site file.

Hanger bars are periodic, so matching them cannot detect a shift of one pitch. With a reference
frame, the coarse structure (walls, ports and walkways) is matched instead. Without one, the regions
move only if bars would otherwise be outside them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

import cv2
import numpy as np

from plate_det2.images import ThermalImage
from plate_det2.inspection.plates.numbering import estimate_row_center
from plate_det2.inspection.plates.pitch import EPSILON, compute_strip_profiles, estimate_bar_pattern
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.site.rectification import Rectifier, to_grayscale
from plate_det2.inspection.site.schema import CellRegion

# In cell widths:
MAX_DRIFT = 0.3
SEARCH_RADIUS = 1.5  # Enough to detect a shift of a whole cell.
LONGITUDINAL_OFFSETS = (0, 0.15, -0.15, 0.4, -0.4, 0.8, -0.8)
# Rotation and zoom that move no corner further than this are within the error of their estimate.
MIN_DEFORMATION = 0.02

MAX_ROTATION_DEGREES = 5.0
MAX_ZOOM_CHANGE = 0.08
MIN_CORRELATION = 0.35
# Below this correlation, the search for rotation and zoom is repeated from several initial values.
RESTART_CORRELATION = 0.55
INITIAL_ROTATIONS_AND_ZOOMS = list(product((-2.5, 0, 2.5), (0.97, 1.03)))
MIN_MIRROR_RATIO = 1.07  # Of the correlation of a mirror image to that of the frame.
WORKING_WIDTH = 32  # The width of a cell in the downscaled images, in pixels.
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 2e-3)
_FLIP_DESCRIPTIONS = {0: "mirrored top to bottom", 1: "mirrored left to right", -1: "upside down"}


@dataclass(frozen=True)
class Registration:
    """The motion of a frame relative to the site file.

    Attributes:
        matrix: The (2, 3) affine map from the site file's coordinates to the frame's.
        drift_pixels: The displacement of the center of the cells.
        failure: Why the frame does not match the view, or None.
    """

    matrix: np.ndarray = field(default_factory=lambda: np.eye(2, 3))
    drift_pixels: float = 0.0
    failure: Reason | None = None


class FrameRegistrar:
    """Registers the frames of one layout, whose cells are side by side or end to end."""

    def __init__(
        self,
        regions: Sequence[CellRegion],
        rectifiers: Sequence[Rectifier],
        frame_size: tuple[int, int],
        reference: ThermalImage | None = None,
    ) -> None:
        self._cells = list(zip(regions, rectifiers, strict=True))
        corners = np.array([region.corners for region in regions])
        self._corners = corners.reshape(-1, 2)
        self._cell_width = float(np.linalg.norm(corners[:, 1] - corners[:, 0], axis=1).mean())
        self._cell_axis = (corners[:, 2] - corners[:, 1]).mean(axis=0)
        self._scale = min(1.0, WORKING_WIDTH / self._cell_width)
        self._radius = int(SEARCH_RADIUS * self._cell_width * self._scale)
        self._offsets = np.arange(-self._radius, self._radius + 1) / self._scale
        mask = np.zeros(frame_size[::-1], np.float32)
        for rectifier in rectifiers:
            cv2.fillPoly(mask, [rectifier.get_polygon().round().astype(np.int32)], (1.0,))
        self._cell_mask = self._downscale(mask)
        self._reference = None if reference is None else self._downscale(to_grayscale(reference))
        if self._reference is not None:
            self._reference_edges = _compute_edges(self._reference)

    def register_frame(self, frame: ThermalImage) -> Registration:
        """Estimate the motion of `frame`, and check that it shows the view."""
        if self._reference is None:
            shift = self._estimate_longitudinal_shift(frame, self._estimate_lateral_shift(frame))
            matrix = _create_translation(shift)
        else:
            match = self._match_reference(self._downscale(to_grayscale(frame)))
            if isinstance(match, Reason):
                return Registration(failure=match)
            matrix = match
        center = self._corners.mean(axis=0)
        drift = float(np.linalg.norm(matrix @ [*center, 1] - center))
        degrees = abs(np.degrees(np.arctan2(matrix[1, 0], matrix[0, 0])))
        zoom = np.hypot(matrix[0, 0], matrix[1, 0])
        if drift > MAX_DRIFT * self._cell_width:
            message = f"the view has moved by about {drift:.0f} pixels"
        elif degrees > MAX_ROTATION_DEGREES or abs(zoom - 1) > MAX_ZOOM_CHANGE:
            message = f"the view is rotated by {degrees:.0f} degrees and zoomed by {zoom:.2f}"
        else:
            return Registration(matrix, drift)
        return Registration(failure=Reason(ReasonCode.VIEW_MOVED, message))

    def _match_reference(self, image: np.ndarray) -> np.ndarray | Reason:
        """Return the affine map from the reference to the frame of the downscaled `image`."""
        assert self._reference is not None
        edges = _compute_edges(image)
        correlation, matrix = self._align_edges(edges)
        for flip_code, description in _FLIP_DESCRIPTIONS.items():
            flipped = cv2.flip(edges, flip_code)
            match = self._search_translation(flipped, np.eye(2, 3), 0)
            if match[0] > 0.85 * correlation:
                match = self._refine_alignment(flipped, match)
            if match[0] > max(MIN_MIRROR_RATIO * correlation, MIN_CORRELATION):
                message = f"the frame does not look like its reference: it is {description}"
                return Reason(ReasonCode.MIRRORED_FRAME, message)
        if correlation < MIN_CORRELATION:
            message = "the frame does not look like its reference"
            return Reason(ReasonCode.REFERENCE_MISMATCH, message)
        pair = [self._reference, _warp_to_reference(image, matrix)]
        details = [(item - cv2.blur(item, (15, 15))).ravel() for item in pair]
        if details[0] @ details[1] < -0.2 * np.linalg.norm(details[0]) * np.linalg.norm(details[1]):
            message = "the frame's polarity is the opposite of its reference's. Export white-hot"
            return Reason(ReasonCode.INVERTED_POLARITY, message)
        # The center of the first downscaled pixel is not that of the first pixel of the frame.
        origin = np.full(2, 0.5 / self._scale - 0.5)
        shift = matrix[:, 2] / self._scale + origin - matrix[:, :2] @ origin
        return np.c_[matrix[:, :2], shift]

    def _align_edges(self, edges: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the correlation with the reference, and the best map in downscaled pixels."""
        best = self._refine_alignment(edges, self._search_translation(edges, np.eye(2, 3), 0.2))
        if best[0] < RESTART_CORRELATION:
            pivot = tuple(self._corners.mean(axis=0) * self._scale)
            restarts = [
                self._search_translation(
                    edges, cv2.getRotationMatrix2D(pivot, degrees, zoom), np.inf
                )
                for degrees, zoom in INITIAL_ROTATIONS_AND_ZOOMS
            ]
            restart = max(restarts, key=lambda item: item[0])
            best = max(best, self._refine_alignment(edges, restart), key=lambda item: item[0])
        center = self._corners.mean(axis=0)
        corners = (self._corners - center) / self._cell_width
        correlation, matrix = best
        if np.linalg.norm(corners @ matrix[:, :2].T - corners, axis=1).max() < MIN_DEFORMATION:
            matrix = _create_translation(matrix @ [*center * self._scale, 1] - center * self._scale)
        return correlation, matrix

    def _search_translation(
        self, edges: np.ndarray, matrix: np.ndarray, margin: float
    ) -> tuple[float, np.ndarray]:
        scores = self._correlate(_warp_to_reference(edges, matrix), self._reference_edges)
        scores = self._prefer_near(scores, np.hypot(self._offsets, self._offsets[:, None]), margin)
        y, x = np.unravel_index(scores.argmax(), scores.shape)
        nearby = np.pad(scores, 1, mode="edge")[y : y + 3, x : x + 3]
        fraction = np.array([_interpolate_peak(*nearby[1]), _interpolate_peak(*nearby[:, 1])])
        shift = np.array([x, y]) - self._radius + fraction
        return float(scores[y, x]), np.c_[matrix[:, :2], matrix @ [*shift, 1]]

    def _refine_alignment(
        self, edges: np.ndarray, initial: tuple[float, np.ndarray]
    ) -> tuple[float, np.ndarray]:
        """Fit rotation and zoom by ECC, and return them if they improve the correlation."""
        try:
            matrix = cv2.findTransformECC(
                self._reference_edges,
                edges,
                initial[1].astype(np.float32),
                cv2.MOTION_AFFINE,
                _ECC_CRITERIA,
            )[1].astype(float)
        except cv2.error:  # It did not converge.
            return initial
        # Keep the similarity transform that agrees with the fit at the center of the cells.
        cosine, sine = np.trace(matrix) / 2, (matrix[1, 0] - matrix[0, 1]) / 2
        linear = np.array([[cosine, -sine], [sine, cosine]])
        center = self._corners.mean(axis=0) * self._scale
        matrix = np.c_[linear, matrix @ [*center, 1] - linear @ center]
        correlation = float((_warp_to_reference(edges, matrix) * self._reference_edges).sum())
        return (correlation, matrix) if correlation > initial[0] else initial

    def _downscale(self, image: np.ndarray) -> np.ndarray:
        return cv2.resize(image, None, fx=self._scale, fy=self._scale, interpolation=cv2.INTER_AREA)

    def _correlate(self, image: np.ndarray, template: np.ndarray) -> np.ndarray:
        """Return the cross-correlation at each pair of `_offsets`."""
        return cv2.matchTemplate(np.pad(image, self._radius), template, cv2.TM_CCORR)

    def _prefer_near(self, scores: np.ndarray, distance: np.ndarray, margin: float) -> np.ndarray:
        """Mask the offsets of a whole cell, unless one wins by `margin` times a cell's score."""
        near = np.where(distance <= self._cell_width / 2, scores, 0)
        return near if near.max() >= (1 - margin / len(self._cells)) * scores.max() else scores

    def _estimate_lateral_shift(self, frame: ThermalImage) -> np.ndarray:
        """Return the shift across the cells that keeps the regions on the bands of bars."""
        is_horizontal = abs(self._cell_axis[0]) > abs(self._cell_axis[1])
        pixels, size = to_grayscale(frame), max(3, round(self._cell_width / 20))
        vertical = self._downscale(np.abs(cv2.Sobel(cv2.blur(pixels, (1, size)), -1, 2, 0)))
        horizontal = self._downscale(np.abs(cv2.Sobel(cv2.blur(pixels, (size, 1)), -1, 0, 2)))
        difference = vertical - horizontal if is_horizontal else horizontal - vertical
        lines = cv2.medianBlur(np.maximum(difference, 0), 5)
        full_response = np.quantile(lines[self._cell_mask > 0.5], 0.6) / 2 + EPSILON
        response = np.minimum(lines / full_response, 1).astype(np.float32)
        scores = self._correlate(response, self._cell_mask)
        scores = scores[:, self._radius] if is_horizontal else scores[self._radius]
        scores = self._prefer_near(scores, np.abs(self._offsets), 0.1)
        # The regions have margins, so a range of shifts is optimal. It often includes 0.
        is_optimal = scores >= 0.98 * scores.max()
        shift = 0 if is_optimal[self._radius] else np.median(self._offsets[is_optimal])
        return np.array([0, shift] if is_horizontal else [shift, 0], float)

    def _estimate_longitudinal_shift(self, frame: ThermalImage, lateral: np.ndarray) -> np.ndarray:
        """Add the shift along the cells that centers a row, unless one is inside its region."""
        step = self._cell_axis * self._cell_width / np.linalg.norm(self._cell_axis)
        for offset in LONGITUDINAL_OFFSETS:
            shift = lateral + offset * step
            for region, rectifier in self._cells[:4]:
                crop = rectifier.warp(frame, _create_translation(shift))
                strips = compute_strip_profiles(to_grayscale(crop))
                bars = estimate_bar_pattern(strips, region.plates)
                if not bars or (center := estimate_row_center(strips, bars, region.plates)) is None:
                    continue
                length = strips.shape[1]
                if abs(2 * center - length) + region.plates * bars.pitch < length:
                    return shift + (center / length - 0.5) * self._cell_axis if offset else shift
        return lateral


def _create_translation(shift: np.ndarray) -> np.ndarray:
    return np.c_[np.eye(2), shift]


def _warp_to_reference(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, image.shape[::-1], None, flags, cv2.BORDER_REPLICATE)


def _compute_edges(image: np.ndarray) -> np.ndarray:
    """Return the compressed gradient magnitude above one pitch, with zero mean and unit norm."""
    smooth = cv2.GaussianBlur(image, (0, 0), 1.2)
    edges = np.sqrt(np.hypot(cv2.Sobel(smooth, -1, 1, 0), cv2.Sobel(smooth, -1, 0, 1)))
    edges -= cv2.blur(edges, (15, 15))
    return edges / (np.linalg.norm(edges) + EPSILON)


def _interpolate_peak(before: float, peak: float, after: float) -> float:
    """Return the offset from the middle sample of the vertex of the parabola through three."""
    curvature = before - 2 * peak + after
    return float(np.clip((before - after) / (2 * curvature), -0.5, 0.5)) if curvature < 0 else 0.0
