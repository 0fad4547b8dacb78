import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import roi_align

from plate_det2.layers import gather_roi_align


@given(st.integers(0, 10**6), st.integers(0, 12), st.integers(1, 3))
def test_gather_roi_align_equals_torchvision(seed, count, sampling_ratio):
    torch.manual_seed(seed)
    features = torch.randn(2, 5, 9, 14, requires_grad=True)
    corners = torch.rand(count, 2) * 60 - 10  # some lie outside the image
    images = torch.randint(0, 2, (count, 1))
    rois = torch.cat([images, corners, corners + torch.rand(count, 2) * 40], dim=1)
    results = [
        gather_roi_align(features, rois, (3, 4), 0.25, sampling_ratio),
        roi_align(features, rois, (3, 4), 0.25, sampling_ratio, aligned=True),
    ]
    gradients = [torch.autograd.grad(result.square().sum(), features)[0] for result in results]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
