"""Synthetic cells and frames made of flat shapes. They share no code with plate_det2.simulate.

Inspection is tested on both, so that it cannot overfit to either.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from plate_det2.images import IntensityNormalizer
from plate_det2.structures.detections import Detections

CLASS_NAMES = ["In", "Out", "F1", "F2", "F3"]
RISES = {"F1": 6.0, "F2": 14.0, "F3": 28.0}
LENGTH, WIDTH, SUPERSAMPLING = 548, 155, 4


@dataclass
class SyntheticCell:
    celsius: np.ndarray
    plates: int
    faults: dict[int, str]
    boxes: np.ndarray
    labels: list[str]

    def transpose(self):
        boxes = self.boxes[:, [1, 0, 3, 2]]
        return SyntheticCell(self.celsius.T.copy(), self.plates, self.faults, boxes, self.labels)

    def mirror(self):
        boxes = self.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [LENGTH, 0, LENGTH, 0]
        return SyntheticCell(
            self.celsius[:, ::-1].copy(), self.plates, self.faults, boxes, self.labels
        )

    @property
    def gray(self):
        return np.clip((self.celsius - 25) * 255 / 70, 0, 255).astype(np.uint8)

    @property
    def detections(self):
        scores = np.eye(5, dtype=np.float32)[[CLASS_NAMES.index(name) for name in self.labels]]
        boxes = self.boxes.astype(np.float32)
        return Detections(boxes, 0.9 * scores.max(axis=1), np.array(self.labels), 0.9 * scores)


def create_cell(
    seed, plates=None, faults=None, margins=None, hidden=(0, 0), clutter=True, bars=True
):
    """Create a horizontal cell with its inlet on the left. `hidden` counts covered end plates."""
    rng = np.random.default_rng(seed)
    plates = plates or int(rng.integers(28, 65))
    inlet_margin, outlet_margin = margins or rng.uniform(14, 64, 2)
    pitch = (LENGTH - inlet_margin - outlet_margin) / plates
    centers = inlet_margin + pitch * (np.arange(plates) + 0.5 + rng.normal(0, 0.03, plates))
    canvas = np.full((WIDTH, LENGTH * SUPERSAMPLING), rng.uniform(30, 44), np.float32)

    def paint(center, width, rows, kelvin):
        left, right = (
            max(0, round((center + side * width / 2) * SUPERSAMPLING)) for side in (-1, 1)
        )
        canvas[rows, left:right] += kelvin

    wall, rim = rng.uniform(2, 10), int(rng.integers(4, 18))
    inside = slice(rim, WIDTH - rim)
    paint(LENGTH / 2, LENGTH - 2 * wall, inside, rng.uniform(2, 10))
    if bars:
        paint(centers.mean(), plates * pitch, inside, rng.choice([0, 1]) * rng.uniform(-3, 3))
        _paint_bars(rng, paint, centers, pitch, rim)
    if faults is None:
        first = int(rng.integers(1, plates + 1))
        faulty_plates = {*range(first, min(first + rng.integers(1, 4), plates + 1))}
        faulty_plates |= {*rng.integers(1, plates + 1, 2).tolist()}
        faults = {plate: str(rng.choice(list(RISES))) for plate in faulty_plates}
    boxes = []
    for plate, label in faults.items():
        x = centers[plate - 1]
        paint(x, pitch * rng.uniform(0.5, 0.7), inside, RISES[label] * rng.uniform(0.95, 1.15))
        x += rng.normal(0, 0.06) * pitch
        boxes.append([x - pitch / 2, rim, x + pitch / 2, WIDTH - rim])
    for x, kelvin in ((inlet_margin / 2, 12), (LENGTH - outlet_margin / 2, 6)):
        top = int(rng.integers(20, 110))
        paint(x, 10, slice(top, top + 24), kelvin)
        boxes.append([x - 6, top, x + 6, top + 24])

    celsius = cv2.resize(canvas, (LENGTH, WIDTH), interpolation=cv2.INTER_AREA)
    if clutter:
        celsius = _add_clutter(rng, celsius)
    if hidden[0]:
        celsius[:, : round(centers[hidden[0]] - pitch / 2)] = 36
    if hidden[1]:
        celsius[:, round(centers[-hidden[1]] - pitch / 2) :] = 36
    celsius = cv2.GaussianBlur(celsius, (0, 0), rng.uniform(0.6, 1.3))
    celsius += rng.normal(0, rng.uniform(0.05, 0.4), celsius.shape).astype(np.float32)
    return SyntheticCell(celsius, plates, faults, np.array(boxes), [*faults.values(), "In", "Out"])


def _paint_bars(rng, paint, centers, pitch, rim):
    """Paint warm or cold bars of random width and extent, with or without anodes."""
    contrast = rng.choice([-1, 1]) * rng.uniform(1.5, 5)
    width = pitch * rng.uniform(0.2, 0.45)
    across = [slice(rim, WIDTH - rim)]
    sides = [slice(rim, rim + 16), slice(WIDTH - rim - 16, WIDTH - rim)]
    bands = sides if rng.random() < 0.25 else across
    between = np.r_[centers - pitch / 2, centers[-1] + pitch / 2]
    anodes = [between[:0], between, between, between[1:], between[1:-1]][rng.integers(5)]
    anode_contrast = contrast * rng.choice([1, rng.uniform(-1, 1.6)])
    contact = rng.choice([0, rng.uniform(1, 5)])
    for positions, kelvin, side in ((centers, contrast, 0), (anodes, anode_contrast, 1)):
        for x in positions:
            for rows in bands:
                paint(x, width, rows, kelvin * rng.uniform(0.8, 1.2))
            paint(x, width, sides[side], contact * rng.uniform(0.5, 1.5))


def _add_clutter(rng, celsius):
    """Add translucent sheets, hot contacts and a broad warm patch."""
    for _ in range(rng.integers(3)):
        sheet = np.zeros_like(celsius)
        center = rng.uniform(0, (LENGTH, WIDTH))
        polygon = cv2.convexHull((center + rng.uniform(-1, 1, (7, 2)) * (110, 70)).astype(np.int32))
        cv2.fillPoly(sheet, [polygon], rng.uniform(0.3, 0.8))
        celsius += sheet * (cv2.blur(celsius, (15, 15)) - 3 - celsius)
    for _ in range(rng.integers(3)):
        spot = np.zeros_like(celsius)
        position = int(rng.integers(LENGTH)), int(rng.choice([12, WIDTH - 12]))
        celsius += cv2.circle(spot, position, 6, rng.uniform(8, 25), -1)
    x = np.arange(LENGTH, dtype=np.float32)
    return celsius + rng.uniform(0, 6) * np.exp(-(((x - rng.uniform(0, LENGTH)) / 70) ** 2))


class StubDetector:
    """A detector that returns the given detections, one for each image."""

    name = digest = "stub"

    def __init__(self, outputs, class_names=CLASS_NAMES, simulated_only=False):
        self.outputs = iter(outputs)
        self.info = self
        self.class_names = class_names
        self.simulated_only = simulated_only
        self.score_threshold = self.fault_threshold = 0.5
        self.nms_iou_threshold = 0.4
        self.normalizer = IntensityNormalizer(kind="grey")
        self.severity_prior = None

    def batch(self, images, min_score=None, all_candidates=False):
        return [next(self.outputs) for _ in images]

    def __call__(self, image, min_score=None):
        return next(self.outputs)


FRAME_SIZE, FOCAL, K1 = (720, 640), 800.0, -0.1
CELL_TOPS = (70, 240, 410)
_FLOOR = np.float32([[0, 0], [720, 0], [720, 640], [0, 640]])
_TILTED = np.float32([[22, 8], [704, 20], [726, 634], [0, 644]])
_TO_IDEAL = cv2.getPerspectiveTransform(_FLOOR, _TILTED)
_PRINCIPAL_POINT = np.array([360.0, 320.0])


def _compute_distortion(points):
    offsets = points - _PRINCIPAL_POINT
    return 1 + K1 * (offsets**2).sum(axis=-1, keepdims=True) / FOCAL**2


@cache
def _trace_floor_points():
    distorted = np.dstack(np.meshgrid(*map(np.arange, FRAME_SIZE))).astype(float)
    ideal = distorted
    for _ in range(6):
        ideal = _PRINCIPAL_POINT + (distorted - _PRINCIPAL_POINT) / _compute_distortion(ideal)
    return cv2.perspectiveTransform(ideal, np.linalg.inv(_TO_IDEAL)).astype(np.float32)


def render_frame(cells, shift=(0, 0)):
    """Render three horizontal Celsius crops as counts, with perspective and lens distortion."""
    floor = np.full(FRAME_SIZE[::-1], 24, np.float32)
    for top, celsius in zip(CELL_TOPS, cells, strict=True):
        floor[top : top + WIDTH, 86 : 86 + LENGTH] = celsius
    sources = _trace_floor_points() - np.float32(shift)
    frame = cv2.remap(floor, sources, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return np.rint((frame + 50) / 0.02).astype(np.uint16)


def format_site_file(views=("A",), plates=40, inlets=("left",) * 3, top="", layout=""):
    """Return the site file of `render_frame`."""
    text = (
        f"frame_size = {list(FRAME_SIZE)}\n{top}\n[temperature]\ngain = 0.02\noffset = -50\n"
        f"[lens]\nfocal_length = {FOCAL}\ncenter = {_PRINCIPAL_POINT.tolist()}\nk1 = {K1}\n"
        f"[[layouts]]\nviews = {list(views)}\n{layout}\n"
    )
    for number, (y, inlet) in enumerate(zip(CELL_TOPS, inlets, strict=True), 1):
        corners = np.array([[0, 0], [LENGTH, 0], [LENGTH, WIDTH], [0, WIDTH]]) + np.array([86, y])
        ideal = cv2.perspectiveTransform(corners[None] - 0.5, _TO_IDEAL)[0]
        corners = _PRINCIPAL_POINT + (ideal - _PRINCIPAL_POINT) * _compute_distortion(ideal)
        text += (
            f'[[layouts.cells]]\nname = "{{view}}-{number}"\nplates = {plates}\n'
            f'inlet = "{inlet}"\ncorners = {corners.round(2).tolist()}\n'
        )
    return text
