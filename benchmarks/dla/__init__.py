"""The DLA goals, and a check of the patched models in a real TensorRT."""
