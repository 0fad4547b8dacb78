"""The variants of the ablation. Each is a LazyConfig and its overrides."""

from dataclasses import dataclass
from pathlib import Path

from plate_det2.errors import InputError
from plate_det2.model_zoo import CONFIGS


@dataclass(frozen=True)
class Variant:
    """A config at the lean size and, optionally, at the paper's size, with overrides."""

    name: str
    lean: Path
    paper: Path | None = None
    overrides: tuple[str, ...] = ()
    is_single_seed: bool = False


_PLATES = (CONFIGS / "ablation/plates_R_18.py", CONFIGS / "electrolyzer/improved_R_50_FPN.py")
_BOXES, _ANCHORS = "model.roi_heads.box_predictor", "model.proposal_generator.anchor_generator"
_STOCK_NMS = ("model.proposal_generator.gaussian_nms=None",)
_ONLY_LOSS = (*_STOCK_NMS, f"{_ANCHORS}.aspect_ratios=[1.0,2.0]", f"{_ANCHORS}.orientation=both")
_STOCK = (*_ONLY_LOSS, f"{_BOXES}.box_reg_loss_type=smooth_l1", f"{_BOXES}.loss_weight=1.0")

GROUPS = {
    "plates": [
        Variant("stock", *_PLATES, _STOCK),
        Variant("g2iou", *_PLATES, _ONLY_LOSS),
        Variant("g2iou-anchors", *_PLATES, _STOCK_NMS),
        Variant("g2iou-anchors-nms", *_PLATES),
    ],
    "default": [Variant("default", CONFIGS / "auto/faster_rcnn_R_18.py")],
    "losses": [
        Variant(name, *_PLATES, (*_ONLY_LOSS, f"{_BOXES}.box_reg_loss_type={name}"))
        for name in ("giou", "diou", "ciou")
    ],
    "lambda": [
        Variant(f"lambda-{value}", *_PLATES, (*_ONLY_LOSS, f"{_BOXES}.scale_weight={value}"), True)
        for value in (0.25, 0.5, 2.0)
    ],
    "se": [
        Variant(
            "without-se",
            CONFIGS / "lean/mask_rcnn_R_18.py",
            CONFIGS / "power_equipment/mask_rcnn_R_50_FPN.py",
        ),
        Variant(
            "with-se",
            CONFIGS / "ablation/mask_rcnn_SE_R_18.py",
            CONFIGS / "power_equipment/mask_rcnn_SE_R_50_FPN.py",
        ),
    ],
}
BUILTIN_VARIANTS = {variant.name: variant for group in GROUPS.values() for variant in group}


def find_variants(name: str) -> list[Variant]:
    """Resolve the name of a group or of a built-in variant, or the path of a LazyConfig."""
    if name in GROUPS or name in BUILTIN_VARIANTS:
        return GROUPS.get(name) or [BUILTIN_VARIANTS[name]]
    if (path := Path(name)).suffix != ".py" or not path.is_file():
        names = ", ".join(dict.fromkeys([*GROUPS, *BUILTIN_VARIANTS]))
        raise InputError(f"There is no variant {name}. Give a .py config, or one of: {names}.")
    if path.stem in BUILTIN_VARIANTS:
        raise InputError(f"Rename {path}: {path.stem} is the name of a built-in variant.")
    return [Variant(path.stem, path, path)]
