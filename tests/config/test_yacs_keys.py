"""Each of Detectron2's default keys is read, or is rejected by name."""

import pytest
import torch
from detectron2.config import get_cfg

from plate_det2.config import YacsAdapter, load_config
from plate_det2.config.yacs_keys import get_value, iter_leaf_keys
from plate_det2.config.yacs_support import record_reads
from plate_det2.errors import InputError
from plate_det2.model_zoo import CONFIGS
from plate_det2.modeling.config import get_default_config
from tests.helpers.detectron2_configs import TINY_RESNET

MASK_RCNN = CONFIGS / "power_equipment/mask_rcnn_R_50_FPN.yaml"
# The recording does not see these being read, from a copy of the config or at a later step.
UNRECORDED_KEYS = (
    *("VERSION", "TEST.EXPECTED_RESULTS", "SOLVER.REFERENCE_WORLD_SIZE", "SOLVER.CLIP_GRADIENTS."),
    *("DATALOADER.REPEAT_SQRT", "FLOAT32_PRECISION"),
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER",  # read only with USE_FED_LOSS
)
# Each group selects the components or the options that read further keys.
VARIANTS = (
    "INPUT.CROP.ENABLED True",
    "MODEL.ROI_HEADS.NAME CascadeROIHeads MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG True "
    "SOLVER.LR_SCHEDULER_NAME WarmupCosineLR",
    *(["SOLVER.LR_SCHEDULER_NAME WarmupStepWithFixedGammaLR"] * ("NUM_DECAYS" in get_cfg().SOLVER)),
)


def collect_read_keys(overrides, monkeypatch):
    read_keys = set()
    cfg = load_config(MASK_RCNN, [*TINY_RESNET, *overrides.split()]).config
    adapter = YacsAdapter(record_reads(cfg, read_keys))
    model = adapter.build_model()
    read_keys.clear()  # Copying the config has read every key.
    _ = adapter.options, adapter.get_resize_spec(), adapter.build_augmentations()
    adapter.build_optimizer(model)
    with monkeypatch.context() as patch:
        patch.setattr(type(adapter.config), "clone", lambda self: self)
        adapter.build_lr_multiplier()
    return read_keys | adapter._read_keys


def is_rejected(key):
    cfg = get_default_config()
    parent_key, _, name = key.rpartition(".")
    (get_value(cfg, parent_key) if parent_key else cfg)[name] = "changed"
    try:
        YacsAdapter.check_supported(type("Adapter", (), {"config": cfg}))
    except InputError as error:
        return key in str(error)
    return False


def test_every_default_key_is_read_or_rejected(monkeypatch):
    read_keys = set().union(*(collect_read_keys(variant, monkeypatch) for variant in VARIANTS))
    keys = list(iter_leaf_keys(get_cfg()))
    assert len(keys) > 150
    assert "GLOBAL.HACK" not in read_keys
    unread_keys = [key for key in keys if key not in read_keys]
    ignored_keys = [key for key in unread_keys if not is_rejected(key)]
    assert [key for key in ignored_keys if not key.startswith(UNRECORDED_KEYS)] == []


@pytest.mark.parametrize(
    "key", ["TEST.AUG.ENABLED", "TEST.PRECISE_BN.ENABLED", "MODEL.LOAD_PROPOSALS"]
)
def test_unsupported_key_is_named(key):
    with pytest.raises(InputError, match=key):
        load_config(MASK_RCNN, [key, "True"]).check_supported()


def test_clip_gradients_takes_effect():
    overrides = [
        "SOLVER.CLIP_GRADIENTS.ENABLED",
        "True",
        "SOLVER.CLIP_GRADIENTS.CLIP_VALUE",
        "0.25",
    ]
    adapter = load_config(MASK_RCNN, [*TINY_RESNET, *overrides])
    model = adapter.build_model()
    bias = model.roi_heads.box_predictor.cls_score.bias
    bias.grad = torch.ones_like(bias)
    adapter.build_optimizer(model).step()
    assert (bias.grad == 0.25).all()


def test_sigmoid_loss_scores_with_sigmoid_or_is_rejected_by_name():
    from detectron2.structures import Boxes, Instances

    overrides = [
        "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE",
        "True",
        "MODEL.ROI_HEADS.NAME",
        "PlateROIHeads",
    ]
    if "USE_SIGMOID_CE" not in get_cfg().MODEL.ROI_BOX_HEAD:  # Detectron2 0.6
        with pytest.raises(InputError, match="USE_SIGMOID_CE"):
            load_config(MASK_RCNN, overrides)
        return
    predictor = (
        load_config(MASK_RCNN, [*TINY_RESNET, *overrides]).build_model().roi_heads.box_predictor
    )
    proposals = [Instances((50, 50), proposal_boxes=Boxes(torch.tensor([[0.0, 0, 20, 20]])))]
    logits = torch.tensor([[2.0, -9.0, 2.0]])
    (instances,), _ = predictor.inference((logits, torch.zeros(1, 8)), proposals)
    assert instances.scores.tolist() == pytest.approx([logits[0, 0].sigmoid().item()])
