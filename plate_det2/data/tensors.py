"""Conversion of pixel arrays to the input tensors of a Detectron2 model."""

import numpy as np
import torch
from torch import Tensor


def to_image_tensor(pixels: np.ndarray, input_format: str | None) -> Tensor:
    """Convert gray (H, W) or BGR (H, W, 3) pixels to (3, H, W), and keep their dtype."""
    if pixels.ndim == 2:
        return torch.from_numpy(np.stack([pixels] * 3))
    planes = pixels.transpose(2, 0, 1)
    return torch.from_numpy((planes[::-1] if input_format == "RGB" else planes).copy())
