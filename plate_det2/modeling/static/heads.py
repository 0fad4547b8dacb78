"""The losses of the box head and the mask head, for a padded batch."""

from typing import Any, NamedTuple

import torch
from detectron2.layers import Conv2d
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.poolers import ROIPooler
from torch import Tensor, nn
from torch.nn import functional as F

from plate_det2.data.collate import PaddedBatch
from plate_det2.layers.pyramid_roi_align import pyramid_roi_align
from plate_det2.layers.triton_support import supports_triton
from plate_det2.modeling.amp import autocast_to
from plate_det2.modeling.box_predictor import compute_box_head_losses
from plate_det2.modeling.box_regression import gather_boxes
from plate_det2.modeling.mask_head import compute_mask_loss
from plate_det2.modeling.poolers import expand_boxes
from plate_det2.modeling.static.sampling import match_boxes, sample_labels

# RoIAlign gives zeros, at no cost, for an empty box this far outside the feature map.
OUTSIDE_COORDINATE = -1e4


class RoIs(NamedTuple):
    """Sampled proposals. Every field has the same leading dimensions: (N, S), or (R,) if flat.

    Attributes:
        boxes: XYXY, in a last dimension of 4.
        image_indices: The image of each box.
        gt_indices: Its best object within that image.
        gt_classes: That object's class, `num_classes` for background or -1 for padding.
    """

    boxes: Tensor
    image_indices: Tensor
    gt_indices: Tensor
    gt_classes: Tensor

    def flatten(self, max_per_image: int | None = None) -> "RoIs":
        """Concatenate the first `max_per_image` RoIs of each image."""
        return RoIs(*(field[:, :max_per_image].flatten(0, 1) for field in self))


@torch.no_grad()
def sample_rois(
    heads: StandardROIHeads, proposals: Tensor, is_valid: Tensor, batch: PaddedBatch
) -> RoIs:
    """Label and sample (N, K, 4) proposals. In each image, the foreground comes first."""
    gt_is_valid = batch.gt_classes >= 0
    if heads.proposal_append_gt:
        proposals = torch.cat([proposals, batch.gt_boxes], dim=1)
        is_valid = torch.cat([is_valid, gt_is_valid], dim=1)
    # Padding takes a valid box, so that its losses are finite.
    proposals = proposals.where(is_valid[..., None], batch.gt_boxes[:, :1])
    gt_indices, labels = match_boxes(heads.proposal_matcher, batch.gt_boxes, gt_is_valid, proposals)
    samples = sample_labels(
        labels.masked_fill_(~is_valid, -1), heads.batch_size_per_image, heads.positive_fraction
    )
    gt_indices = gt_indices.gather(1, samples.indices)
    gt_classes = batch.gt_classes.gather(1, gt_indices).where(
        samples.is_positive, heads.num_classes
    )
    image_indices = torch.arange(len(proposals), device=proposals.device)[:, None]
    return RoIs(
        gather_boxes(proposals, samples.indices),
        image_indices.expand_as(gt_indices),
        gt_indices,
        gt_classes.where(samples.is_valid, -1),
    )


def compute_roi_losses(
    heads: StandardROIHeads,
    features: dict[str, Tensor],
    rois: RoIs,
    batch: PaddedBatch,
    dtype: torch.dtype,
    skip_padding: bool,
) -> dict[str, Tensor]:
    """Compute the box head's and the mask head's losses on (N, S) `rois`.

    Args:
        heads: The modules and their settings.
        features: The backbone's output.
        rois: From `sample_rois`.
        batch: The ground truth.
        dtype: The autocast dtype of the two heads.
        skip_padding: Leave padding rows out of the heads. The losses are the same and the
            arithmetic is less, but shapes then depend on values.
    """

    def run_head(
        head: nn.Sequential, pooler: ROIPooler, names: list[str], rois: RoIs, is_used: Tensor
    ) -> tuple[Tensor, RoIs]:
        # A batch norm needs at least one row, so padding stays where there is nothing else.
        is_compact = skip_padding and bool(is_used.any())
        if is_compact:
            rois = RoIs(*(field[is_used] for field in rois))
        context = getattr(heads, "box_context", 0.0) if pooler is heads.box_pooler else 0.0
        boxes = expand_boxes(rois.boxes, context)
        pooled = pool_features(
            pooler, [features[name] for name in names], boxes, rois.image_indices
        )
        with autocast_to(pooled.device, dtype):
            return _run_layers(head, pooled, None if is_compact else is_used).float(), rois

    box_rois = rois.flatten()
    hidden, box_rois = run_head(
        heads.box_head, heads.box_pooler, heads.box_in_features, box_rois, box_rois.gt_classes >= 0
    )
    gt_boxes = batch.gt_boxes[box_rois.image_indices, box_rois.gt_indices]
    losses = compute_box_head_losses(
        heads.box_predictor,
        heads.box_predictor(hidden),
        box_rois.boxes,
        gt_boxes,
        box_rois.gt_classes,
    )
    if not heads.mask_on:
        return losses

    max_per_image = max(1, int(heads.batch_size_per_image * heads.positive_fraction))
    max_per_image = min(getattr(heads, "masks_per_image", 0) or max_per_image, max_per_image)
    rois = rois.flatten(max_per_image)
    rois = rois._replace(gt_classes=rois.gt_classes.where(rois.gt_classes < heads.num_classes, -1))
    logits, rois = run_head(
        heads.mask_head, heads.mask_pooler, heads.mask_in_features, rois, rois.gt_classes >= 0
    )
    targets = crop_gt_masks(batch, rois, logits.shape[-1])
    return losses | {
        "loss_mask": compute_mask_loss(heads.mask_head, logits, targets, rois.gt_classes)
    }


