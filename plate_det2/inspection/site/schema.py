"""The schema of the site file, which locates each cell in each view. See docs/site-file.md."""

import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

import cv2
import numpy as np
from pydantic import Field, StringConstraints, field_validator, model_validator

from plate_det2.errors import InputError
from plate_det2.images import TemperatureScale
from plate_det2.utils.parsing import StrictModel, read_toml

MIN_PLATES, MAX_PLATES = 4, 200

Side = Literal["left", "right", "top", "bottom"]
Point = tuple[float, float]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
PlateCount = Annotated[int, Field(ge=MIN_PLATES, le=MAX_PLATES)]
CropSide = Annotated[int, Field(ge=16, le=4096)]

_DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "top": (0, -1), "bottom": (0, 1)}
_TIME_DIGIT_COUNTS = {"%Y": 4, "%y": 2, "%m": 2, "%d": 2, "%j": 3, "%H": 2, "%M": 2, "%S": 2}


class Lens(StrictModel):
    """OpenCV's lens model, in pixels. Points are (N, 2) arrays of x, y."""

    focal_length: float = Field(gt=0)
    center: Point
    k1: float = 0
    k2: float = 0
    k3: float = 0
    p1: float = 0
    p2: float = 0

    @property
    def matrix(self) -> np.ndarray:
        """The (3, 3) camera matrix."""
        x, y = self.center
        return np.array([[self.focal_length, 0, x], [0, self.focal_length, y], [0, 0, 1]])

    @property
    def coefficients(self) -> np.ndarray:
        """The distortion coefficients, in OpenCV's order."""
        return np.array([self.k1, self.k2, self.p1, self.p2, self.k3])

    def distort(self, points: np.ndarray) -> np.ndarray:
        """Map points of the undistorted image to the frame."""
        rays = np.c_[(points - self.center) / self.focal_length, np.ones(len(points))]
        zero_pose = np.zeros(3)
        return cv2.projectPoints(rays, zero_pose, zero_pose, self.matrix, self.coefficients)[0][
            :, 0
        ]

    def undistort(self, points: np.ndarray) -> np.ndarray:
        """Map points of the frame to the undistorted image."""
        criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-4)
        distorted = np.asarray(points, np.float64)[:, None]
        return cv2.undistortImagePoints(distorted, self.matrix, self.coefficients, None, criteria)[
            :, 0
        ]


class CellRegion(StrictModel):
    """The quadrilateral of one cell, in pixels of the distorted frame."""

    name: Name | None = None
    corners: tuple[Point, Point, Point, Point]
    plates: PlateCount
    inlet: Side | None = None

    @field_validator("inlet", mode="before")
    @classmethod
    def _normalize_inlet(cls, inlet: object) -> object:
        return inlet.strip().lower() if isinstance(inlet, str) else inlet

    @field_validator("corners")
    @classmethod
    def _sort_corners(cls, corners: tuple[Point, ...]) -> tuple[Point, ...]:
        """Order the corners clockwise, starting with the two at the top or left end."""
        points = np.array(corners)
        x, y = (points - points.mean(axis=0)).T
        points = points[np.argsort(np.arctan2(y, x))]
        polygon = points.astype(np.float32)
        if not cv2.isContourConvex(polygon) or cv2.contourArea(polygon) < 100:
            raise ValueError("the four corners do not enclose a cell")
        edges = np.linalg.norm(np.roll(points, -1, axis=0) - points, axis=1)
        if edges[::2].sum() > edges[1::2].sum():
            points = np.roll(points, -1, axis=0)
        axis = points[2:].sum(axis=0) - points[:2].sum(axis=0)
        if axis[np.abs(axis).argmax()] < 0:
            points = np.roll(points, 2, axis=0)
        return tuple((x, y) for x, y in points.tolist())

    @model_validator(mode="after")
    def _validate_inlet(self) -> Self:
        if self.inlet and abs(self._inlet_cosine) < 0.5:
            raise ValueError(f'inlet = "{self.inlet}" names a long side of the cell, not an end')
        return self

    @property
    def _inlet_cosine(self) -> float:
        assert self.inlet
        axis = np.sum(self.corners[2:], axis=0) - np.sum(self.corners[:2], axis=0)
        return float(axis @ _DIRECTIONS[self.inlet] / np.linalg.norm(axis))

    @property
    def inlet_first(self) -> bool | None:
        """Whether the inlet is at the end of the first two corners. None if it is not stated."""
        return self._inlet_cosine < 0 if self.inlet else None


