"""Checks on a built model: ignored arguments, and parts that cannot be exported."""

from collections.abc import Iterator
from typing import NamedTuple

from detectron2.modeling import GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.roi_heads import CascadeROIHeads

from plate_det2.errors import InputError
from plate_det2.modeling import DenseRPN

RPN_KEY, PREDICTOR_KEY = "model.proposal_generator", "model.roi_heads.box_predictor"


class IgnoredSetting(NamedTuple):
    """A setting's key in both config styles, and why it cannot take effect."""

    yacs_key: str
    lazy_key: str
    reason: str


def check_model_arguments(model: GeneralizedRCNN, is_lazy: bool) -> None:
    """Raise an `InputError` that names a setting that `model` would ignore or fail on."""
    for setting in _find_ignored_settings(model):
        key = setting.lazy_key if is_lazy else setting.yacs_key
        raise InputError(f"{key} cannot take effect: {setting.reason}.")


def find_unexportable_part(model: GeneralizedRCNN) -> str | None:
    """Describe why the ONNX export cannot trace `model`, or return None."""
    heads = model.roi_heads
    if isinstance(heads, CascadeROIHeads) or not isinstance(heads, StandardROIHeads):
        return f"its RoI heads are {type(heads).__name__}, and the export needs StandardROIHeads"
    return None


def _find_ignored_settings(model: GeneralizedRCNN) -> Iterator[IgnoredSetting]:
    rpn = model.proposal_generator
    if isinstance(rpn, DenseRPN):
        matcher = rpn.anchor_matcher
        for yacs_name, lazy_name, value, default in (
            ("IOU_THRESHOLDS", "anchor_matcher", list(matcher.thresholds[1:-1]), [0.3, 0.7]),
            ("IOU_LABELS", "anchor_matcher", list(matcher.labels), [0, -1, 1]),
            ("BATCH_SIZE_PER_IMAGE", "batch_size_per_image", rpn.batch_size_per_image, 256),
            ("POSITIVE_FRACTION", "positive_fraction", rpn.positive_fraction, 0.5),
            ("BOUNDARY_THRESH", "anchor_boundary_thresh", rpn.anchor_boundary_thresh, -1),
        ):
            if value != default:
                reason = f"it is {value}, but DenseRPN neither matches nor samples anchors by IoU"
                yield IgnoredSetting(f"MODEL.RPN.{yacs_name}", f"{RPN_KEY}.{lazy_name}", reason)

    nms_reason = "the Gaussian NMS replaces that threshold. Set its own thresholds, or disable it"
    if getattr(rpn, "gaussian_nms", None) and rpn.nms_thresh != 0.7:
        yield IgnoredSetting("MODEL.RPN.NMS_THRESH", f"{RPN_KEY}.nms_thresh", nms_reason)
    for module in model.roi_heads.modules():
        if getattr(module, "gaussian_nms", None) and module.test_nms_thresh != 0.5:
            lazy_key = f"{PREDICTOR_KEY}.test_nms_thresh"
            yield IgnoredSetting("MODEL.ROI_HEADS.NMS_THRESH_TEST", lazy_key, nms_reason)

    for modules, yacs_key, lazy_key, class_name in (
        ([rpn], "MODEL.RPN", RPN_KEY, "PlateRPN"),
        (model.roi_heads.modules(), "MODEL.ROI_BOX_HEAD", PREDICTOR_KEY, "PlateROIHeads"),
    ):
        for module in modules:
            is_stock = type(module).__module__.startswith("detectron2.")
            if is_stock and getattr(module, "box_reg_loss_type", None) == "g2iou":
                reason = f"{type(module).__name__} has no g2iou loss. Use {class_name}"
                keys = f"{yacs_key}.BBOX_REG_LOSS_TYPE", f"{lazy_key}.box_reg_loss_type"
                yield IgnoredSetting(*keys, reason)
