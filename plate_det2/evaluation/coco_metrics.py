"""COCO average precision, computed by pycocotools from annotations and predictions in memory."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pydantic import BaseModel, Field

from plate_det2.evaluation.predictions import Prediction
from plate_det2.structures.segmentation import box_to_polygon

IouType = Literal["bbox", "segm"]
# A class name, an XYXY box, and further fields of a COCO annotation.
_CocoObject = tuple[str, Sequence[float], dict[str, Any]]


class AveragePrecision(BaseModel):
    """COCO's AP, AP50 and AP75, in percent.

    Attributes:
        curve: The precision at IoU 0.5, from 0 to 1, at 101 recall values from 0 to 1.
    """

    AP: float
    AP50: float
    AP75: float
    curve: list[float] = Field(exclude=True, default=[])


class PerClassAP(AveragePrecision):
    """The mean over the classes that have annotations, and the values of each such class."""

    per_class: dict[str, AveragePrecision]


def compute_average_precision(
    predictions: Sequence[Prediction],
    class_names: Sequence[str],
    iou_type: IouType,
    max_detections: int | None = None,
) -> PerClassAP:
    """Compute AP over all object areas. See `run_coco_eval` for `max_detections`."""
    coco_eval = run_coco_eval(predictions, class_names, iou_type, max_detections)
    return summarize_coco_eval(coco_eval, class_names)


def run_coco_eval(
    predictions: Sequence[Prediction],
    class_names: Sequence[str],
    iou_type: IouType,
    max_detections: int | None = None,
) -> COCOeval:
    """Match detections to annotations. `evalImgs` is ordered by class, then by image.

    `max_detections` limits the detections per image and class. By default all count, so that the
    limit is the model's own TEST.DETECTIONS_PER_IMAGE.
    """
    counts = [len(prediction.detections) for prediction in predictions]
    max_detections = max_detections or max([1, *counts])
    with contextlib.redirect_stdout(io.StringIO()):
        coco_gt = _build_coco(predictions, class_names, _iter_annotations)
        coco_dt = _build_coco(predictions, class_names, _iter_detections)
        coco_eval = COCOeval(coco_gt, coco_dt, iou_type)
        coco_eval.params.areaRng, coco_eval.params.maxDets = [[0, np.inf]], [max_detections]
        coco_eval.evaluate()
    return coco_eval


def summarize_coco_eval(coco_eval: COCOeval, class_names: Sequence[str]) -> PerClassAP:
    """Accumulate the matches of `run_coco_eval` into AP values."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco_eval.accumulate()
    precision = coco_eval.eval["precision"][..., 0, 0]  # IoU threshold, recall, class
    class_indices = np.flatnonzero(precision[0, 0] >= 0).tolist()
    per_class = {
        class_names[index]: _average_classes(precision[..., [index]]) for index in class_indices
    }
    return PerClassAP(**dict(_average_classes(precision[..., class_indices])), per_class=per_class)


def _average_classes(precision: np.ndarray) -> AveragePrecision:
    curves = precision.sum(axis=2) / max(precision.shape[2], 1)
    ap_by_iou = 100 * curves.mean(axis=1)
    return AveragePrecision(
        AP=ap_by_iou.mean(), AP50=ap_by_iou[0], AP75=ap_by_iou[5], curve=curves[0].tolist()
    )


def _build_coco(
    predictions: Sequence[Prediction],
    class_names: Sequence[str],
    iter_objects: Callable[[Prediction], Iterator[_CocoObject]],
) -> COCO:
    category_ids = {name: index for index, name in enumerate(class_names, start=1)}
    images, annotations = [], list[dict[str, Any]]()
    for image_id, prediction in enumerate(predictions, start=1):
        record = prediction.image
        images.append({"id": image_id, "width": record.width, "height": record.height})
        for label, (x0, y0, x1, y1), fields in iter_objects(prediction):
            if label in category_ids:
                annotations.append(
                    {
                        "id": len(annotations) + 1,  # to pycocotools, 0 means unmatched
                        "image_id": image_id,
                        "category_id": category_ids[label],
                        "bbox": [x0, y0, x1 - x0, y1 - y0],
                        "area": (x1 - x0) * (y1 - y0),
                        **fields,
                    }
                )
    coco = COCO()
    coco.dataset = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": category_id} for category_id in category_ids.values()],
    }
    coco.createIndex()
    return coco


def _iter_annotations(prediction: Prediction) -> Iterator[_CocoObject]:
    for annotation in prediction.image.annotations:
        segmentation = annotation.segmentation or box_to_polygon(annotation.box)
        fields = {"segmentation": segmentation, "iscrowd": int(annotation.is_crowd)}
        yield annotation.label, annotation.box, fields


def _iter_detections(prediction: Prediction) -> Iterator[_CocoObject]:
    detections = prediction.detections
    segmentations: Sequence[Any] = prediction.segmentations or [None] * len(detections)
    columns = (detections.labels.tolist(), detections.boxes.tolist(), detections.scores.tolist())
    for label, box, score, segmentation in zip(*columns, segmentations, strict=True):
        yield label, box, {"score": score, "segmentation": segmentation}
