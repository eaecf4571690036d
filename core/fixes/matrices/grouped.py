"""GroupedMatMul, the product of mixture-of-experts layers."""

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.sizes import Arithmetic, as_value, reshaped, size_of
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "GroupedMatMul",
    Exactness.ROUNDING,
    examples=[
        at_opset(29) + "(float[3,4] x, float[3,4,n] w, float[3,n] b) => (float[3,2,n] y)"
        "<int64[3,2] i = {0, 2, 1, 1, 2, 0}> { y = GroupedMatMul(x, w, i, b) }",
        at_opset(29) + "(float[2,k] x, float[3,5,k] w) => (float[2,1,5] y)"
        "<int32[2,1] i = {2, 0}> { y = GroupedMatMul<transB=1>(x, w, i) }",
    ],
)
def grouped_matmul_to_matmul(node: ir.Node, draft: Draft) -> Outputs:
    """Multiply every row by every group's matrix, and gather the chosen results.

    That does the work of all groups. ONNX's own body copies a whole matrix for each choice
    instead, which takes gigabytes on a real layer.
    """
    x, weights, groups = operands(node)[:3]
    math = Arithmetic(draft)
    if attribute(node, "transB"):
        weights = draft.op("Transpose", weights, perm=[0, 2, 1])
    rows, count, width = size_of(draft, x, 0), *(size_of(draft, weights, a) for a in (0, 2))
    every = reshaped(draft, draft.op("MatMul", x, weights), math.mul(count, rows), width)
    first = draft.op("Mul", draft.cast(groups, ir.DataType.INT64), as_value(draft, rows))
    y = draft.op(
        "Gather", every, draft.op("Add", first, reshaped(draft, math.count_to(rows), rows, 1))
    )
    if (bias := optional_input(node, 3)) is not None:
        y = draft.op("Add", y, draft.op("Gather", bias, groups))
    return [y]
