"""The DirectML provider of ONNX Runtime."""
