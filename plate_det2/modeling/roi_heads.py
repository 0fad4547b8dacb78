"""RoI heads that use PlateOutputLayers."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.structures import Instances
from torch import Tensor

from plate_det2.modeling.box_predictor import PlateOutputLayers
from plate_det2.modeling.poolers import add_box_context, use_gather_roi_align


@ROI_HEADS_REGISTRY.register()
class PlateROIHeads(StandardROIHeads):
    """`StandardROIHeads` with the same weights, and options for G2-IoU and the Gaussian NMS.

    Args:
        masks_per_image: The greatest number of RoIs per image that train the mask head, or 0
            for no limit.
        box_context: The fraction by which proposals are expanded for the box head, so that it
            sees the object's edges.
        second_look: Iterative box refinement: in inference, the box head runs again on its
            predicted boxes.
    """

    @configurable
    def __init__(
        self,
        *,
        masks_per_image: int = 0,
        box_context: float = 0.0,
        second_look: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.masks_per_image, self.refines_boxes = masks_per_image, second_look
        self.box_context = box_context
        if box_context:
            add_box_context(self.box_pooler, box_context)
        for pooler in (self.box_pooler, getattr(self, "mask_pooler", None)):
            if pooler is not None:
                use_gather_roi_align(pooler)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        """Return the constructor arguments that `cfg` specifies."""
        arguments = super().from_config(cfg, input_shape)
        return {
            **arguments,
            "box_predictor": PlateOutputLayers(cfg, arguments["box_head"].output_shape),
            "masks_per_image": cfg.MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE,
            "box_context": cfg.MODEL.ROI_BOX_HEAD.CONTEXT,
            "second_look": cfg.MODEL.ROI_BOX_HEAD.SECOND_LOOK,
        }

    def _forward_box(self, features: dict[str, Tensor], proposals: list[Instances]) -> Any:
        if self.refines_boxes and not self.training:
            levels = [features[name] for name in self.box_in_features]
            pooled = self.box_pooler(
                levels, [image_proposals.proposal_boxes for image_proposals in proposals]
            )
            predictions = self.box_predictor(self.box_head(pooled))
            proposals = self.box_predictor.refine_proposals(predictions, proposals)
        return super()._forward_box(features, proposals)

    def _forward_mask(self, features: dict[str, Tensor], instances: list[Instances]) -> Any:
        if self.training and self.masks_per_image:
            # Sampling puts the foreground first, in random order.
            instances = [image_proposals[: self.masks_per_image] for image_proposals in instances]
        return super()._forward_mask(features, instances)
