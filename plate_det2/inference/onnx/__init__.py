"""Run exported models with ONNX Runtime and OpenVINO, without torch."""
