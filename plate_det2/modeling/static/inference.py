"""Inference on a whole batch at once, with a few hundred kernel launches whatever its size."""

from collections.abc import Sequence

import numpy as np
import torch
from detectron2.modeling import StandardROIHeads
from torch import Tensor

from plate_det2.layers.padded_nms import padded_nms
from plate_det2.modeling.amp import autocast_to
from plate_det2.modeling.box_predictor import compute_class_scores
from plate_det2.modeling.box_regression import decode_boxes, gather_boxes
from plate_det2.modeling.poolers import expand_boxes
from plate_det2.modeling.static.heads import pool_features
from plate_det2.modeling.static.proposals import get_nms_thresholds, select_proposals
from plate_det2.modeling.static.rcnn import StaticRCNN
from plate_det2.structures.detections import RawDetections

# The mask head runs on a multiple of this many RoIs, since cuDNN builds a plan for each shape.
MASK_BATCH_MULTIPLE = 64


def stack_images(
    images: Sequence[np.ndarray], input_format: str | None, device: torch.device
) -> Tensor:
    """Copy gray (H, W) or BGR (H, W, 3) images of one size to `device`, as (N, 3, H, W)."""
    tensors = [
        torch.tensor(np.atleast_3d(np.ascontiguousarray(image)), device=device) for image in images
    ]
    batch = torch.stack([tensor.expand(-1, -1, 3) for tensor in tensors]).permute(0, 3, 1, 2)
    return batch.flip(1) if input_format == "RGB" else batch


@torch.no_grad()
def detect_batch(model: StaticRCNN, images: Tensor, min_score: float) -> list[RawDetections]:
    """Compute the detections of `GeneralizedRCNN.inference`, before its post-processing.

    Args:
        model: In eval mode.
        images: (N, C, H, W) on the model's device, none of them padded.
        min_score: Detections with a lower score are left out.
    """
    rpn, heads = model.model.proposal_generator, model.model.roi_heads
    predictor, (height, width) = heads.box_predictor, images.shape[2:]
    limits = torch.tensor([[width, height] * 2] * len(images), device=images.device).float()
    features, anchors, rpn_logits, deltas = model.run_trunk(images, limits)
    proposals, objectness_logits, is_valid = select_proposals(
        rpn, anchors, rpn_logits, deltas, limits
    )

    logits, class_boxes = _predict_boxes(model, features, proposals, limits)
    if getattr(heads, "refines_boxes", False):
        best_classes = logits[..., :-1].argmax(dim=2)[..., None, None].expand(-1, -1, 1, 4)
        proposals = class_boxes.gather(2, best_classes)[:, :, 0]
        logits, class_boxes = _predict_boxes(model, features, proposals, limits)
    objectness_weight = getattr(predictor, "objectness_weight", 0.0)
    class_scores = compute_class_scores(logits, objectness_logits, objectness_weight)

    # Each image and class is one group of the NMS.
    proposal_count, threshold = proposals.shape[1], predictor.test_score_thresh
    scores = class_scores.where(is_valid[..., None] & (class_scores > threshold), -1.0).mT
    boxes = class_boxes.transpose(1, 2).flatten(1, 2)
    limit = predictor.test_topk_per_image
    limit = boxes.shape[1] if limit < 0 else min(limit, boxes.shape[1])
    scores = padded_nms(
        boxes.reshape(-1, proposal_count, 4),
        scores.reshape(-1, proposal_count),
        *get_nms_thresholds(predictor, predictor.test_nms_thresh),
        limit,
    )
    scores, indices = scores.view(len(images), -1).topk(limit, dim=1)
    boxes, classes = gather_boxes(boxes, indices), indices // proposal_count
    rows = (indices % proposal_count)[..., None].expand(-1, -1, heads.num_classes)
    class_scores = class_scores.gather(1, rows)
    if not hasattr(predictor, "gaussian_nms"):  # stock heads keep only the detected class's score
        class_scores = torch.zeros_like(class_scores).scatter(
            2, classes[..., None], scores[..., None]
        )

    image_indices, ranks = (scores >= max(threshold, min_score)).nonzero(as_tuple=True)
    fields = [field[image_indices, ranks] for field in (boxes, scores, classes, class_scores)]
    if heads.mask_on:
        fields.append(
            _predict_masks(heads, features, fields[0], fields[2], image_indices, model.dtype)
        )
    counts = image_indices.bincount(minlength=len(images)).tolist()
    by_image = zip(*(field.cpu().split(counts) for field in fields), strict=True)
    return [RawDetections(*(field.numpy() for field in image_fields)) for image_fields in by_image]


def _predict_boxes(
    model: StaticRCNN, features: dict[str, Tensor], proposals: Tensor, limits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (N, K, classes + 1) logits and the clipped (N, K, classes, 4) boxes."""
    heads, (image_count, proposal_count, _) = model.model.roi_heads, proposals.shape
    image_indices = torch.arange(image_count, device=limits.device).repeat_interleave(
        proposal_count
    )
    boxes = expand_boxes(proposals.flatten(0, 1), getattr(heads, "box_context", 0.0))
    levels = [features[name] for name in heads.box_in_features]
    pooled = pool_features(heads.box_pooler, levels, boxes, image_indices)
    with autocast_to(pooled.device, model.dtype):
        hidden = heads.box_head(pooled)
    logits, deltas = heads.box_predictor(hidden.float())
    deltas = deltas.view(image_count, proposal_count, -1, 4)
    boxes = decode_boxes(heads.box_predictor, deltas, proposals[:, :, None].expand_as(deltas))
    boxes = boxes.clamp(min=0).minimum(limits[:, None, None])
    return logits.view(image_count, proposal_count, -1), boxes.expand(-1, -1, heads.num_classes, 4)


def _predict_masks(
    heads: StandardROIHeads,
    features: dict[str, Tensor],
    boxes: Tensor,
    classes: Tensor,
    image_indices: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Return the (R, M, M) mask probabilities of (R, 4) boxes."""
    count = len(boxes)
    padding = -count % MASK_BATCH_MULTIPLE if count else 1
    boxes = torch.cat([boxes, boxes.new_zeros(padding, 4)])
    image_indices = torch.cat([image_indices, image_indices.new_zeros(padding)])
    levels = [features[name] for name in heads.mask_in_features]
    pooled = pool_features(heads.mask_pooler, levels, boxes, image_indices)
    with autocast_to(pooled.device, dtype):
        logits = heads.mask_head.layers(pooled)
    rows = torch.arange(count, device=boxes.device)
    return logits[rows, classes.clamp(max=logits.shape[1] - 1)].float().sigmoid()
