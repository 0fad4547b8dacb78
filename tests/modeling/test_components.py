import pytest
import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from plate_det2.errors import InputError
from plate_det2.modeling import (
    FittedAnchorGenerator,
    GaussianNMS,
    ThinAnchorGenerator,
    box_regression,
)
from plate_det2.modeling.amp import mixed_precision
from tests.helpers.configs import LEAN, batch, load_small_config

AUTO = "auto/faster_rcnn_R_18.yaml"
IMPROVED = "electrolyzer/improved_R_50_FPN.yaml"
TINY_BACKBONE = (
    "MODEL.RESNETS.DEPTH 18 MODEL.RESNETS.RES2_OUT_CHANNELS 64 MODEL.FPN.OUT_CHANNELS 16"
)


def build_model(config, overrides=""):
    torch.manual_seed(0)
    return load_small_config(config, None, *f"{TINY_BACKBONE} {overrides}".split()).build_model()


def compute_losses(model, inputs=None):
    torch.manual_seed(0)
    with EventStorage():
        return model(inputs or batch())


def record_calls(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("config", "overrides", "loss_calls", "nms_calls"),
    [
        ("electrolyzer/baseline_R_50_FPN.yaml", "", 0, 0),
        ("electrolyzer/g2iou_R_50_FPN.yaml", "", 1, 0),
        (IMPROVED, "", 1, 3),
        (IMPROVED, "MODEL.RPN.BBOX_REG_LOSS_TYPE g2iou", 2, 3),
        (IMPROVED, "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE smooth_l1", 0, 3),
        (IMPROVED, "MODEL.GAUSSIAN_NMS.PROPOSALS False", 1, 1),
        (IMPROVED, "MODEL.GAUSSIAN_NMS.DETECTIONS False", 1, 2),
        (LEAN, "", 2, 3),
        (AUTO, "", 2, 1),
    ],
)
def test_model_calls_enabled_loss_and_nms(monkeypatch, config, overrides, loss_calls, nms_calls):
    losses = record_calls(monkeypatch, box_regression, "g2iou_loss")
    nms_arguments = record_calls(monkeypatch, GaussianNMS, "__call__")
    model = build_model(config, overrides)
    compute_losses(model)
    model.eval()(batch())
    assert (len(losses), len(nms_arguments)) == (loss_calls, nms_calls)


def make_proposals(*boxes, **fields):
    proposal_boxes = Boxes(torch.tensor(boxes))
    scores = torch.zeros(len(boxes))
    return Instances((64, 128), proposal_boxes=proposal_boxes, objectness_logits=scores, **fields)


def test_iou_targets_equal_box_iou():
    predictor = build_model(AUTO).roi_heads.box_predictor
    gt_boxes = Boxes(torch.tensor([[0.0, 0, 10, 30]]))
    proposals = [
        make_proposals((0.0, 0, 10, 40), gt_boxes=gt_boxes, gt_classes=torch.tensor([1])),
        make_proposals((0.0, 0, 10, 40), gt_classes=torch.tensor([5])),
    ]
    logits = torch.zeros(2, 6, requires_grad=True)
    with EventStorage():
        predictor.losses((logits, torch.zeros(2, 4)), proposals)["loss_cls"].backward()
    targets = logits.softmax(dim=1) - 2 * logits.grad
    expected = torch.tensor([[0, 0.75, 0, 0, 0, 0.25], [0, 0, 0, 0, 0, 1]])
    torch.testing.assert_close(targets, expected)


def test_box_context_and_refinement_set_pooled_boxes():
    heads, recorded = build_model(AUTO).roi_heads.eval(), []
    heads.box_pooler.level_poolers[0].register_forward_pre_hook(lambda _, a: recorded.append(a[1]))
    bbox_pred = heads.box_predictor.bbox_pred
    bbox_pred.weight.data.zero_()
    bbox_pred.bias.data[0] = 5  # half a width to the right
    proposals = [make_proposals((20.0, 10, 30, 50)), make_proposals((116.0, 10, 126, 50))]
    actual, _ = heads(None, {"p2": torch.rand(2, 16, 16, 32)}, proposals)
    expected = [
        [[0, 18, 2, 32, 58], [1, 114, 2, 128, 58]],
        [[0, 23, 2, 37, 58], [1, 119.6, 2, 129.4, 58]],
    ]
    torch.testing.assert_close(torch.stack(recorded), torch.tensor(expected))
    assert actual[0].pred_boxes.tensor[0].tolist() == [30, 10, 40, 50]


