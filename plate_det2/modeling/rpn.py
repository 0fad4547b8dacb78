"""A region proposal network with the Gaussian NMS and, optionally, the G2-IoU loss."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, batched_nms
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor

from plate_det2.modeling.box_regression import compute_box_losses, get_box_limits, get_iou_loss
from plate_det2.modeling.suppression import GaussianNMS


@PROPOSAL_GENERATOR_REGISTRY.register()
class PlateRPN(RPN):
    """Detectron2's RPN, selecting the proposals of a whole batch at once.

    Args:
        gaussian_nms: None keeps Detectron2's NMS.
        box_reg_loss_type: Detectron2's choices, or "g2iou".
        scale_weight: G2-IoU's lambda.
    """

    @configurable
    def __init__(
        self,
        *,
        gaussian_nms: GaussianNMS | None = None,
        box_reg_loss_type: str = "smooth_l1",
        scale_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.gaussian_nms = gaussian_nms
        self.iou_loss = get_iou_loss(box_reg_loss_type, scale_weight)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        """Return the constructor arguments that `cfg` specifies."""
        return {
            **super().from_config(cfg, input_shape),
            "gaussian_nms": GaussianNMS(cfg) if cfg.MODEL.GAUSSIAN_NMS.PROPOSALS else None,
            "scale_weight": cfg.MODEL.G2IOU.SCALE_WEIGHT,
        }

    def losses(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        gt_labels: list[Tensor],
        deltas: list[Tensor],
        gt_boxes: list[Tensor],
    ) -> dict[str, Tensor]:
        """Compute `RPN.losses`, with the IoU-based box loss if one is set."""
        losses = super().losses(anchors, logits, gt_labels, deltas, gt_boxes)
        if self.iou_loss is not None:
            image_indices, anchor_indices = (torch.stack(gt_labels) == 1).nonzero(as_tuple=True)
            total = compute_box_losses(
                self,
                torch.cat(deltas, dim=1)[image_indices, anchor_indices],
                Boxes.cat(anchors).tensor[anchor_indices],
                torch.stack(gt_boxes)[image_indices, anchor_indices],
            ).sum()
            weight = self.loss_weight.get("loss_rpn_loc", 1.0)
            losses["loss_rpn_loc"] = weight * total / (self.batch_size_per_image * len(gt_labels))
        return losses

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        """Return the proposals of each image after the NMS, by decreasing score."""
        boxes, top_logits, levels = self._decode_top_anchors(anchors, logits, deltas)
        if self.training and not (boxes.sum() + top_logits.sum()).isfinite():
            raise FloatingPointError("The proposals are not finite")
        boxes = boxes.clamp(min=0).minimum(get_box_limits(image_sizes).to(boxes)[:, None])
        is_nonempty = (boxes[..., 2:] - boxes[..., :2] > self.min_box_size).all(dim=-1)
        image_indices, columns = is_nonempty.nonzero(as_tuple=True)
        boxes, top_logits = boxes[image_indices, columns], top_logits[image_indices, columns]

        groups = image_indices * len(anchors) + levels[columns]
        if self.gaussian_nms is None:
            keep = batched_nms(boxes, top_logits, groups, self.nms_thresh)
        else:
            # Probabilities, since scaling a negative logit raises it. No floor, or a healthy
            # image would give the box head no negatives.
            keep, _ = self.gaussian_nms(boxes, top_logits.sigmoid(), groups, min_score=0.0)

        proposals = []
        for index, size in enumerate(image_sizes):
            image_keep = keep[image_indices[keep] == index][: self.post_nms_topk[self.training]]
            proposals.append(
                Instances(
                    size,
                    proposal_boxes=Boxes(boxes[image_keep]),
                    objectness_logits=top_logits[image_keep],
                )
            )
        return proposals

    def _decode_top_anchors(
        self, anchors: list[Boxes], logits: list[Tensor], deltas: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Decode only the K best anchors: boxes (N, K, 4), logits (N, K) and levels (K,)."""
        top_logits, top_deltas, top_anchors, levels = [], [], [], []
        for level, level_logits in enumerate(logits):
            # A tensor, so that an exported model is not tied to one image size.
            anchor_count = torch.as_tensor(level_logits.shape[1])
            top_k: Any = anchor_count.clamp(max=self.pre_nms_topk[self.training])
            level_top_logits, indices = level_logits.float().topk(top_k, dim=1)
            top_logits.append(level_top_logits)
            top_deltas.append(deltas[level].gather(1, indices[..., None].expand(-1, -1, 4)))
            top_anchors.append(anchors[level].tensor[indices])
            levels.append(torch.full_like(indices[0], level))
        boxes = self.box2box_transform.apply_deltas(
            torch.cat(top_deltas, dim=1).flatten(0, 1), torch.cat(top_anchors, dim=1).flatten(0, 1)
        )
        return boxes.view(len(logits[0]), -1, 4), torch.cat(top_logits, dim=1), torch.cat(levels)
