"""ONNX Runtime's optimizer, held against the same release with its optimizer off."""