class ViewLayout(StrictModel):
    """Cell regions that any number of views share.

    `views` is either a list, in which case "{view}" in a cell's name is replaced by the view's
    name, or a table of the cell names of each view.
    """

    views: list[Name] | dict[Name, list[Name]] = Field(min_length=1)
    cells: list[CellRegion] = Field(min_length=1)
    reference: Path | None = None

    @model_validator(mode="after")
    def _validate_cell_names(self) -> Self:
        if isinstance(self.views, list):
            if not all(cell.name for cell in self.cells):
                raise ValueError("each cell needs a name, unless views is a table of cell names")
            return self
        for view, names in self.views.items():
            if len(names) != len(self.cells):
                raise ValueError(f"view {view} names {len(names)} cells, not {len(self.cells)}")
        return self

    def get_cell_names(self, view: str) -> list[str]:
        """Return the name of each of `cells` in `view`."""
        if isinstance(self.views, dict):
            return self.views[view]
        return [str(cell.name).replace("{view}", view) for cell in self.cells]


class View(StrictModel):
    """One camera position: a layout, and the names of its cells at that position."""

    name: str
    layout: ViewLayout
    cell_names: list[str]


class Site(StrictModel):
    """A plant. `load_site` resolves `manifest` and each `reference` against the site file."""

    name: str = ""
    frame_size: tuple[Annotated[int, Field(gt=0)], Annotated[int, Field(gt=0)]]
    crop_size: tuple[CropSide, CropSide] = (548, 155)
    lens: Lens | None = None
    temperature: TemperatureScale | None = None
    view_pattern: re.Pattern[str] | None = None
    manifest: Path | None = None
    time_format: str | None = None
    layouts: list[ViewLayout] = Field(min_length=1)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.view_pattern and self.view_pattern.groups != 1:
            raise ValueError("view_pattern needs exactly one (group), around the view's name")
        _check_unique("view", [name for layout in self.layouts for name in layout.views])
        _check_unique("cell", [name for view in self.views for name in view.cell_names])
        for corners in (np.array(c.corners) for layout in self.layouts for c in layout.cells):
            if corners.min() < -1 or (corners > self.frame_size).any():
                raise ValueError(f"the corners {corners.tolist()} reach outside frame_size")
        return self

    @field_validator("time_format")
    @classmethod
    def _validate_time_format(cls, time_format: str | None) -> str | None:
        if time_format is None:
            return None
        directives = re.findall("%.?", time_format)
        unique = set(directives)
        if len(unique) < len(directives) or not unique <= _TIME_DIGIT_COUNTS.keys():
            raise ValueError(
                f'expected each of {" ".join(_TIME_DIGIT_COUNTS)} at most once, got "{time_format}"'
            )
        if not (unique & {"%Y", "%y"} and ("%j" in unique or {"%m", "%d"} <= unique)):
            raise ValueError(f'expected a whole date, such as "%Y%m%d_%H%M", got "{time_format}"')
        return time_format

    def parse_capture_time(self, path: Path) -> datetime | None:
        """Return the last time in `path` that matches `time_format`, or None."""
        if self.time_format is None:
            return None
        pattern = re.sub(
            "%.",
            lambda match: rf"\d{{{_TIME_DIGIT_COUNTS[match[0]]}}}",
            re.escape(self.time_format),
        )
        for text in reversed(re.findall(rf"(?=(?<!\d)({pattern}))", path.absolute().as_posix())):
            with suppress(ValueError):
                return datetime.strptime(text, self.time_format)
        return None

    @cached_property
    def views(self) -> list[View]:
        """The views of all layouts, in the order of the file."""
        return [
            View(name=name, layout=layout, cell_names=layout.get_cell_names(name))
            for layout in self.layouts
            for name in layout.views
        ]


def _check_unique(kind: str, names: list[str]) -> None:
    counts = Counter(name.casefold() for name in names)
    for name in names:
        if counts[name.casefold()] > 1:
            raise ValueError(f'more than one {kind} is named "{name}"')


def load_site(source: Site | str | Path, scale: TemperatureScale | None = None) -> Site:
    """Read and validate a site file. `scale` applies if the file has no temperature scale."""
    if isinstance(source, Site):
        site, directory = source, Path()
    else:
        site, directory = read_toml(Path(source), Site), Path(source).parent
    if scale and site.temperature and scale != site.temperature:
        raise InputError(
            f"The temperature scale ({scale}) differs from the site file's ({site.temperature})."
        )
    layouts = [
        layout.model_copy(update={"reference": layout.reference and directory / layout.reference})
        for layout in site.layouts
    ]
    changes = {
        "layouts": layouts,
        "manifest": site.manifest and directory / site.manifest,
        "temperature": site.temperature or scale,
    }
    return Site.model_validate({key: getattr(site, key) for key in Site.model_fields} | changes)
