"""Gemm in the types that only MatMul has."""

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, element_type, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "Gemm",
    Exactness.ROUNDING,
    examples=[
        "(double[3,n] a, double[4,3] b, double[4] c) => (double[n,4] y)"
        "{ y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, b, c) }",
        "(int32[2,3] a, int32[3,4] b, int32[4] c) => (int32[2,4] y) { y = Gemm(a, b, c) }",
    ],
)
def gemm_to_matmul(node: ir.Node, draft: Draft) -> Outputs:
    """Gemm(a, b, c) = alpha * MatMul(a, b) + beta * c."""
    a, b, *c = operands(node)
    dtype = element_type(a)
    require(dtype.bitwidth >= 32, "a small float would be rounded twice")

    def scaled(x: ir.Value, name: str) -> ir.Value:
        factor = attribute(node, name)
        require(dtype.is_floating_point() or factor == int(factor), f"{name} is no integer")
        return x if factor == 1 else draft.op("Mul", x, draft.scalar(factor, x))

    a, b = (
        draft.op("Transpose", v, perm=[1, 0]) if attribute(node, name) else v
        for v, name in ((a, "transA"), (b, "transB"))
    )
    y = scaled(draft.op("MatMul", a, b), "alpha")
    # ONNX Runtime would fuse an Add back into the Gemm.
    add = "Sum" if dtype.is_floating_point() and draft.opset >= 8 else "Add"
    return [draft.op(add, y, scaled(c[0], "beta")) if c and attribute(node, "beta") else y]
