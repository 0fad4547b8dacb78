import copy

import numpy as np
import pytest
import torch
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks, pairwise_iou
from detectron2.utils.events import EventStorage
from hypothesis import given
from hypothesis import strategies as st

from plate_det2.data.collate import PackedBatch, collate_samples
from plate_det2.engine.graph_step import BatchShape, allocate_batch, copy_batch, use_tensor_lrs
from plate_det2.engine.steps import StaticStep
from plate_det2.layers.padded_nms import padded_nms
from plate_det2.modeling.static import proposals, sampling
from plate_det2.modeling.static.heads import RoIs, crop_gt_masks
from plate_det2.modeling.static.inference import detect_batch, stack_images
from plate_det2.modeling.static.rcnn import StaticRCNN, find_unsupported_part
from plate_det2.modeling.torch_backend import TorchBackend
from tests.helpers.configs import MODELS
from tests.helpers.graph_hazards import OperationTrace
from tests.helpers.narrow_models import (
    AUTO_MASK,
    BASELINE,
    build_narrow_model,
    make_samples,
    randomize_heads,
)


class PolygonsAsBitmaps(PolygonMasks):
    """Gives the ordinary forward the mask targets of the static one."""

    def __getitem__(self, item):
        return PolygonsAsBitmaps(super().__getitem__(item).polygons)

    def crop_and_resize(self, boxes, mask_size):
        if not len(boxes):
            return torch.zeros(0, mask_size, mask_size, dtype=torch.bool)
        return crop_from_bitmaps(PolygonMasks(self.polygons), boxes, mask_size)


def crop_from_bitmaps(masks, boxes, mask_size):
    instances = Instances((1, 1), gt_boxes=masks.get_bounding_boxes(), gt_masks=masks)
    instances.gt_classes = zeros = torch.zeros(len(boxes), dtype=torch.int64)
    batch = collate_samples([{"image": torch.zeros(3, 1, 1), "instances": instances}])
    return crop_gt_masks(batch, RoIs(boxes, zeros, torch.arange(len(boxes)), zeros), mask_size)


@pytest.fixture
def ordered_sampling(monkeypatch):
    """Make both forwards sample the first candidates instead of random ones."""
    monkeypatch.setattr(torch, "randperm", torch.arange)
    monkeypatch.setattr(
        sampling,
        "draw_keys",
        lambda labels: torch.linspace(1, 0, labels.shape[1]).expand_as(labels),
    )


