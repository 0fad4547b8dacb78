"""The analysis of one cell: its findings, their numbers, and which plates were measured."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from plate_det2.datasets.builtin_meta import SEVERITIES
from plate_det2.errors import InputError
from plate_det2.images import ImageKind, ThermalImage
from plate_det2.inference.loader import RULES
from plate_det2.inference.protocols import ObjectDetector
from plate_det2.inspection.limits import PlateLimits
from plate_det2.inspection.plates.cell_image import CellImage
from plate_det2.inspection.plates.context import CellContext
from plate_det2.inspection.plates.fault_candidates import InletEvidence, find_inlet_evidence
from plate_det2.inspection.plates.fault_finder import FaultFinder, FaultSearch
from plate_det2.inspection.plates.faults import Fault
from plate_det2.inspection.plates.inlet import measure_port_difference, resolve_inlet
from plate_det2.inspection.plates.numbering import RowAlignment, locate_first_plate
from plate_det2.inspection.plates.slots import Slots
from plate_det2.inspection.plates.validation import is_auto_ranged
from plate_det2.inspection.plates.visibility import Coverage, assess_coverage
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.results import HOT_CELL, PlateFinding
from plate_det2.inspection.site.rectification import get_box_slices
from plate_det2.structures.detections import Detections

# Kelvin from black to white, if the limits do not state it.
ASSUMED_GRAY_RANGE = 64.0
ASSUMED_AUTO_RANGE = 42.0
NO_DETECTIONS = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, str), np.empty((0, 3)))
# In pitches. A narrower fault shows that the stated count is that of every second plate.
MIN_BOX_WIDTH = 0.72
MIN_LINE_WIDTH = 0.5
# Cells rarely have this few cathodes, so such a count needs clearly wide faults.
MAX_UNUSUAL_PLATES, MIN_LINE_WIDTH_IF_UNUSUAL = 30, 0.65
MIN_LONE_INLET_KELVIN = 12.0


@dataclass(frozen=True)
class CellAnalysis:
    """The result of `PlateAnalyzer.analyze_cell`.

    Attributes:
        inlet_first: Whether the inlet is at the start of the cell, or None if that is unknown.
        conflicts: How the image contradicts the stated inlet or plate count.
    """

    findings: list[PlateFinding]
    coverage: Coverage
    inlet_first: bool | None = None
    conflicts: list[Reason] = field(default_factory=list)


class PlateAnalyzer:
    """Combines the measured temperatures, the pattern of the bars and a model's detections.

    Args:
        model: None applies the rules alone.
        limits: If they state F1, F2 or F3, they decide the severities instead of the model.
        min_score: Overrides the score threshold.
    """

    def __init__(
        self,
        model: ObjectDetector | None,
        limits: PlateLimits | None = None,
        min_score: float | None = None,
    ) -> None:
        self.model, self.limits = model, limits or PlateLimits()
        self.fault_finder = FaultFinder(model.info if model else None, self.limits, min_score)
        # Only a grayscale model accepts gray images, and its gain is in levels per kelvin.
        gain = model.info.normalizer.gain if model and model.info.normalizer else None
        self._model_gray_range = 255 / gain if gain else None

    def create_cell(
        self,
        image: ThermalImage,
        plates: int | None,
        inlet_first: bool | None = None,
        is_stretched: bool | None = None,
    ) -> CellImage:
        """Create the `CellImage` of a crop, with the temperature scale that applies.

        `is_stretched` is whether its frame is auto-ranged. By default the crop itself is tested.
        """
        gray_range = self.limits.grey_range
        if not gray_range and (is_auto_ranged(image) if is_stretched is None else is_stretched):
            return CellImage(image, plates, inlet_first, ASSUMED_AUTO_RANGE, is_auto_ranged=True)
        gray_range = gray_range or (self._model_gray_range if self.model else ASSUMED_GRAY_RANGE)
        return CellImage(image, plates, inlet_first, gray_range)

    def get_notices(self, cell: CellImage) -> list[Reason]:
        """Return the assumptions that the severities in `cell` depend on."""
        if not cell.kelvin_per_unit:
            message = (
                "The images have no temperature scale, so only the model inspected them. Runs of "
                "shorts, hot cells and cold plates are not measured."
            )
            return [Reason(ReasonCode.NO_TEMPERATURES, message)]
        if cell.image.kind is not ImageKind.GRAY or self.limits.grey_range:
            return []
        message = (
            f"Severities assume that black to white spans {255 * cell.kelvin_per_unit:.0f} K. "
        )
        if cell.is_auto_ranged:
            message += (
                "The images look auto-ranged: export them with a fixed range, or radiometric."
            )
            return [Reason(ReasonCode.AUTO_RANGED, message)]
        message += "Give the true grey_range in a --limits file."
        return [] if self.model else [Reason(ReasonCode.GRAY_RANGE_ASSUMED, message)]

    def detect(self, cells: Sequence[CellImage]) -> list[Detections]:
        """Return the model's raw detections in each cell, or none without a model."""
        if self.model:
            return self.model.batch([self._get_input(cell) for cell in cells], all_candidates=True)
        for cell in cells:
            if cell.kelvin_per_unit is None:
                is_counts = cell.image.kind is ImageKind.COUNTS
                remedy = (
                    "State their unit, or gain and offset"
                    if is_counts
                    else "Export grayscale or radiometric"
                )
                raise InputError(
                    f"{cell.image.path or 'The image'} holds {cell.image.kind.description}, which "
                    f"rules cannot read as temperatures. {remedy}."
                )
        return [NO_DETECTIONS] * len(cells)

    def _get_input(self, cell: CellImage) -> ThermalImage:
        """Undo the stretch of an auto-ranged image, which would raise the model's severities."""
        if not (cell.is_auto_ranged and self._model_gray_range):
            return cell.image
        scale = min(1, ASSUMED_AUTO_RANGE / self._model_gray_range)
        return replace(cell.image, pixels=np.rint(cell.image.pixels * scale).astype(np.uint8))

    def analyze_cell(
        self, cell: CellImage, detections: Detections, context: CellContext | None = None
    ) -> CellAnalysis:
        """Analyze a cell with a stated plate count, given its result of `detect`."""
        assert cell.plates
        context = context or CellContext(cell)
        search = self.fault_finder.find_faults(context, detections)
        pitch_conflict = None
        if dense_search := self._search_at_half_pitch(search, detections):
            search, count = dense_search, len(dense_search.cell.visible_row)
            message = f"the cell shows about {count} plates, not {cell.plates}"
            pitch_conflict = RowAlignment(None, Reason(ReasonCode.PLATE_COUNT_CONFLICT, message))
        class_names = self.model.info.class_names if self.model else SEVERITIES
        boxes = cell.transpose_boxes(detections.boxes)
        evidence = find_inlet_evidence(detections, boxes, class_names, cell.length)
        inlet_first, inlet_conflict = self._resolve_inlet(search, evidence)

        alignment = RowAlignment(None, Reason(ReasonCode.NO_BARS, "no hanger bars are visible"))
        reference_row = context.measure_reference_row(search.slots) if search.faults else None
        if cell.bars:
            alignment = pitch_conflict or locate_first_plate(
                search.slots,
                cell.plates,
                search.fault_slots,
                evidence.positions,
                context.get_expected_center,
                inlet_first,
                reference_row,
            )
        faults = list(
            _exclude_surroundings(search, alignment, cell.plates, reference_row is not None)
        )
        coverage = assess_coverage(search, alignment, inlet_first)
        if pitch_conflict:
            coverage = Coverage(min(cell.plates, coverage.visible_count))
        findings = [
            _create_finding(
                search,
                fault,
                _get_plate_number(cell.plates, fault, alignment, inlet_first, inlet_conflict),
            )
            for fault in sorted(faults, key=lambda fault: fault.index, reverse=inlet_first is False)
        ]
        if hot_cell := self._find_hot_cell(context, search):
            findings.insert(0, hot_cell)
        return CellAnalysis(
            findings, coverage, inlet_first, [inlet_conflict] if inlet_conflict else []
        )

    def _search_at_half_pitch(
        self, search: FaultSearch, detections: Detections
    ) -> FaultSearch | None:
        """Return the search at twice the plate count, if the faults show that count to be right.

        The bars alone cannot show it, since anode bars can look exactly like cathode bars.
        """
        cell = search.cell
        if not cell.bars or cell.bars.has_fundamental or not cell.plates:
            return None
        if search.box_width is not None:
            is_wide = search.box_width >= MIN_BOX_WIDTH
        else:
            is_unusual = cell.plates <= MAX_UNUSUAL_PLATES
            min_width = MIN_LINE_WIDTH_IF_UNUSUAL if is_unusual else MIN_LINE_WIDTH
            is_wide = bool(search.faults) and search.measure_line_width() >= min_width
        if is_wide:
            return None
        dense_cell = self.create_cell(
            cell.image, 2 * cell.plates, cell.inlet_first, cell.is_auto_ranged
        )
        dense_search = self.fault_finder.find_faults(CellContext(dense_cell), detections)
        return dense_search if search.faults or dense_search.has_severe_fault else None

    def _resolve_inlet(
        self, search: FaultSearch, evidence: InletEvidence
    ) -> tuple[bool | None, Reason | None]:
        cell, slots, difference = search.cell, search.slots, 0.0
        sign = {"inlet": 1, "outlet": -1, "either": 0}[self.limits.warmer_port]
        if sign and cell.bars and cell.inlet_first is not None and (row := search.row):
            start, end = slots.centers[[row.first, row.last]] + np.array([-0.5, 0.5]) * slots.pitch
            difference = sign * measure_port_difference(cell, start, end)
            # A cover over the inlet would leave the outlet as the warmer port.
            if row.length < (cell.plates or 0) and abs(difference) < MIN_LONE_INLET_KELVIN:
                difference = 0.0
        return resolve_inlet(cell.inlet_first, evidence.inlet_first, difference)

    def _find_hot_cell(self, context: CellContext, search: FaultSearch) -> PlateFinding | None:
        cell = context.cell
        if not cell.bars or any(run.is_cell_wide for run in search.runs):
            return None
        rise, limit = context.measure_cell_rise(), self.limits.hot_cell
        message = f"the whole cell is {rise:.0f} K warmer than the other cells or its reference"
        if rise < limit and not search.runs:
            rise, limit = context.measure_unexplained_contrast(), self.limits.bar_contrast
            message = (
                f"most bars differ by {rise:.0f} K from the gaps, as if all the plates "
                "were shorted. If healthy bars do, raise bar_contrast in a --limits file"
            )
        if rise < limit:
            return None
        image = cell.image
        return PlateFinding(
            image=str(image.path or ""),
            label=HOT_CELL,
            score=round(rise / (rise + limit), 3),
            captured_at=image.captured_at,
            peak_celsius=None if image.celsius is None else round(float(image.celsius.max()), 1),
            rise_kelvin=None if image.celsius is None else round(float(rise), 1),
            x1=0.0,
            y1=0.0,
            x2=float(image.size[0]),
            y2=float(image.size[1]),
            found_by=RULES,
            reasons=[Reason(ReasonCode.HOT_CELL, message)],
        )


