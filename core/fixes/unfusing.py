"""Keep two nodes from being fused."""

import onnx_ir as ir

from opcheck.core.graph.walk import produced_by
from opcheck.core.rewrite.draft import Draft, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_PARTNERS = {
    "MatMul": "Transpose",
    "Mul": "Sigmoid",
    "Relu": "Gemm",
    "Sigmoid": "Gemm",
    "Tanh": "Gemm",
}


@fix(
    sorted(_PARTNERS),
    Exactness.EXACT,
    examples=[
        "(double[n,3] x) => (double[n,3] y) { s = Sigmoid(x) y = Mul(x, s) }",
        "(double[3,n] x, double[3,2] w) => (double[n,2] y) { t = Transpose(x) y = MatMul(t, w) }",
    ],
)
def keep_unfused(node: ir.Node, draft: Draft) -> Outputs:
    """Put a Sum of one tensor between two nodes in double, so that no optimizer fuses them.

    An Identity would be removed first.
    """

    def is_partner(value: ir.Value | None) -> bool:
        double = value is not None and value.dtype == ir.DataType.DOUBLE
        return double and produced_by(value, _PARTNERS[node.op_type]) is not None

    require(any(map(is_partner, node.inputs)), "nothing would be fused with it")
    return draft.like(node, *(draft.op("Sum", v) if is_partner(v) else v for v in node.inputs))
