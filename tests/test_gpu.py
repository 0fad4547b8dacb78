import copy
import logging

import numpy as np
import pytest
import torch
from torchvision.ops import roi_align

from plate_det2 import Detector
from plate_det2.data.collate import PackedBatch, collate_samples
from plate_det2.engine import cuda_graph
from plate_det2.engine.build import build_training_job
from plate_det2.engine.graph_step import CudaGraphStep
from plate_det2.engine.launch import LaunchOptions, train
from plate_det2.engine.steps import StaticStep
from plate_det2.layers import gaussian_nms
from plate_det2.layers.padded_nms import padded_nms
from plate_det2.layers.pyramid_roi_align import pyramid_roi_align
from plate_det2.layers.triton_support import check_kernels
from plate_det2.modeling.mask_batches import pad_mask_rois
from plate_det2.modeling.static.inference import detect_batch, stack_images
from plate_det2.modeling.static.rcnn import StaticRCNN
from plate_det2.modeling.torch_backend import TorchBackend
from tests.helpers.configs import MODELS, load_small_config, load_small_dataset
from tests.helpers.narrow_models import (
    AUTO_MASK,
    BASELINE,
    build_narrow_model,
    make_samples,
    randomize_heads,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
GPU = torch.device("cuda")


@pytest.fixture
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def build_gpu_job(name, directory, output, *overrides):
    overrides = ("MODEL.DEVICE", "cuda", "SOLVER.MAX_ITER", "8", *overrides)
    adapter = load_small_config(f"{name}.yaml", output, *overrides)
    adapter.set_class_count(2)
    return build_training_job(adapter, load_small_dataset(directory))


def build_step(step_type, name, dtype=torch.float32):
    model, adapter = build_narrow_model(name, "SOLVER.BASE_LR 0.001")
    model.to(GPU, memory_format=torch.channels_last)
    return step_type(model, adapter.build_optimizer(model), dtype, 10.0)


def make_gpu_batch(object_counts, seed=0):
    return PackedBatch.pack(collate_samples(make_samples(object_counts, seed))).unpack(GPU)


def run_steps(step, object_counts_by_step):
    losses = []
    for index, object_counts in enumerate(object_counts_by_step):
        torch.manual_seed(index)
        for group in step.optimizer.param_groups:
            group["lr"] = 1e-4 * (index + 1)
        losses.append(step.run(make_gpu_batch(object_counts, index)))
    return losses


def test_triton_kernels_pass_their_start_up_check():
    check_kernels(GPU)


def test_gaussian_nms_equals_cpu_result():
    torch.manual_seed(0)
    corners = torch.rand(9000, 2).double() * 200
    boxes = torch.cat([corners, corners + 30], dim=1)
    inputs = (boxes, torch.rand(9000).double(), torch.randint(0, 5, (9000,)))
    actual = gaussian_nms(*(tensor.cuda() for tensor in inputs))
    torch.testing.assert_close(actual, gaussian_nms(*inputs), check_device=False)


@pytest.mark.parametrize("thresholds", [(0.4, 0.85, 0.65), (0.7, 0.7, 1.0)])
@pytest.mark.parametrize("box_count", [7, 2000])
def test_padded_nms_kernel_equals_cpu_result(thresholds, box_count):
    torch.manual_seed(0)
    corners = torch.rand(4, box_count, 2) * 3 * box_count**0.5
    boxes = torch.cat([corners, corners + 20 + 10 * torch.rand(4, box_count, 2)], dim=2)
    scores = torch.rand(4, box_count) - 0.1
    scores[3] = -1
    actual = padded_nms(boxes.cuda(), scores.cuda(), *thresholds, box_count).cpu()
    torch.testing.assert_close(actual, padded_nms(boxes, scores, *thresholds, box_count))


@pytest.mark.parametrize("sampling_ratio", [0, 1, 2])
def test_pyramid_roi_align_equals_torchvision(sampling_ratio):
    torch.manual_seed(0)
    scales, levels = [0.25, 0.125], torch.randint(0, 2, (60,), device=GPU)
    features = [torch.randn(2, 40, s, 2 * s, device=GPU, requires_grad=True) for s in (24, 12)]
    corners = torch.rand(60, 2) * 120 - 20  # some lie outside the image
    image_indices = torch.randint(0, 2, (60, 1))
    rois = torch.cat([image_indices, corners, corners + torch.rand(60, 2) * 90], dim=1).cuda()
    actual = pyramid_roi_align(features, rois, levels, (3, 4), scales, sampling_ratio)
    by_level = [
        roi_align(feature, rois, (3, 4), scale, sampling_ratio, aligned=True)
        for feature, scale in zip(features, scales, strict=True)
    ]
    expected = by_level[0].where((levels == 0).view(-1, 1, 1, 1), by_level[1])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(x.square().sum(), features) for x in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [BASELINE, "power_equipment/combined_SE_R_50_FPN", AUTO_MASK])
