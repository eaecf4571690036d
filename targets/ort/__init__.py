"""What the CPU and DirectML providers of ONNX Runtime share."""