def pool_features(
    pooler: ROIPooler, features: list[Tensor], boxes: Tensor, image_indices: Tensor
) -> Tensor:
    """Compute what `pooler` returns for (R, 4) boxes, without dividing them among levels."""
    rois = torch.cat([image_indices[:, None].float(), boxes], dim=1)
    operators, use_kernel = pooler.level_poolers, supports_triton(boxes.device)
    if len(features) == 1 and not use_kernel:
        return operators[0](features[0].float(), rois)
    sizes = ((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])).sqrt()
    levels = pooler.canonical_level + torch.log2(sizes / pooler.canonical_box_size + 1e-8)
    levels = levels.floor().long().clamp(pooler.min_level, pooler.max_level) - pooler.min_level
    if use_kernel:
        scales = [operator.spatial_scale for operator in operators]
        sampling_ratio = operators[0].sampling_ratio
        return pyramid_roi_align(features, rois, levels, pooler.output_size, scales, sampling_ratio)
    pooled = []
    for level, (feature, operator) in enumerate(zip(features, operators, strict=True)):
        level_boxes = boxes.where((levels == level)[:, None], OUTSIDE_COORDINATE)
        pooled.append(operator(feature.float(), torch.cat([rois[:, :1], level_boxes], dim=1)))
    return sum(pooled[1:], pooled[0])


def crop_gt_masks(batch: PaddedBatch, rois: RoIs, size: int) -> Tensor:
    """Return the (R, size, size) bool mask of each RoI's object, within the RoI's box."""
    gt_boxes = batch.gt_boxes[rois.image_indices, rois.gt_indices][..., None]
    boxes, bitmap_size = rois.boxes[..., None], batch.gt_masks.shape[2]
    centers = (torch.arange(size, device=boxes.device) + 0.5) / size
    points = boxes[:, :2] + (boxes[:, 2:] - boxes[:, :2]) * centers
    fractions = (points - gt_boxes[:, :2]) / (gt_boxes[:, 2:] - gt_boxes[:, :2])
    is_inside = (fractions >= 0) & (fractions < 1)
    x, y = (fractions * bitmap_size).long().clamp(0, bitmap_size - 1).unbind(dim=1)
    image_indices, gt_indices = rois.image_indices[:, None], rois.gt_indices[:, None]
    rows = batch.gt_masks[image_indices, gt_indices, y]
    packed = rows.gather(2, (x >> 3)[:, None].expand(-1, size, -1))
    bits = (1 << (x & 7)).byte() * is_inside[:, 0]
    return (packed & bits[:, None]).bool() & is_inside[:, 1, :, None]


def _run_layers(head: nn.Sequential, x: Tensor, is_used: Tensor | None) -> Tensor:
    """Run `head`, keeping rows that are not `is_used` out of the batch norms' statistics."""
    layer: Any
    for layer in head:
        norm = layer.norm if isinstance(layer, Conv2d) else None
        if is_used is not None and isinstance(norm, nn.BatchNorm2d) and norm.training:
            x = F.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding)
            x = layer.activation(_normalize_rows(norm, x.float(), is_used))
        else:
            x = layer(x)
    return x


def _normalize_rows(norm: nn.BatchNorm2d, x: Tensor, is_used: Tensor) -> Tensor:
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum
    count = is_used.sum() * (x.shape[2] * x.shape[3])
    weights = (is_used / count.clamp(min=1))[:, None]
    mean = (x.sum(dim=(2, 3)) * weights).sum(dim=0)
    centered = x - mean[:, None, None]
    variance = ((centered * centered).sum(dim=(2, 3)) * weights).sum(dim=0)
    with torch.no_grad():
        momentum = (count > 0) * norm.momentum
        norm.running_mean.lerp_(mean, momentum)
        norm.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.addcmul(norm.bias[:, None, None], centered, scale[:, None, None])
