"""Anchor generators for thin objects."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ANCHOR_GENERATOR_REGISTRY
from detectron2.modeling.anchor_generator import BufferList, DefaultAnchorGenerator


@ANCHOR_GENERATOR_REGISTRY.register()
class ThinAnchorGenerator(DefaultAnchorGenerator):
    """The anchors of Zhu et al. (2022), oriented to suit the cells.

    Each aspect ratio counts as an elongation, so 4 and 0.25 both mean 1:4.

    Args:
        orientation: "tall" for the plates of a horizontal cell, "wide" for a vertical one,
            or "both". "auto" gives both, unless training has set it from the data.
    """

    @configurable
    def __init__(
        self, *, aspect_ratios: Sequence[Any], orientation: str = "auto", **kwargs: Any
    ) -> None:
        signs = {"tall": [1], "wide": [-1], "both": [1, -1], "auto": [1, -1]}
        if orientation not in signs:
            raise ValueError(f"Expected orientation in {list(signs)}, got {orientation!r}")
        levels = aspect_ratios if isinstance(aspect_ratios[0], Sequence) else [aspect_ratios]
        oriented_ratios = [
            sorted(
                {max(ratio, 1 / ratio) ** sign for ratio in level for sign in signs[orientation]}
            )
            for level in levels
        ]
        super().__init__(aspect_ratios=oriented_ratios, **kwargs)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: list[ShapeSpec]) -> dict[str, Any]:
        """Return the constructor arguments that `cfg` specifies."""
        arguments = super().from_config(cfg, input_shape)
        return {**arguments, "orientation": cfg.MODEL.ANCHOR_GENERATOR.ORIENTATION}


@ANCHOR_GENERATOR_REGISTRY.register()
class FittedAnchorGenerator(DefaultAnchorGenerator):
    """Anchors of given shapes, such as those of `autoconfig.anchors.fit_level_anchors`.

    Args:
        shapes: for each level, equally many (width, height) in input pixels. Without any, each
            level has squares of 4, 8 and 16 strides.
    """

    @configurable
    def __init__(
        self, *, shapes: Sequence[Any], strides: Sequence[int], offset: float = 0.5
    ) -> None:
        super().__init__(sizes=[1], aspect_ratios=[1], strides=strides, offset=offset)
        shapes = shapes or [
            [(multiple * stride, multiple * stride) for multiple in (4, 8, 16)]
            for stride in strides
        ]
        if len(shapes) != len(strides):
            raise ValueError(f"Expected anchor shapes for {len(strides)} levels, got {len(shapes)}")
        halves = [torch.tensor([list(shape) for shape in level]) / 2 for level in shapes]
        self.cell_anchors = BufferList([torch.cat([-half, half], dim=1) for half in halves])

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: list[ShapeSpec]) -> dict[str, Any]:
        """Return the constructor arguments that `cfg` specifies."""
        return {
            "shapes": cfg.MODEL.ANCHOR_GENERATOR.SHAPES,
            "strides": [shape.stride for shape in input_shape],
            "offset": cfg.MODEL.ANCHOR_GENERATOR.OFFSET,
        }


def sizes_for_strides(strides: Sequence[int]) -> list[list[int]]:
    """Return one anchor size of four strides per level, as in FPN and Zhu et al. (2022)."""
    return [[4 * stride] for stride in strides]


def anchors_per_location(generator: DefaultAnchorGenerator) -> int:
    """Return the anchor count for a LazyConfig's RPN head, which may depend on the data."""
    return generator.num_anchors[0]
