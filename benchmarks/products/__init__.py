"""INT8 and 4-bit weights for transformers, beside the quantizers of ONNX Runtime."""
