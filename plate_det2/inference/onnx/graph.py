"""Read an exported graph, and join or split its two subgraphs.

The trunk is the convolutions from the image to the feature maps. The heads are the box decoding,
NMS and masks, whose tensor shapes depend on the image content. Each can use a different runtime.
"""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from safetensors.numpy import load_file

from plate_det2.checkpoint.metadata import METADATA_KEY
from plate_det2.errors import InputError

TRUNK_PREFIX = "trunk/"
# Marks a graph whose weights are stored in the .safetensors file with the same stem.
SHARED_WEIGHTS_KEY = "plate_det2_shared_weights"


def read_graph(path: Path) -> onnx.ModelProto:
    """Read an exported model with its weights. Reject a graph that refers to external data."""
    try:
        model = onnx.load_from_string(path.read_bytes())
    except DecodeError as error:
        raise InputError(f"{path} is not a valid ONNX model: it may be truncated.") from error
    if METADATA_KEY not in (properties := get_metadata_props(model)):
        raise InputError(f"{path} was not written by plate-det2 export.")
    if _has_external_data(model):
        raise InputError(f"{path} refers to external data, which plate-det2 export never writes.")
    if SHARED_WEIGHTS_KEY in properties:
        if not (weights_path := path.with_suffix(".safetensors")).is_file():
            raise InputError(f"{path} has no weights. Put {weights_path.name} in its directory.")
        weights = load_file(weights_path)
        for tensor in model.graph.initializer:
            if not tensor.raw_data:
                tensor.raw_data = weights[get_state_dict_key(tensor)].astype("<f4").tobytes()
    return model


def _has_external_data(message: Message) -> bool:
    if isinstance(message, onnx.TensorProto):
        return message.data_location == message.EXTERNAL
    nested_values = (value for field, value in message.ListFields() if field.message_type)
    return any(
        _has_external_data(child)
        for value in nested_values
        for child in ([value] if isinstance(value, Message) else value)
    )


def get_metadata_props(model: onnx.ModelProto) -> dict[str, str]:
    """Return `model.metadata_props` as a dict."""
    return {entry.key: entry.value for entry in model.metadata_props}


def get_state_dict_key(tensor: onnx.TensorProto) -> str:
    """Return the key of an initializer in the torch model's state dict."""
    return tensor.name.removeprefix(TRUNK_PREFIX).removeprefix("model.")


def join_graphs(trunk: onnx.ModelProto, heads: onnx.ModelProto) -> onnx.ModelProto:
    """Connect each output `name` of `trunk` to the input `TRUNK_PREFIX + name` of `heads`."""
    trunk = onnx.compose.add_prefix(trunk, TRUNK_PREFIX, rename_inputs=False)
    feature_names = {output.name for output in trunk.graph.output}
    features = [value for value in heads.graph.input if value.name in feature_names]
    other_inputs = [value for value in heads.graph.input if value.name not in feature_names]
    graph = onnx.helper.make_graph(
        [*trunk.graph.node, *heads.graph.node],
        "plate_det2",
        [*trunk.graph.input, *other_inputs],
        heads.graph.output,
        [*trunk.graph.initializer, *heads.graph.initializer],
        value_info=features,
    )
    return _make_model_like(heads, graph)


def split_graph(model: onnx.ModelProto) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Return the trunk and the heads. This is the inverse of `join_graphs`."""
    graph = model.graph
    features = [value for value in graph.value_info if _is_in_trunk(value)]
    image, *other_inputs = graph.input

    def extract_subgraph(is_trunk: bool, inputs: list, outputs: list) -> onnx.ModelProto:
        nodes = [node for node in graph.node if _is_in_trunk(node) == is_trunk]
        weights = [tensor for tensor in graph.initializer if _is_in_trunk(tensor) == is_trunk]
        name = "trunk" if is_trunk else "heads"
        subgraph = onnx.helper.make_graph(nodes, name, inputs, outputs, weights)
        return _make_model_like(model, subgraph)

    return (
        extract_subgraph(True, [image], features),
        extract_subgraph(False, [*features, *other_inputs], list(graph.output)),
    )


def _is_in_trunk(element: onnx.NodeProto | onnx.TensorProto | onnx.ValueInfoProto) -> bool:
    return element.name.startswith(TRUNK_PREFIX)


def _make_model_like(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    return onnx.helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=model.ir_version
    )
