"""A ResNet with a twentieth of ResNet-18's arithmetic, which learns from scratch in minutes."""

from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode
from detectron2.layers import CNNBlockBase, Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet
from detectron2.modeling.backbone.resnet import BasicBlock
from fvcore.nn.weight_init import c2_msra_fill
from torch import Tensor, nn

from plate_det2.modeling.backbone import build_fpn


class DownsampleBlock(CNNBlockBase):
    """One strided convolution. At strides 2 and 4, a whole block would be most of the cost."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, stride=2)
        norm = nn.BatchNorm2d(out_channels)
        self.conv1 = Conv2d(in_channels, out_channels, 3, 2, 1, bias=False, norm=norm)
        c2_msra_fill(self.conv1)

    def forward(self, x: Tensor) -> Tensor:
        """Halve the height and width of (N, C, H, W) features."""
        return self.conv1(x).relu_()


def slim_resnet(
    widths: Sequence[int], blocks: Sequence[int], out_features: Sequence[str]
) -> ResNet:
    """Build the low-latency backbone.

    Args:
        widths: The channel counts at strides 2, 4, 8 and so on. Multiples of 16 suit CPUs best.
        blocks: The basic block count of each stage from stride 8 on.
        out_features: The names of the stages to return, such as "res3".
    """
    if any(np.diff(widths[1:]) <= 0):  # Detectron2's block strides its shortcut only if it widens
        raise ValueError(f"Expected widths that increase from the second entry on, got {widths}")
    stages = [[DownsampleBlock(widths[0], widths[1])]]
    for in_channels, out_channels, block_count in zip(
        widths[1:-1], widths[2:], blocks, strict=True
    ):
        first_block = BasicBlock(in_channels, out_channels, stride=2)
        stages.append(
            [first_block, *(BasicBlock(out_channels, out_channels) for _ in range(block_count - 1))]
        )
    return ResNet(DownsampleBlock(3, widths[0]), stages, out_features=list(out_features))


@BACKBONE_REGISTRY.register()
def build_slim_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Build an FPN on the `slim_resnet` of `MODEL.SLIM_RESNET`."""
    node = cfg.MODEL.SLIM_RESNET
    return build_fpn(slim_resnet(node.WIDTHS, node.BLOCKS, cfg.MODEL.FPN.IN_FEATURES), cfg)
