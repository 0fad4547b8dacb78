"""Plain tensor functions, usable without Detectron2."""

from plate_det2.layers.g2iou import g2iou_loss
from plate_det2.layers.nms import gaussian_nms
from plate_det2.layers.roi_align import gather_roi_align

__all__ = ["g2iou_loss", "gather_roi_align", "gaussian_nms"]
