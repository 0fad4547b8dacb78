"""Trace an R-CNN into two ONNX graphs that accept any image size and any number of objects."""

import copy
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from detectron2.layers import ROIAlign
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.onnx import symbolic_opset11

from plate_det2.inference.onnx.graph import TRUNK_PREFIX
from plate_det2.modeling import PlateOutputLayers
from plate_det2.modeling.poolers import GatherROIAlign
from plate_det2.modeling.torch_backend import get_class_scores
from plate_det2.structures.detections import RawDetections

OPSET_VERSION = 17


class TrunkAdapter(nn.Module):
    """The backbone and the RPN head of `model`, with tensors as inputs and outputs."""

    def __init__(self, model: GeneralizedRCNN) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Map a padded (1, 3, H, W) image to the pooled features, the RPN logits and its deltas."""
        model, rpn = self.model, self.model.proposal_generator
        features = model.backbone((image - model.pixel_mean) / model.pixel_std)
        logits, deltas = rpn.rpn_head([features[name] for name in rpn.in_features])
        return (*(features[name] for name in _get_pooled_feature_names(model)), *logits, *deltas)


class HeadsAdapter(nn.Module):
    """The proposal selection and the RoI heads of a private copy of `model`."""

    def __init__(self, model: GeneralizedRCNN) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        self.model_score_threshold = model.roi_heads.box_predictor.test_score_thresh
        _use_stock_roi_align(self.model)

    def forward(
        self, image_size: Tensor, min_score: Tensor, *trunk_outputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the fields of `RawDetections`. `image_size` is the unpadded (height, width)."""
        heads, feature_names = self.model.roi_heads, _get_pooled_feature_names(self.model)
        features = dict(zip(feature_names, trunk_outputs, strict=False))
        proposals = self._predict_proposals(image_size, trunk_outputs[len(feature_names) :])
        # A box never affects one with a higher score, so min_score can apply before the NMS.
        score_threshold = (min_score - 1e-6).clamp(min=self.model_score_threshold)
        heads.box_predictor.test_score_thresh = score_threshold
        instances = self._predict_boxes(features, proposals)
        outputs = (
            instances.pred_boxes.tensor,
            instances.scores,
            instances.pred_classes,
            get_class_scores(instances, heads.num_classes),
        )
        return (*outputs, self._predict_masks(features, instances)) if heads.mask_on else outputs

    def _predict_proposals(
        self, image_size: Tensor, rpn_outputs: Sequence[Tensor]
    ) -> list[Instances]:
        rpn = self.model.proposal_generator
        level_count = len(rpn.in_features)
        logits, deltas = rpn_outputs[:level_count], rpn_outputs[level_count:]
        # The anchor generator reads only the sizes of the features, which the logits have too.
        anchors = rpn.anchor_generator(list(logits))
        # (1, A, H, W) to (1, H * W * A), and (1, A * 4, H, W) to (1, H * W * A, 4).
        flat_logits = [level.permute(0, 2, 3, 1).reshape(1, -1) for level in logits]
        flat_deltas = [level.permute(0, 2, 3, 1).reshape(1, -1, 4) for level in deltas]
        return rpn.predict_proposals(anchors, flat_logits, flat_deltas, [image_size])

    def _predict_boxes(self, features: dict[str, Tensor], proposals: list[Instances]) -> Instances:
        heads, predictor = self.model.roi_heads, self.model.roi_heads.box_predictor
        if isinstance(predictor, PlateOutputLayers):
            return heads._forward_box(features, proposals)[0]
        # Tracing the stock predictor's inference would make the number of proposals a constant.
        levels = [features[name] for name in heads.box_in_features]
        proposal_boxes = proposals[0].proposal_boxes
        logits, deltas = predictor(heads.box_head(heads.box_pooler(levels, [proposal_boxes])))
        return fast_rcnn_inference_single_image(
            predictor.box2box_transform.apply_deltas(deltas, proposal_boxes.tensor),
            logits.softmax(dim=1),
            proposals[0].image_size,
            predictor.test_score_thresh,
            predictor.test_nms_thresh,
            predictor.test_topk_per_image,
        )[0]

    def _predict_masks(self, features: dict[str, Tensor], instances: Instances) -> Tensor:
        # Tracing the mask head's forward would make the number of detections a constant.
        heads = self.model.roi_heads
        levels = [features[name] for name in heads.mask_in_features]
        logits = heads.mask_head.layers(heads.mask_pooler(levels, [instances.pred_boxes]))
        channels = instances.pred_classes.clamp(max=heads.mask_head.predictor.out_channels - 1)
        class_logits = logits.gather(1, channels[:, None, None, None].expand_as(logits[:, :1]))
        return class_logits[:, 0].sigmoid()


@torch.no_grad()
def trace_model(
    model: GeneralizedRCNN, image: Tensor, fold_constants: bool = True
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Return the trunk graph and the heads graph of `model`, which is not modified.

    Args:
        model: A model in eval mode, on the CPU.
        image: A padded (1, 3, H, W) example input.
        fold_constants: If False, every weight keeps its name and its values.
    """
    trunk = TrunkAdapter(model)
    trunk_outputs = {f"map{index}": output for index, output in enumerate(trunk(image))}
    heads_inputs = {"size": torch.tensor(image.shape[2:]), "min_score": torch.tensor(0.0)}
    heads_inputs |= {TRUNK_PREFIX + name: output for name, output in trunk_outputs.items()}
    output_names = list(RawDetections._fields[: 5 if model.roi_heads.mask_on else 4])
    return (
        _export_graph(trunk, {"image": image}, list(trunk_outputs), fold_constants),
        _export_graph(HeadsAdapter(model), heads_inputs, output_names, fold_constants),
    )


def _get_pooled_feature_names(model: GeneralizedRCNN) -> list[str]:
    heads = model.roi_heads
    return sorted({*heads.box_in_features, *(heads.mask_in_features if heads.mask_on else ())})


def _use_stock_roi_align(model: nn.Module) -> None:
    """Replace each `GatherROIAlign` by `ROIAlign`, for which ONNX has an operator."""
    for name, module in list(model.named_modules()):
        if isinstance(module, GatherROIAlign):
            stock = ROIAlign(
                module.output_size, module.spatial_scale, module.sampling_ratio, module.aligned
            )
            model.set_submodule(name, stock)


def _export_graph(
    module: nn.Module, inputs: dict[str, Tensor], output_names: list[str], fold_constants: bool
) -> onnx.ModelProto:
    map_names = [name for name, tensor in inputs.items() if tensor.ndim == 4]
    map_names += [name for name in output_names if name not in RawDetections._fields]
    axes = {name: {2: f"{name} height", 3: f"{name} width"} for name in map_names}
    axes |= {name: {0: "candidates"} for name in output_names if name in RawDetections._fields}
    with warnings.catch_warnings(action="ignore"), _register_stable_sort(), io.BytesIO() as stream:
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            stream,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=output_names,
            dynamic_axes=axes,
            do_constant_folding=fold_constants,
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
        graph = onnx.load_from_string(stream.getvalue())
    onnx.helper.strip_doc_string(graph)  # they contain the paths of source files
    return graph


@contextmanager
def _register_stable_sort() -> Iterator[None]:
    """Let the exporter accept `sort(stable=True)` in this context. ONNX's TopK is always stable."""

    def export_sort(graph: Any, values: Any, *options: Any) -> Any:
        dim, descending = options[-2:]
        return symbolic_opset11.sort(graph, values, dim, descending)

    torch.onnx.register_custom_op_symbolic("aten::sort", export_sort, OPSET_VERSION)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::sort", OPSET_VERSION)
