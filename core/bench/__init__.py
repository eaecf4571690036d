"""Build models on a real runtime, check their outputs and time them."""
