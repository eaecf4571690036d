"""Build and time models with TensorRT: through its Python bindings, or with trtexec."""
