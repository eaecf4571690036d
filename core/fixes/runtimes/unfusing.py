"""Forms that an optimizer leaves alone, or cannot get wrong."""

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.graph.constants import argument
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands, optional_input, produced_by
from opcheck.core.rewrite.draft import Draft, known, require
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


@fix(
    "Pad",
    Exactness.EXACT,
    examples=[
        at_opset(18) + "(float[n,2,3] x) => (float[m,2,4] y)"
        '<int64[4] p = {0,2,1,1}, int64[2] a = {-1,0}> { y = Pad(x, p, "", a) }'
    ],
)
def pad_every_axis(node: ir.Node, draft: Draft) -> Outputs:
    """A Pad with `axes` is one without, whose pads are zero on the other axes."""
    x, axes = operands(node)[0], known(argument(node, "axes"), "axes")
    count, given = known(rank(x), "the rank"), argument(node, "pads")
    pads = [0] * 2 * count
    for i, axis in enumerate(axes):
        pads[axis % count], pads[axis % count + count] = given[i], given[i + len(axes)]
    return draft.like(node, x, draft.ints(pads), optional_input(node, 2))
