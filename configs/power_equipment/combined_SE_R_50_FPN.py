"""Both papers at once, which neither tried: the SE Mask R-CNN with G2-IoU and the Gaussian NMS."""

from detectron2.config import LazyCall as L

from plate_det2.modeling import GaussianNMS, PlateOutputLayers, PlateROIHeads, PlateRPN

from .mask_rcnn_SE_R_50_FPN import dataloader, lr_multiplier, model, optimizer, train

model.proposal_generator.update(_target_=PlateRPN, gaussian_nms=L(GaussianNMS)())
model.roi_heads._target_ = PlateROIHeads
model.roi_heads.box_predictor.update(
    _target_=PlateOutputLayers, box_reg_loss_type="g2iou", gaussian_nms=L(GaussianNMS)()
)
train.output_dir = "output/combined_SE_R_50_FPN"