def _exclude_surroundings(
    search: FaultSearch, alignment: RowAlignment, plates: int, is_confirmed: bool
) -> Iterator[Fault]:
    """Drop the rules' faults on a wall or a port, and demote those of a model."""
    if alignment.first is None:
        yield from search.faults
        return
    for fault in search.faults:
        distance = max(alignment.first - fault.index, fault.index - alignment.first - plates + 1)
        # Unless the reference confirms the row, a hot line next to it may be its end plate.
        if distance < 1 or (distance < 1.5 and not is_confirmed and search.is_line(fault)):
            yield fault
        elif fault.found_by != RULES and not is_confirmed:
            yield replace(fault, label="F1") if fault.is_on_plate else fault


def _get_plate_number(
    plates: int,
    fault: Fault,
    alignment: RowAlignment,
    inlet_first: bool | None,
    inlet_conflict: Reason | None,
) -> int | Reason:
    """Return the plate's number from the inlet, or the reason for withholding it."""
    if alignment.first is None:
        assert alignment.failure
        return alignment.failure
    if not fault.is_on_plate:
        return Reason(ReasonCode.BETWEEN_PLATES, "it lies between two plates")
    from_start = int(fault.index) - alignment.first + 1
    from_end = plates + 1 - from_start
    if min(from_start, from_end) < 1:
        return Reason(ReasonCode.OUTSIDE_ROW, "it lies beyond the row of plates")
    if inlet_first is None:
        cause = inlet_conflict or Reason(ReasonCode.INLET_UNKNOWN, "the inlet end is not known")
        detail = f"it is plate {from_start} from one end and {from_end} from the other"
        return Reason(cause.code, f"{cause.message} ({detail})")
    return from_start if inlet_first else from_end


