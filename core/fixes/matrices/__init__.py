"""MatMul, Gemm, Einsum and Trilu."""
