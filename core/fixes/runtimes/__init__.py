"""What ONNX Runtime adds to the standard, or trips over."""