def test_scale_weight_changes_box_loss():
    low, high = (
        compute_losses(build_model(IMPROVED, f"MODEL.G2IOU.SCALE_WEIGHT {w}")) for w in (0.0, 50.0)
    )
    assert high["loss_box_reg"] > low["loss_box_reg"]
    assert high["loss_cls"] == low["loss_cls"]


def test_plate_heads_equal_stock_heads_with_options_off():
    stock = build_model(
        "electrolyzer/baseline_R_50_FPN.yaml", "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO 2"
    )
    plate_model = build_model(
        "electrolyzer/g2iou_R_50_FPN.yaml",
        "MODEL.PROPOSAL_GENERATOR.NAME PlateRPN MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO 2 "
        "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE smooth_l1",
    )
    plate_model.load_state_dict(stock.state_dict())
    torch.testing.assert_close(
        compute_losses(plate_model), compute_losses(stock), atol=1e-4, rtol=1e-4
    )
    for actual, expected in zip(plate_model.eval()(batch()), stock.eval()(batch()), strict=True):
        actual, expected = actual["instances"], expected["instances"]
        assert len(actual) == 10
        torch.testing.assert_close(actual.scores, expected.scores)
        torch.testing.assert_close(actual.pred_boxes.tensor, expected.pred_boxes.tensor)


@pytest.mark.parametrize("loss", ["g2iou", "giou", "diou", "ciou", "smooth_l1"])
@pytest.mark.parametrize("config", [IMPROVED, "auto/mask_rcnn_R_18.yaml"])
def test_box_losses_have_finite_gradients_on_negative_images(config, loss):
    model = build_model(
        config, f"MODEL.RPN.BBOX_REG_LOSS_TYPE {loss} MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE {loss}"
    )
    for inputs in (batch(boxes=()), batch(1) + batch(1, boxes=())):
        with mixed_precision(model, torch.bfloat16):
            losses = compute_losses(model, inputs)
        sum(losses.values()).backward()
        assert losses["loss_cls"] > 0
        assert all(
            param.grad.isfinite().all() for param in model.parameters() if param.grad is not None
        )


def test_mixed_precision_keeps_pooler_in_float32():
    model, recorded = build_model(LEAN), {}
    model.backbone.fpn_output3.register_forward_hook(lambda *a: recorded.update(conv=a[2].dtype))
    model.roi_heads.box_pooler.register_forward_hook(lambda *a: recorded.update(pool=a[2].dtype))
    with mixed_precision(model, torch.bfloat16):
        compute_losses(model)
    assert recorded == {"conv": torch.bfloat16, "pool": torch.float32}
    compute_losses(model)
    assert recorded["conv"] == torch.float32


@pytest.mark.parametrize(
    ("orientation", "ratios"),
    [("tall", [4, 8]), ("wide", [1 / 8, 1 / 4]), ("both", [1 / 8, 1 / 4, 4, 8])],
)
def test_thin_anchor_generator_orientation(orientation, ratios):
    generator = ThinAnchorGenerator(
        sizes=[[32], [64], [128]],
        aspect_ratios=[0.25, 8],
        strides=[8, 16, 32],
        orientation=orientation,
    )
    for size, anchors in zip((32, 64, 128), generator.cell_anchors, strict=True):
        width, height = (anchors[:, 2:] - anchors[:, :2]).T
        assert (height / width).tolist() == pytest.approx(ratios)
        assert (height * width).tolist() == pytest.approx([size**2] * len(ratios))


def test_fitted_anchor_generator_shapes():
    generator = FittedAnchorGenerator(shapes=[[[10, 100]]], strides=[8])
    (anchors,) = generator([torch.zeros(1, 1, 1, 2)])
    assert anchors.tensor.tolist() == [[-1, -46, 9, 54], [7, -46, 17, 54]]


@pytest.mark.parametrize(
    "override",
    [
        "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE g3iou",
        "MODEL.ANCHOR_GENERATOR.ORIENTATION g3iou",
        "MODEL.BACKBONE.NAME g3iou",
    ],
)
def test_build_model_rejects_unknown_names(override):
    with pytest.raises(InputError, match="g3iou"):
        build_model(IMPROVED, override)
