#!/usr/bin/env python
"""Write each zoo model's ONNX form: a graph that reads its weights from the .safetensors file."""

import numpy as np
import onnx
from safetensors.numpy import load_file

from plate_det2.checkpoint.resolve import MODELS, get_zoo_path
from plate_det2.export.onnx import OnnxExport
from plate_det2.inference.onnx.graph import SHARED_WEIGHTS_KEY, get_state_dict_key

for weights_path in map(get_zoo_path, MODELS):
    model = OnnxExport(weights_path, fuse_norms=False).build_graph()
    weights = load_file(weights_path)
    for tensor in model.graph.initializer:
        stored = weights.get(get_state_dict_key(tensor), np.empty(0))
        if np.array_equal(stored, onnx.numpy_helper.to_array(tensor)):
            tensor.ClearField("raw_data")
    model.metadata_props.add(key=SHARED_WEIGHTS_KEY)
    onnx.save(model, weights_path.with_suffix(".onnx"))
