"""The whole static training forward, and the models that it supports."""

import torch
from detectron2.layers import ROIAlign
from detectron2.layers.batch_norm import NaiveSyncBatchNorm
from detectron2.modeling import GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    FastRCNNOutputLayers,
    MaskRCNNConvUpsampleHead,
)
from torch import Tensor, nn
from torch.nn import functional as F

from plate_det2 import modeling
from plate_det2.data.collate import PaddedBatch
from plate_det2.modeling.amp import autocast_to
from plate_det2.modeling.box_regression import has_static_box_loss
from plate_det2.modeling.static.folding import FoldedBackbone
from plate_det2.modeling.static.heads import compute_roi_losses, sample_rois
from plate_det2.modeling.static.proposals import compute_rpn_losses, select_proposals

# Exact types, since a subclass may override what the static forward replaces.
SUPPORTED_TYPES = {
    "": (GeneralizedRCNN,),
    "proposal_generator": (RPN, modeling.PlateRPN, modeling.DenseRPN),
    "proposal_generator.rpn_head": (StandardRPNHead,),
    "proposal_generator.anchor_generator": (
        DefaultAnchorGenerator,
        modeling.ThinAnchorGenerator,
        modeling.FittedAnchorGenerator,
    ),
    "roi_heads": (StandardROIHeads, modeling.PlateROIHeads),
    "roi_heads.box_head": (FastRCNNConvFCHead,),
    "roi_heads.box_predictor": (FastRCNNOutputLayers, modeling.PlateOutputLayers),
    "roi_heads.mask_head": (MaskRCNNConvUpsampleHead, modeling.DiceMaskHead),
}
# These need per-image outputs or class statistics that the static forward does not compute.
UNSUPPORTED_OPTIONS = (
    "vis_period",
    "keypoint_on",
    "train_on_pred_boxes",
    "use_sigmoid_ce",
    "use_fed_loss",
)


def find_unsupported_part(model: nn.Module) -> str | None:
    """Describe why `StaticRCNN` cannot train `model`, or return None if it can."""
    modules = dict(model.named_modules())
    for name, types in SUPPORTED_TYPES.items():
        if name not in modules and name != "roi_heads.mask_head":
            return f"the model has no {name}"
        if name in modules and type(modules[name]) not in types:
            return f"{name or 'the model'} is a {type(modules[name]).__name__}"
    for name, module in modules.items():
        name = name or "the model"
        if options := [option for option in UNSUPPORTED_OPTIONS if getattr(module, option, False)]:
            return f"{name} has {options[0]} set"
        if isinstance(module, RPN | FastRCNNOutputLayers) and not has_static_box_loss(module):
            return f"the box loss of {name} is neither smooth_l1 nor g2iou"
        if isinstance(module, nn.SyncBatchNorm | NaiveSyncBatchNorm):
            return f"{name} is a synchronized batch norm"
        if ".level_poolers." in name and not (isinstance(module, ROIAlign) and module.aligned):
            return f"{name} is not ROIAlignV2"
    return None


class StaticRCNN:
    """The losses of a `GeneralizedRCNN` as a function of a `PaddedBatch`.

    Args:
        model: A model for which `find_unsupported_part` returns None.
        dtype: The autocast dtype of its convolutions. Box geometry stays in float32.
    """

    def __init__(self, model: GeneralizedRCNN, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self._norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
        self._backbones: dict[tuple[bool, ...], FoldedBackbone] = {}

    def get_norm_modes(self) -> tuple[bool, ...]:
        """Return whether each batch norm uses batch statistics, which changes the operations."""
        return tuple(norm.training for norm in self._norms)

    def compute_losses(self, batch: PaddedBatch, skip_padding: bool = False) -> dict[str, Tensor]:
        """Return the losses that `model(samples)` would, given the same random choices.

        Args:
            batch: On the model's device.
            skip_padding: See `compute_roi_losses`.
        """
        rpn, heads = self.model.proposal_generator, self.model.roi_heads
        features, anchors, logits, deltas = self.run_trunk(batch.images, batch.box_limits)
        rpn_losses = compute_rpn_losses(
            rpn, torch.cat(anchors), torch.cat(logits, dim=1), torch.cat(deltas, dim=1), batch
        )
        proposals, _, is_valid = select_proposals(rpn, anchors, logits, deltas, batch.box_limits)
        rois = sample_rois(heads, proposals, is_valid, batch)
        return (
            compute_roi_losses(heads, features, rois, batch, self.dtype, skip_padding) | rpn_losses
        )

    def run_trunk(
        self, images: Tensor, box_limits: Tensor
    ) -> tuple[dict[str, Tensor], list[Tensor], list[Tensor], list[Tensor]]:
        """Run the backbone and the RPN's head on the first two fields of a `PaddedBatch`.

        Returns:
            The features, and each level's (A, 4) anchors, (N, A) logits and (N, A, 4) deltas.
        """
        rpn = self.model.proposal_generator
        if (norm_modes := self.get_norm_modes()) not in self._backbones:
            self._backbones = {norm_modes: FoldedBackbone(self.model.backbone)}
        images = self._normalize_images(images, box_limits)
        with autocast_to(images.device, self.dtype):
            features = self._backbones[norm_modes](images)
            rpn_features = [features[name] for name in rpn.in_features]
            logits, deltas = rpn.rpn_head(rpn_features)
        logits = [level.permute(0, 2, 3, 1).flatten(1).float() for level in logits]
        deltas = [level.permute(0, 2, 3, 1).reshape(len(images), -1, 4).float() for level in deltas]
        anchors = [boxes.tensor for boxes in rpn.anchor_generator(rpn_features)]
        return features, anchors, logits, deltas

    def _normalize_images(self, images: Tensor, box_limits: Tensor) -> Tensor:
        """Normalize, then pad with zeros, as `GeneralizedRCNN.preprocess_image` does."""
        model, (height, width) = self.model, images.shape[2:]
        images = (images - model.pixel_mean) / model.pixel_std
        limits, device = box_limits[:, None, None, None], images.device
        is_in_rows = torch.arange(height, device=device)[:, None] < limits[..., 1]
        images = images.where(
            is_in_rows & (torch.arange(width, device=device) < limits[..., 0]), 0.0
        )
        multiple = max(model.backbone.size_divisibility, 1)
        images = F.pad(images, (0, -width % multiple, 0, -height % multiple))
        return images.contiguous(memory_format=torch.channels_last)