def assert_static_equals_ordinary(model, samples, skip_padding=False):
    static_model = copy.deepcopy(model)
    batch = collate_samples(samples)
    buffers = allocate_batch(batch, BatchShape(64, 96, batch.gt_classes.shape[1] + 3))
    buffers.images.fill_(200)
    copy_batch(batch, buffers)
    actual = StaticRCNN(static_model, torch.float32).compute_losses(buffers, skip_padding)
    for sample in (samples := copy.deepcopy(samples)):
        sample["instances"].gt_masks = PolygonsAsBitmaps(sample["instances"].gt_masks.polygons)
    with EventStorage():
        expected = model(samples)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)

    sum(actual.values()).backward()
    sum(expected.values()).backward()
    for (name, param), static_param in zip(
        model.named_parameters(), static_model.parameters(), strict=True
    ):
        assert (param.grad is None) == (static_param.grad is None), name
        if param.grad is not None:
            assert (static_param.grad - param.grad).norm() <= 0.01 * param.grad.norm() + 1e-5, name
            param.grad = None
    for (name, buffer), static_buffer in zip(
        model.named_buffers(), static_model.buffers(), strict=True
    ):
        if "running" in name:
            torch.testing.assert_close(static_buffer, buffer, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_static_losses_and_gradients_equal_ordinary_forward(name, ordered_sampling):
    model, _ = build_narrow_model(name)
    assert find_unsupported_part(model) is None
    assert_static_equals_ordinary(model, make_samples([3, 0, 1]))
    assert_static_equals_ordinary(model, make_samples([2, 0]), skip_padding=True)
    assert_static_equals_ordinary(model, make_samples([0, 0]))


@pytest.mark.parametrize(
    "overrides",
    [
        "MODEL.RPN.BOUNDARY_THRESH 0 MODEL.PROPOSAL_GENERATOR.MIN_SIZE 20",
        "MODEL.ROI_HEADS.PROPOSAL_APPEND_GT False MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 100",
        "MODEL.ROI_HEADS.IOU_THRESHOLDS [0.1,0.4] MODEL.ROI_HEADS.IOU_LABELS [0,-1,1]",
        "MODEL.RPN.BBOX_REG_WEIGHTS (1.0,2.0,3.0,4.0) MODEL.RPN.LOSS_WEIGHT 3.0",
        "MODEL.ROI_BOX_HEAD.NUM_CONV 1 MODEL.ROI_BOX_HEAD.NORM BN MODEL.RPN.NMS_THRESH 0.1",
        "MODEL.PROPOSAL_GENERATOR.NAME PlateRPN MODEL.RPN.BBOX_REG_LOSS_TYPE g2iou",
    ],
)
def test_static_forward_follows_stock_options(overrides, ordered_sampling):
    assert_static_equals_ordinary(build_narrow_model(BASELINE, overrides)[0], make_samples([4, 1]))


@pytest.mark.parametrize("name", [BASELINE, AUTO_MASK])
def test_static_forward_uses_all_of_300_objects(name, ordered_sampling, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_IOU_ELEMENTS", 50_000)
    assert_static_equals_ordinary(build_narrow_model(name)[0], make_samples([300, 2]))


def test_static_forward_folds_batch_norms_once_they_are_frozen(ordered_sampling):
    model, _ = build_narrow_model(AUTO_MASK)
    for module in model.modules():
        module.training = not isinstance(module, torch.nn.BatchNorm2d)
    assert_static_equals_ordinary(model, make_samples([3, 1]))


@pytest.mark.parametrize("name", MODELS)
def test_static_step_has_no_graph_hazard(name, monkeypatch):
    model, adapter = build_narrow_model(name)
    step = StaticStep(model, adapter.build_optimizer(model), torch.float32, 10.0)
    buffers = allocate_batch(collate_samples(make_samples([1, 1])), BatchShape(64, 96, 8))

    def run_nms_as_one_kernel(*arguments):
        with trace.pause():
            return padded_nms(*arguments)

    monkeypatch.setattr(proposals, "padded_nms", run_nms_as_one_kernel)
    traces = []
    for index, object_counts in enumerate([[1, 1], [5, 0], [0, 0]]):
        copy_batch(collate_samples(make_samples(object_counts, index)), buffers)
        lrs = [torch.tensor(1e-5 * index) for _ in step.optimizer.param_groups]
        with OperationTrace() as trace, use_tensor_lrs(step.optimizer, lrs):
            step.backpropagate(step.static_model.compute_losses(buffers))
            step.update_weights()
        traces.append(trace)
    # The first step creates the optimizer's state, and is never captured.
    assert traces[1].hazards == []
    assert traces[1].operations == traces[2].operations


@pytest.mark.parametrize("name", MODELS)
def test_detect_batch_equals_ordinary_inference(name):
    model = randomize_heads(build_narrow_model(name)[0]).eval()
    images = list(np.random.default_rng(0).integers(0, 256, (2, 60, 90, 3), np.uint8))
    images.append(images[0][..., 0])
    batch = stack_images(images, model.input_format, model.device)
    static_model = StaticRCNN(model, torch.float32)
    expected = TorchBackend(model)(images)
    assert all(len(detections.scores) for detections in expected)
    torch.testing.assert_close(
        detect_batch(static_model, batch, 0.0), expected, rtol=1e-3, atol=1e-3
    )
    assert not any(len(detections.scores) for detections in detect_batch(static_model, batch, 1.1))


def test_operation_trace_finds_hazards_in_ordinary_forward():
    model, _ = build_narrow_model(BASELINE)
    samples = make_samples([1, 1])
    with EventStorage(), OperationTrace() as trace:
        model(samples)
    assert {"aten::nonzero", "aten::_local_scalar_dense", "torchvision::nms"} <= set(trace.hazards)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE giou", "box loss of roi_heads.box_predictor"),
        ("MODEL.ROI_BOX_HEAD.POOLER_TYPE ROIPool", "not ROIAlignV2"),
        ("MODEL.ROI_HEADS.NAME CascadeROIHeads", "roi_heads is a CascadeROIHeads"),
        ("MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES True", "train_on_pred_boxes"),
    ],
)
def test_find_unsupported_part_names_the_cause(overrides, reason):
    overrides += " MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG True"
    assert reason in find_unsupported_part(build_narrow_model(BASELINE, overrides)[0])


@given(st.integers(0, 10**6), st.integers(1, 40), st.floats(0, 1))
def test_sample_labels_draws_as_many_as_detectron2(seed, sample_count, positive_fraction):
    torch.manual_seed(seed)
    labels = torch.randint(-1, 2, (2, 30))
    samples = sampling.sample_labels(labels, sample_count, positive_fraction)
    for row, indices, is_positive, is_valid in zip(labels, *samples, strict=True):
        positives, negatives = subsample_labels(row, sample_count, positive_fraction, 0)
        assert row[indices[is_valid]].tolist() == [1] * len(positives) + [0] * len(negatives)
        assert is_positive.equal(is_valid & (row[indices] == 1))
        assert len(indices[is_valid].unique()) == is_valid.sum()


@given(st.integers(0, 10**6), st.integers(0, 5))
def test_match_boxes_equals_detectron2_matcher(seed, object_count):
    torch.manual_seed(seed)
    corners = torch.randint(0, 12, (45, 2)).float()
    gt_boxes, boxes = torch.cat([corners, corners + 8], dim=1).split([5, 40])
    matcher = Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True)
    expected = matcher(pairwise_iou(Boxes(gt_boxes[:object_count]), Boxes(boxes)))
    is_valid = torch.arange(5) < object_count
    indices, labels = sampling.match_boxes(matcher, gt_boxes[None], is_valid[None], boxes[None])
    assert indices[0].equal(expected[0]) and labels[0].equal(expected[1])


@pytest.mark.parametrize("mask_format", ["polygon", "bitmask"])
def test_mask_targets_from_bitmaps_match_detectron2(mask_format):
    masks = make_samples([50])[0]["instances"].gt_masks
    if mask_format == "bitmask":
        masks = BitMasks.from_polygon_masks(masks, 64, 90)
    noise = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    boxes = masks.get_bounding_boxes().tensor + noise
    actual, expected = crop_from_bitmaps(masks, boxes, 28), masks.crop_and_resize(boxes, 28)
    assert (actual & expected).sum() / (actual | expected).sum() > 0.97


@pytest.mark.parametrize("has_masks", [False, True])
def test_packed_batch_round_trip(has_masks):
    batch = collate_samples(make_samples([3, 0, 1]), has_masks)
    torch.testing.assert_close(PackedBatch.pack(batch).unpack(torch.device("cpu")), batch)
