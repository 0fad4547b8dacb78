"""Convert a model to ONNX, int8 ONNX, .pth or .safetensors."""
