"""Squeeze-and-excitation in ResNet blocks, as in Wang and Pang (2022)."""

from detectron2.config import CfgNode
from detectron2.layers import CNNBlockBase, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet
from detectron2.modeling.backbone.fpn import build_resnet_fpn_backbone
from torch import Tensor, nn
from torch.nn import functional as F


class SqueezeExcitation(nn.Module):
    """Scale each channel by a gate between 0 and 1. The parameter names are timm's."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden_channels = max(8, channels // reduction)
        self.fc1 = nn.Conv2d(channels, hidden_channels, kernel_size=1)
        self.fc2 = nn.Conv2d(hidden_channels, channels, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        """Gate (N, C, H, W) features."""
        return x * self.fc2(F.relu(self.fc1(x.mean((2, 3), keepdim=True)))).sigmoid()


class SEBlock(CNNBlockBase):
    """The layers of a basic or bottleneck block, with a gate on the branch before the sum."""

    def __init__(self, block: CNNBlockBase, reduction: int) -> None:
        super().__init__(block.in_channels, block.out_channels, block.stride)
        self.branch = [name for name, _ in block.named_children() if name != "shortcut"]
        if not set(self.branch) <= {"conv1", "conv2", "conv3"}:
            raise ValueError("Squeeze-and-excitation does not support deformable convolutions")
        for name in ("shortcut", *self.branch):
            setattr(self, name, getattr(block, name))
        self.se = SqueezeExcitation(block.out_channels, reduction)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to (N, C, H, W) features."""
        out = x
        for name in self.branch[:-1]:
            out = F.relu_(getattr(self, name)(out))
        out = self.se(getattr(self, self.branch[-1])(out))
        return F.relu_(out + (x if self.shortcut is None else self.shortcut(x)))


def add_squeeze_excitation(resnet: ResNet, reduction: int = 16) -> ResNet:
    """Gate every block of `resnet`, in place. The gates learn even in frozen stages."""
    for stage in resnet.stages:
        for index, block in enumerate(stage):
            stage[index] = SEBlock(block, reduction)
    return resnet


def init_identity_se_weights(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries that make the gated `model` compute as a plain ResNet's `weights` do.

    A zeroed last layer makes a gate exactly 1/2, and the branch's last norm is doubled.
    """
    added = {}
    for name, block in model.named_modules():
        if isinstance(block, SEBlock) and f"{name}.se.fc1.weight" not in weights:
            for key, value in block.se.state_dict().items():
                added[f"{name}.se.{key}"] = value * 0 if key.startswith("fc2") else value
            for key in (f"{name}.{block.branch[-1]}.norm.{part}" for part in ("weight", "bias")):
                if key in weights:
                    added[key] = 2 * weights[key]
    return added


@BACKBONE_REGISTRY.register()
def build_se_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Build Detectron2's ResNet-FPN with squeeze-and-excitation in every block."""
    backbone = build_resnet_fpn_backbone(cfg, input_shape)
    add_squeeze_excitation(backbone.bottom_up, cfg.MODEL.RESNETS.SE_REDUCTION)
    return backbone