def _create_finding(search: FaultSearch, fault: Fault, number: int | Reason) -> PlateFinding:
    cell, image = search.cell, search.cell.image
    area = _get_center_area(cell, search.slots, fault)
    x1, y1, x2, y2 = (round(value, 1) for value in cell.transpose_boxes(fault.box).tolist())
    reasons = list(fault.reasons)
    if isinstance(number, Reason):
        reasons.append(Reason(number.code, f"no number: {number.message}"))
    celsius = image.celsius
    return PlateFinding(
        image=str(image.path or ""),
        plate=None if isinstance(number, Reason) else number,
        label=fault.label,
        score=round(fault.score, 3),
        captured_at=image.captured_at,
        peak_celsius=None if celsius is None else round(float(celsius[area].max()), 1),
        rise_kelvin=None if celsius is None or fault.rise is None else round(fault.rise, 1),
        saturated=None if image.saturated is None else bool(image.saturated[area].any()),
        x1=x1,
        y1=y1,
        x2=x2,
        y2=y2,
        found_by=fault.found_by,
        reasons=reasons,
    )


def _get_center_area(cell: CellImage, slots: Slots, fault: Fault) -> tuple[slice, slice]:
    """Return the middle half of the plate's box, which excludes its hot neighbors."""
    x = np.interp(fault.index, np.arange(len(slots)), slots.centers)
    box = np.array([x - slots.pitch / 4, fault.box[1], x + slots.pitch / 4, fault.box[3]])
    return get_box_slices(cell.transpose_boxes(box), cell.image.size)
