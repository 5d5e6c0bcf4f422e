"""The CPU back end, on ONNX Runtime."""
