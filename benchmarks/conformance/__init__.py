"""opcheck's CPU verdicts and patches, held against real ONNX Runtime releases."""
