"""The box head's last layers, with the G2-IoU loss and the Gaussian NMS."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, batched_nms
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

from plate_det2.modeling.box_regression import (
    compute_box_losses,
    compute_iou,
    decode_boxes,
    get_box_limits,
    get_iou_loss,
)
from plate_det2.modeling.suppression import GaussianNMS


class PlateOutputLayers(FastRCNNOutputLayers):
    """FastRCNNOutputLayers whose detections also carry `class_scores`, (R, classes).

    Args:
        gaussian_nms: None keeps Detectron2's NMS.
        box_reg_loss_type: Detectron2's choices, or "g2iou".
        scale_weight: G2-IoU's lambda.
        objectness_share: The objectness weight. The probability of an object is the geometric
            mean of the box head's and the proposal's, the latter with this weight.
        iou_targets: an object's class learns the IoU of its predicted box, and the background
            the rest, so that the better box gets the better score.
    """

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        gaussian_nms: GaussianNMS | None = None,
        scale_weight: float = 1.0,
        objectness_share: float = 0.0,
        iou_targets: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        self.gaussian_nms = gaussian_nms
        self.objectness_weight, self.iou_targets = objectness_share, iou_targets
        if iou_targets and (kwargs.get("use_sigmoid_ce") or kwargs.get("use_fed_loss")):
            raise ValueError(
                "IOU_TARGETS (iou_targets) cannot be combined with USE_SIGMOID_CE or USE_FED_LOSS"
            )
        self.iou_loss = get_iou_loss(self.box_reg_loss_type, scale_weight)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        """Return the constructor arguments that `cfg` specifies."""
        return {
            **super().from_config(cfg, input_shape),
            "gaussian_nms": GaussianNMS(cfg) if cfg.MODEL.GAUSSIAN_NMS.DETECTIONS else None,
            "scale_weight": cfg.MODEL.G2IOU.SCALE_WEIGHT,
            "objectness_share": cfg.MODEL.ROI_HEADS.OBJECTNESS_SHARE,
            "iou_targets": cfg.MODEL.ROI_HEADS.IOU_TARGETS,
        }

    def losses(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> dict[str, Tensor]:
        """Compute the classification and box regression losses."""
        losses = super().losses(predictions, proposals)
        if self.iou_targets and proposals:
            gt_classes = torch.cat([image.gt_classes for image in proposals])
            boxes = Boxes.cat([image.proposal_boxes for image in proposals]).tensor
            # The proposals of a negative image have no gt_boxes, and none is foreground.
            gt_boxes = [getattr(image, "gt_boxes", image.proposal_boxes) for image in proposals]
            losses["loss_cls"] = self.loss_weight.get("loss_cls", 1.0) * _compute_class_loss(
                self, predictions, boxes, Boxes.cat(gt_boxes).tensor, gt_classes
            )
        return losses

    def refine_proposals(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> list[Instances]:
        """Replace each proposal's box by the prediction for its most probable class."""
        logits, deltas = predictions
        classes = logits[:, :-1].argmax(dim=1)
        rows = torch.ones_like(classes).cumsum(dim=0) - 1  # a trace would freeze an arange
        boxes, image_indices = self._decode_and_clip(deltas, proposals, rows, classes)
        return [
            Instances(
                image_proposals.image_size,
                **image_proposals.get_fields()
                | {"proposal_boxes": Boxes(boxes[image_indices == index])},
            )
            for index, image_proposals in enumerate(proposals)
        ]

    def box_reg_loss(
        self, proposal_boxes: Tensor, gt_boxes: Tensor, deltas: Tensor, gt_classes: Tensor
    ) -> Tensor:
        """Compute the box loss of the foreground, divided by the number of proposals."""
        return _compute_regression_loss(self, deltas, proposal_boxes, gt_boxes, gt_classes)

    def inference(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> tuple[list[Instances], list[Tensor]]:
        """Return each image's detections, and the index of the proposal that each came from."""
        objectness_logits = None
        if self.objectness_weight:
            objectness_logits = torch.cat([image.objectness_logits for image in proposals])
        class_scores = compute_class_scores(
            predictions[0],
            objectness_logits,
            self.objectness_weight,
            getattr(self, "use_sigmoid_ce", False),
        )
        rows, classes = (class_scores > self.test_score_thresh).nonzero(as_tuple=True)
        boxes, image_indices = self._decode_and_clip(predictions[1], proposals, rows, classes)
        keep, scores = self._apply_nms(
            boxes, class_scores[rows, classes], image_indices * self.num_classes + classes
        )

        limit = self.test_topk_per_image if self.test_topk_per_image >= 0 else None
        detections, proposal_indices = [], []
        for index, image_proposals in enumerate(proposals):
            ranks = (image_indices[keep] == index).nonzero()[:limit, 0]
            image_keep = keep[ranks]
            instances = Instances(image_proposals.image_size, pred_boxes=Boxes(boxes[image_keep]))
            instances.scores, instances.pred_classes = scores[ranks], classes[image_keep]
            instances.class_scores = class_scores[rows[image_keep]]
            detections.append(instances)
            proposal_indices.append(rows[image_keep] - sum(map(len, proposals[:index])))
        return detections, proposal_indices

    def _decode_and_clip(
        self, deltas: Tensor, proposals: list[Instances], rows: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the clipped predicted boxes of `rows`, and their image indices."""
        proposal_boxes = [image_proposals.proposal_boxes.tensor for image_proposals in proposals]
        indices_by_image = [
            torch.full_like(boxes[:, 0], index) for index, boxes in enumerate(proposal_boxes)
        ]
        image_indices = torch.cat(indices_by_image).long()[rows]
        boxes = self._decode_rows(deltas, torch.cat(proposal_boxes), rows, classes)
        limits = get_box_limits([image_proposals.image_size for image_proposals in proposals]).to(
            boxes
        )
        return boxes.clamp(min=0).minimum(limits[image_indices]), image_indices

    def _decode_rows(
        self, deltas: Tensor, proposal_boxes: Tensor, rows: Tensor, classes: Tensor
    ) -> Tensor:
        class_deltas = deltas.reshape(-1, self.bbox_pred.out_features // 4, 4).expand(
            -1, self.num_classes, 4
        )
        return self.box2box_transform.apply_deltas(
            class_deltas[rows, classes], proposal_boxes[rows]
        )

    def _apply_nms(self, boxes: Tensor, scores: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        if self.gaussian_nms is not None:
            return self.gaussian_nms(boxes, scores, groups, float(self.test_score_thresh))
        keep = batched_nms(boxes, scores, groups, self.test_nms_thresh)
        return keep, scores[keep]


def compute_class_scores(
    logits: Tensor,
    objectness_logits: Tensor | None,
    objectness_weight: float,
    uses_sigmoid: bool = False,
) -> Tensor:
    """Convert (..., classes + 1) logits to (..., classes) probabilities, by softmax or sigmoid.

    With an `objectness_weight`, their sum is blended with the sigmoid of the (...)
    `objectness_logits` in a weighted geometric mean.
    """
    logits = logits.float()
    scores = (logits.sigmoid() if uses_sigmoid else logits.softmax(dim=logits.ndim - 1))[..., :-1]
    if objectness_logits is None or not objectness_weight:
        return scores
    ratio = objectness_logits.sigmoid() / scores.sum(dim=-1).clamp(min=1e-6)
    return scores * ratio[..., None] ** objectness_weight


def compute_box_head_losses(
    predictor: FastRCNNOutputLayers,
    predictions: tuple[Tensor, Tensor],
    proposal_boxes: Tensor,
    gt_boxes: Tensor,
    gt_classes: Tensor,
) -> dict[str, Tensor]:
    """Compute the losses of a stock or plate predictor, with fixed shapes.

    Args:
        predictor: Supplies the box transform and the loss settings.
        predictions: (R, classes + 1) logits, and (R, 4) or (R, 4 * classes) deltas.
        proposal_boxes: (R, 4) XYXY.
        gt_boxes: (R, 4) XYXY, valid boxes in every row.
        gt_classes: (R,), with `num_classes` for background and -1 for padding.
    """
    targets = (proposal_boxes, gt_boxes, gt_classes)
    losses = {
        "loss_cls": _compute_class_loss(predictor, predictions, *targets),
        "loss_box_reg": _compute_regression_loss(predictor, predictions[1], *targets),
    }
    return {name: loss * predictor.loss_weight.get(name, 1.0) for name, loss in losses.items()}


def _compute_class_loss(
    predictor: FastRCNNOutputLayers,
    predictions: tuple[Tensor, Tensor],
    proposal_boxes: Tensor,
    gt_boxes: Tensor,
    gt_classes: Tensor,
) -> Tensor:
    logits, deltas = predictions
    log_scores = F.log_softmax(logits.float(), dim=1)
    likelihood = log_scores.gather(1, gt_classes.clamp(min=0)[:, None])[:, 0]
    if getattr(predictor, "iou_targets", False):
        deltas = _select_deltas(deltas.detach(), gt_classes)
        iou = compute_iou(decode_boxes(predictor, deltas, proposal_boxes), gt_boxes)
        likelihood = log_scores[:, -1].lerp(likelihood, iou)  # for background, the two are equal
    return -_average_over_proposals(likelihood * (gt_classes >= 0), gt_classes)


def _compute_regression_loss(
    predictor: FastRCNNOutputLayers,
    deltas: Tensor,
    proposal_boxes: Tensor,
    gt_boxes: Tensor,
    gt_classes: Tensor,
) -> Tensor:
    is_foreground = (gt_classes >= 0) & (gt_classes < predictor.num_classes)
    # Zeroing the other rows' deltas keeps a box that no loss constrains from overflowing.
    deltas = _select_deltas(deltas, gt_classes).where(is_foreground[:, None], 0.0)
    losses = compute_box_losses(predictor, deltas, proposal_boxes, gt_boxes)
    return _average_over_proposals(losses * is_foreground, gt_classes)


def _select_deltas(deltas: Tensor, classes: Tensor) -> Tensor:
    if deltas.shape[1] == 4:
        return deltas
    indices = classes.clamp(0, deltas.shape[1] // 4 - 1)[:, None, None].expand(-1, 1, 4)
    return deltas.unflatten(1, (-1, 4)).gather(1, indices)[:, 0]


def _average_over_proposals(values: Tensor, gt_classes: Tensor) -> Tensor:
    return values.sum() / (gt_classes >= 0).sum().clamp(min=1)
