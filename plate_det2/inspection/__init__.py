"""Inspection: from images to a work list of faulty plates or devices. It does not import torch."""

from plate_det2.inspection.equipment.assessment import assess_devices, assess_image
from plate_det2.inspection.inspector import Inspector, inspect
from plate_det2.inspection.limits import Limits
from plate_det2.inspection.plates.metrics import (
    PlateMetrics,
    compute_plate_metrics,
    select_fault_threshold,
)
from plate_det2.inspection.plates.rules import RulesDetector
from plate_det2.inspection.plates.severity import fit_severity_prior
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.results import (
    CellRecord,
    CellResult,
    DeviceFinding,
    FrameResult,
    Inspection,
    PlateFinding,
    Status,
)
from plate_det2.inspection.site.crop_export import cut

__all__ = [
    "CellRecord",
    "CellResult",
    "DeviceFinding",
    "FrameResult",
    "Inspection",
    "Inspector",
    "Limits",
    "PlateFinding",
    "PlateMetrics",
    "Reason",
    "ReasonCode",
    "RulesDetector",
    "Status",
    "assess_devices",
    "assess_image",
    "compute_plate_metrics",
    "cut",
    "fit_severity_prior",
    "inspect",
    "select_fault_threshold",
]
