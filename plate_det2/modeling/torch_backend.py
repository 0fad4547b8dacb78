"""A Detectron2 model behind the NumPy interface that `Detector` uses, and its file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from plate_det2.checkpoint.metadata import METADATA_KEY, ModelMetadata
from plate_det2.config import build_stored_model
from plate_det2.data.tensors import to_image_tensor
from plate_det2.errors import InputError
from plate_det2.inference.protocols import CPU_BATCH_PIXELS
from plate_det2.layers.triton_support import supports_triton
from plate_det2.modeling.amp import get_autocast_dtype, mixed_precision
from plate_det2.modeling.mask_batches import pad_mask_rois
from plate_det2.modeling.static.inference import detect_batch, stack_images
from plate_det2.modeling.static.rcnn import StaticRCNN, find_unsupported_part
from plate_det2.structures.detections import RawDetections
from plate_det2.utils.file_io import atomic_write

# A batch gets one pixel for this many bytes of a GPU's memory.
GPU_BYTES_PER_PIXEL = 8000


class TorchBackend:
    """Runs a model that is in eval mode: in float32 on a CPU, in mixed precision on a GPU."""

    def __init__(self, model: GeneralizedRCNN) -> None:
        self.model = model
        self.dtype = torch.float32
        self.batch_pixels = CPU_BATCH_PIXELS
        if model.device.type == "cuda":
            self.dtype = get_autocast_dtype(model.device)
            memory = torch.cuda.get_device_properties(model.device).total_memory
            self.batch_pixels = memory // GPU_BYTES_PER_PIXEL
        is_static = supports_triton(model.device) and find_unsupported_part(model) is None
        self._static_model = StaticRCNN(model, self.dtype) if is_static else None

    @classmethod
    def load(
        cls, path: Path, info: ModelMetadata, device: str | None = None, fuse_norms: bool = True
    ) -> "TorchBackend":
        """Load a .safetensors model on `device`, or by default on a GPU if there is one."""
        model = load_model(path, info)
        if fuse_norms:
            fuse_conv_bn(model)
        model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return cls(model.to(memory_format=torch.channels_last))

    def __call__(self, images: Sequence[np.ndarray], min_score: float = 0.0) -> list[RawDetections]:
        """Detect in gray (H, W) or BGR (H, W, 3) images of one size."""
        if self._static_model is not None:
            with torch.cuda.device(self.model.device):
                batch = stack_images(images, self.model.input_format, self.model.device)
                return detect_batch(self._static_model, batch, min_score)
        inputs = [{"image": to_image_tensor(pixels, self.model.input_format)} for pixels in images]
        with (
            torch.no_grad(),
            mixed_precision(self.model, self.dtype),
            pad_mask_rois(self.model),
        ):
            outputs = self.model.inference(inputs, do_postprocess=False)
        return [
            self._to_raw_detections(instances[instances.scores >= min_score].to("cpu"))
            for instances in outputs
        ]

    def _to_raw_detections(self, instances: Instances) -> RawDetections:
        class_scores = get_class_scores(instances, self.model.roi_heads.num_classes)
        fields = [
            instances.pred_boxes.tensor,
            instances.scores,
            instances.pred_classes,
            class_scores,
        ]
        if instances.has("pred_masks"):
            fields.append(instances.pred_masks[:, 0].float())
        return RawDetections(*(field.numpy() for field in fields))


def get_class_scores(instances: Instances, class_count: int) -> Tensor:
    """Return the (R, class_count) probabilities of the detections."""
    if instances.has("class_scores"):
        return instances.class_scores
    # Stock heads keep only the score of the detected class.
    return (instances.pred_classes[:, None] == torch.arange(class_count)) * instances.scores[
        :, None
    ]


def load_model(path: Path, info: ModelMetadata) -> GeneralizedRCNN:
    """Load the model in a .safetensors file, in eval mode on the CPU."""
    model = build_stored_model(info.config)
    # Detectron2's versions differ in which norms count their batches, and nothing reads the counts.
    model_state, stored = model.state_dict(), safetensors.torch.load_file(path)
    batch_counts = {key: model_state[key] for key in model_state if "num_batches" in key}
    weights = {key: stored[key] for key in stored if key in model_state or "num_batches" not in key}
    try:
        model.load_state_dict(batch_counts | weights)
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not match its stored config.") from error
    return model.eval()


def save_model(path: Path, weights: dict[str, Tensor], info: ModelMetadata) -> None:
    """Write `weights` and their metadata to one .safetensors file, atomically."""
    tensors = {key: value.cpu().contiguous() for key, value in weights.items()}
    with atomic_write(path) as temp_path:
        temp_path.write_bytes(
            safetensors.torch.save(tensors, {METADATA_KEY: info.model_dump_json()})
        )


def fuse_conv_bn(model: GeneralizedRCNN) -> None:
    """Merge each batch norm into its convolution. The model can no longer be trained."""
    for conv in [module for module in model.modules() if isinstance(module, Conv2d)]:
        if isinstance(norm := conv.norm, nn.BatchNorm2d | FrozenBatchNorm2d):
            stats: Any = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *stats)
            conv.norm = None