def test_graph_step_follows_eager_step(name, full_precision):
    eager, graphed = build_step(StaticStep, name), build_step(CudaGraphStep, name)
    initial = torch.cat([param.flatten() for param in eager.parameters])
    # 16 and 32 fill their buckets, so that both steps draw the same random numbers.
    counts = [[16, 1], [0, 16], [16, 3], [32, 2], [16, 16]]
    torch.testing.assert_close(
        run_steps(graphed, counts), run_steps(eager, counts), rtol=0.05, atol=0.02
    )
    assert graphed.uses_graphs
    expected, actual = (torch.cat([p.flatten() for p in s.parameters]) for s in (eager, graphed))
    assert (actual - expected).norm() < 0.2 * (expected - initial).norm()


def test_graph_step_scales_float16_losses():
    step = build_step(CudaGraphStep, AUTO_MASK, torch.float16)
    initial = copy.deepcopy(step.parameters)
    run_steps(step, [[3, 1]] * 12)
    assert step.uses_graphs
    assert all(param.isfinite().all() for param in step.parameters)
    assert not step.parameters[0].equal(initial[0])


def test_graph_step_raises_for_non_finite_loss():
    step = build_step(CudaGraphStep, BASELINE)
    run_steps(step, [[3, 1]] * 3)
    step.model.proposal_generator.rpn_head.objectness_logits.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError):
        step.run(make_gpu_batch([3, 1]))


def test_capture_graph_detects_frozen_host_value():
    total, increments = torch.zeros(3, device=GPU), iter(range(1, 9))
    with pytest.raises(cuda_graph.GraphMismatchError):
        cuda_graph.capture_graph(lambda: total.add_(next(increments)), [total])
    assert not total.any()


def test_graph_step_continues_eagerly_after_failed_capture(caplog):
    step = build_step(CudaGraphStep, BASELINE)
    step.model.roi_heads.box_predictor.register_forward_pre_hook(
        lambda module, inputs: inputs[0] + 0 * inputs[0].sum().item()
    )
    with caplog.at_level(logging.WARNING, "plate_det2"):
        assert len(run_steps(step, [[3, 1]] * 4)) == 4
    assert not step.uses_graphs
    assert "without CUDA graphs" in caplog.text


@pytest.mark.parametrize("name", ["power_equipment/combined_SE_R_50_FPN", "auto/faster_rcnn_R_18"])
def test_detect_batch_equals_cpu_inference(name, full_precision):
    model = randomize_heads(build_narrow_model(name)[0]).eval()
    images = list(np.random.default_rng(0).integers(0, 256, (2, 60, 90, 3), np.uint8))
    expected = TorchBackend(model)(images)
    batch = stack_images(images, model.input_format, GPU)
    actual = detect_batch(StaticRCNN(model.cuda(), torch.float32), batch, 0.0)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", MODELS)
def test_model_trains_with_graphs_and_runs_on_both_devices(
    name, substation_dataset_directory, tmp_path, caplog
):
    job = build_gpu_job(name, substation_dataset_directory, tmp_path)
    with caplog.at_level(logging.INFO, "plate_det2"):
        model = train(job).model
    assert "replayed as CUDA graphs" in caplog.text and "without CUDA graphs" not in caplog.text
    for device in ("cuda", "cpu"):
        image = job.dataset.splits["val"][0].path
        detections = Detector.load(model, device)(image, all_candidates=True)
        assert len(detections) > 0
        assert np.isfinite(detections.boxes).all()


def test_unsupported_model_trains_through_ordinary_forward(
    substation_dataset_directory, tmp_path, caplog
):
    overrides = ("MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE", "giou")
    with caplog.at_level(logging.INFO, "plate_det2"):
        assert train(
            build_gpu_job(AUTO_MASK, substation_dataset_directory, tmp_path, *overrides)
        ).model.is_file()
    assert "ordinary forward" in caplog.text


@pytest.mark.parametrize(("count", "padded_count"), [(0, 0), (5, 32), (33, 64), (64, 64)])
def test_pad_mask_rois_keeps_mask_logits(count, padded_count):
    model = build_narrow_model(AUTO_MASK)[0].cuda().double().eval()
    head, sizes = model.roi_heads.mask_head, []
    head.deconv.register_forward_pre_hook(lambda layer, inputs: sizes.append(len(inputs[0])))
    rois = torch.randn(count, head[0].in_channels, 14, 14).cuda().double()
    with pad_mask_rois(model):
        padded = head.layers(rois)
    torch.testing.assert_close(padded, head.layers(rois))
    assert sizes == [padded_count, count]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
def test_training_on_two_gpus(substation_dataset_directory, tmp_path):
    job = build_gpu_job(AUTO_MASK, substation_dataset_directory, tmp_path)
    assert train(job, launch_options=LaunchOptions(num_gpus=2)).model.is_file()
