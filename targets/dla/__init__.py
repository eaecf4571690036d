"""NVIDIA's Deep Learning Accelerator, as TensorRT uses it."""
