"""Reduction of the results of many frames to one status for each cell."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from plate_det2.inspection.limits import Limits
from plate_det2.inspection.plates.observations import create_cell_records
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.results import (
    PLATE_LABELS,
    CellResult,
    DeviceFinding,
    FrameResult,
    PlateFinding,
    Status,
)
from plate_det2.inspection.site.schema import Site

_STATUS_ORDER = (Status.HEALTHY, Status.PARTLY_INSPECTED, Status.NOT_INSPECTED, Status.FAULTY)


def select_current_results(frames: Iterable[FrameResult], site: Site | None) -> list[CellResult]:
    """Return one result for each cell, including the cells of `site` that no frame shows."""
    results_by_cell = defaultdict(list)
    for frame in frames:
        for result in frame.cells:
            results_by_cell[result.record.cell].append(result)
    current = {name: _merge_results(results) for name, results in results_by_cell.items()}
    if site is None:
        return list(current.values())
    return [
        current.get(record.cell) or CellResult(record)
        for view in site.views
        for record in create_cell_records(view, Status.NOT_PHOTOGRAPHED)
    ]


def _merge_results(results: list[CellResult]) -> CellResult:
    """Merge the observations of one cell.

    The latest frame gives the status. A fault stays listed until a later frame shows its plate,
    and a frame without a capture time is not known to be later or earlier than any other.
    """
    if len(results) == 1:
        return results[0]
    current = [
        result for result in results if not any(_is_later(other, result) for other in results)
    ]
    open_results = []
    for result in results:
        later = [other for other in results if _is_later(other, result)]
        findings = [
            finding
            for finding in result.findings
            if not any(_shows_plate(other, finding.plate) for other in later)
        ]
        if findings:
            open_results.append(replace(result, findings=findings))
    worst, *others = sorted(open_results or current, key=_get_severity_rank, reverse=True)

    findings = list(worst.findings)
    for other in others:
        plates = {finding.plate for finding in findings}
        findings += [finding for finding in other.findings if finding.plate not in plates]
    reasons = [*worst.record.reasons, *_describe_merge(results, current, worst)]
    record = replace(worst.record, findings=len(findings), reasons=reasons)
    if findings:
        record.worst = max((finding.label for finding in findings), key=PLATE_LABELS.index)
    return replace(worst, record=record, findings=findings)


def _describe_merge(
    results: list[CellResult], current: list[CellResult], selected: CellResult
) -> list[Reason]:
    message = f"photographed {len(results)} times"
    if len(current) > 1:
        message += " in an unknown order, so the worst observation counts"
    reasons = [Reason(ReasonCode.MULTIPLE_FRAMES, message)]
    latest = max(current, key=_get_severity_rank).record
    if all(result.record is not selected.record for result in current):
        message = f"the latest frame, {latest.image}, does not show these plates ({latest.note})"
        reasons.append(Reason(ReasonCode.LATEST_FRAME_UNUSABLE, message))
    faulty = [result for result in results if result.findings]
    if faulty and not selected.findings:
        earlier = max(faulty, key=_get_severity_rank).record
        message = f"{earlier.worst} in the earlier {earlier.image}"
        reasons.append(Reason(ReasonCode.EARLIER_FAULT, message))
    return reasons


def _is_later(first: CellResult, second: CellResult) -> bool:
    first_time, second_time = first.record.captured_at, second.record.captured_at
    return bool(first_time and second_time and first_time.timestamp() > second_time.timestamp())


def _shows_plate(result: CellResult, plate: int | None) -> bool:
    """Return whether `result` measured `plate`. An unnumbered one could be any plate."""
    if result.record.plates_seen == result.record.plates and result.record.status is Status.FAULTY:
        return True
    return plate in result.visible_plates or len(result.visible_plates) == result.record.plates


def _get_severity_rank(result: CellResult) -> tuple[int, int, int]:
    ranks = [PLATE_LABELS.index(finding.label) for finding in result.findings]
    return _STATUS_ORDER.index(result.record.status), max(ranks, default=0), len(ranks)


def sort_findings(
    findings: Iterable[PlateFinding | DeviceFinding], limits: Limits
) -> list[PlateFinding | DeviceFinding]:
    """Return `findings` from the most to the least urgent."""

    def get_urgency(finding: PlateFinding | DeviceFinding) -> tuple[float, ...]:
        if isinstance(finding, DeviceFinding):
            rank = limits.equipment.get_rank(finding.severity)
            return rank, finding.rise_kelvin or 0, finding.peak_celsius or 0
        return PLATE_LABELS.index(finding.label), abs(finding.rise_kelvin or 0), finding.score

    return sorted(findings, key=get_urgency, reverse=True)
