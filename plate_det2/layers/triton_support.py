"""Whether the Triton kernels can be used on a device."""

import logging
from functools import cache
from importlib.util import find_spec

import torch
from torchvision.ops import roi_align

logger = logging.getLogger(__name__)


@cache
def supports_triton(device: torch.device) -> bool:
    """Return whether the kernels compile on `device`, and agree with their references there.

    Triton needs a recent GPU, and a C compiler at run time.
    """
    if device.type != "cuda" or find_spec("triton") is None:
        return False
    try:
        with torch.cuda.device(device):
            check_kernels(device)
    except Exception as error:  # the errors of Triton and its compilers share no base class
        cause = str(error).strip().partition("\n")[0]
        logger.warning("Triton fails on %s, so slower operators are used: %s", device, cause)
        return False
    return True


@torch.inference_mode(False)
@torch.enable_grad()
def check_kernels(device: torch.device) -> None:
    """Run each kernel on a small input, and raise `AssertionError` if its result is wrong."""
    from plate_det2.layers.padded_nms import run_host_nms, run_triton_nms
    from plate_det2.layers.pyramid_roi_align import pyramid_roi_align

    generator = torch.Generator().manual_seed(0)
    corners = 20 * torch.rand(2, 24, 2, generator=generator)
    boxes = torch.cat([corners, corners + 20], dim=2)
    scores = torch.rand(2, 24, generator=generator)
    actual = run_triton_nms(boxes.to(device), scores.to(device), 0.4, 0.85, 0.65, 24)
    torch.testing.assert_close(actual.cpu(), run_host_nms(boxes, scores, 0.4, 0.85, 0.65))

    features = torch.rand(1, 4, 16, 16, generator=generator, requires_grad=True)
    rois = torch.nn.functional.pad(boxes[0, :3], (1, 0))
    levels = torch.zeros(3, dtype=torch.int64, device=device)
    results = [
        pyramid_roi_align([features.to(device)], rois.to(device), levels, (3, 3), [0.5], 0).cpu(),
        roi_align(features, rois, 3, 0.5, 0, aligned=True),
    ]
    gradients = [torch.autograd.grad(result.square().sum(), features)[0] for result in results]
    for actual, expected in (results, gradients):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
