"""INT8 and 4-bit weights for a model whose work is in matrix products, as a transformer's is."""
