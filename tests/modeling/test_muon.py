import pytest
import torch

from plate_det2.modeling import Muon


def test_muon_orthogonalizes_kernels_and_uses_adamw_for_biases():
    torch.manual_seed(0)
    kernel, bias, reference_bias = (
        torch.zeros(s, requires_grad=True) for s in ((64, 32, 3, 3), 64, 64)
    )
    gradient = torch.randn(64, 32, 3, 3) * torch.logspace(0, -1, 64).view(-1, 1, 1, 1)
    kernel.grad, bias.grad = gradient.clone(), torch.randn(64)
    reference_bias.grad = bias.grad.clone()
    Muon([kernel, bias], lr=0.1).step()
    torch.optim.AdamW([reference_bias], lr=0.1).step()

    assert bias.equal(reference_bias)
    assert torch.linalg.cond(gradient.flatten(1)) > 10
    assert torch.linalg.cond(kernel.flatten(1)) < 2
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    assert torch.cosine_similarity(-kernel.flatten(), (left @ right).flatten(), dim=0) > 0.95


def test_muon_skips_overflowed_step():
    weights = torch.ones(32, 32, requires_grad=True)
    optimizer, scaler = Muon([weights], fused=True), torch.amp.GradScaler("cpu")
    scaler.scale(weights.sum() * 1e38).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert (weights == 1).all()


@pytest.mark.parametrize("rank", [1, 3, 64])
@pytest.mark.parametrize("size", [0, 1e-9, 1, 1e4])
def test_muon_update_is_bounded_for_any_gradient(rank, size):
    torch.manual_seed(0)
    layers = [torch.zeros(s, requires_grad=True) for s in ((128, 576), (64, 32), (48, 3000))]
    for param in layers:
        param.grad = size * torch.randn(len(param), rank) @ torch.randn(rank, param.shape[1])
    Muon(layers, lr=1).step()
    assert all(param.square().mean().sqrt() < 0.4 for param in layers)
