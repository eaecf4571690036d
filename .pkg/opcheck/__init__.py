"""Find the ONNX nodes that a target will not run, repair them, and check the repair."""
