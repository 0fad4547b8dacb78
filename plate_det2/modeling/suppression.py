"""The Gaussian NMS as a configurable component of a model."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor

from plate_det2.layers import gaussian_nms

# Tracing would make the number of iterations a constant, so an export compiles the loop.
_traceable_gaussian_nms = torch.jit.script_if_tracing(gaussian_nms)


class GaussianNMS:
    """`layers.gaussian_nms` with fixed parameters.

    Args:
        lower: The greatest IoU that has no effect.
        upper: The greatest IoU that decays a box without removing it.
        sigma: The width of the Gaussian decay.
    """

    @configurable
    def __init__(self, *, lower: float = 0.4, upper: float = 0.85, sigma: float = 0.65) -> None:
        if not (0 <= lower <= upper <= 1 and sigma > 0):
            raise ValueError(
                "The Gaussian NMS needs 0 <= lower <= upper <= 1 and sigma > 0, "
                f"got lower={lower}, upper={upper}, sigma={sigma}"
            )
        self.lower, self.upper, self.sigma = float(lower), float(upper), float(sigma)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return the constructor arguments that `cfg` specifies."""
        node = cfg.MODEL.GAUSSIAN_NMS
        return {"lower": node.LOWER, "upper": node.UPPER, "sigma": node.SIGMA}

    def __call__(
        self, boxes: Tensor, scores: Tensor, groups: Tensor, min_score: float
    ) -> tuple[Tensor, Tensor]:
        """Return the indices and the decayed scores of the selected boxes, by decreasing score."""
        return _traceable_gaussian_nms(
            boxes, scores, groups, self.lower, self.upper, self.sigma, min_score
        )
