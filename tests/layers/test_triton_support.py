from unittest.mock import MagicMock, Mock

import pytest
import torch

from plate_det2.layers import triton_support


@pytest.mark.parametrize("error", [None, RuntimeError("Failed to find C compiler")])
def test_supports_triton_follows_kernel_check(error, monkeypatch, caplog):
    monkeypatch.setattr(triton_support, "find_spec", Mock())
    monkeypatch.setattr(triton_support, "check_kernels", Mock(side_effect=error))
    monkeypatch.setattr(torch.cuda, "device", MagicMock())
    assert triton_support.supports_triton.__wrapped__(torch.device("cuda")) == (error is None)
    assert ("C compiler" in caplog.text) == (error is not None)
