"""Trilu for opsets and devices that lack it."""

import onnx_ir as ir

from opcheck.core.fixes.helpers.sizes import Arithmetic, size_of
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "Trilu",
    Exactness.EXACT,
    examples=[
        "(float[2,n,4] x) => (float[2,n,4] y) { y = Trilu(x) }",
        "(int64[3,5] x) => (int64[3,5] y) <int64 k = {-1}> { y = Trilu<upper=0>(x, k) }",
        "(bool[4,n] x) => (bool[4,n] y) <int64 k = {2}> { y = Trilu(x, k) }",
    ],
)
def trilu_to_mask(node: ir.Node, draft: Draft) -> Outputs:
    """Trilu keeps the elements whose column less their row is at least, or at most, k."""
    x, counter = operands(node)[0], Arithmetic(draft)
    require(element_type(x) != ir.DataType.STRING, "a string has no zero")
    rows, columns = (counter.count_to(size_of(draft, x, axis)) for axis in (-2, -1))
    diagonals = draft.op("Sub", columns, draft.op("Unsqueeze", rows, axes=[1]))
    k = optional_input(node, 1) or draft.ints(0)
    outside = draft.op("Less" if attribute(node, "upper") else "Greater", diagonals, k)
    if x.dtype == ir.DataType.BOOL:
        return [draft.op("And", draft.op("Not", outside), x)]
    return [draft.op("Where", outside, draft.scalar(0, x), x)]
