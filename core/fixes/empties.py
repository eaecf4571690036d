"""Operators on tensors that are or may be empty, and reductions over no axes."""

import numpy as np
import onnx_ir as ir

from opcheck.core.fixes.reductions import WITH_IDENTITY, appended
from opcheck.core.graph.emptiness import is_never_empty, stated_axes
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    ["Expand", "MatMul"],
    Exactness.EXACT,
    examples=[
        "(float[2,1] x) => (float[2,0] y) <int64[2] s = {2,0}> { y = Expand(x, s) }",
        "(float[2,0] a, float[0,3] b) => (float[2,3] y) { y = MatMul(a, b) }",
    ],
)
def nothing_to_zeros(node: ir.Node, draft: Draft) -> Outputs:
    """A result that is empty, or a product of empty matrices, is a constant of zeros."""
    result = node.outputs[0]
    require(0 in (element_count(result), element_count(operands(node)[0])), "nothing is empty")
    shape = fixed_shape(result)
    return [draft.lazy(lambda: np.zeros(shape), shape, element_type(result))]


@fix(
    "TopK",
    Exactness.EXACT,
    examples=[
        "(float[n,4] x) => (float[n,2] y, int64[n,2] i) <int64[1] k = {2}> { y, i = TopK(x, k) }"
    ],
)
def search_a_spare_row(node: ir.Node, draft: Draft) -> Outputs:
    """Give TopK one more row on each axis that can be empty, and drop it from the results."""
    x = operands(node)[0]
    rows = range(attribute(node, "axis") % known(rank(x), "the rank"))
    axes = [axis for axis in rows if not is_never_empty(x, axis)]
    require(axes, "it always has rows")
    results = draft.like(node, appended(draft, x, axes, 0), *node.inputs[1:])
    bounds = {"starts": [0] * len(axes), "ends": [-1] * len(axes), "axes": axes}
    return [draft.op("Slice", result, **bounds) for result in results]


@fix(
    [*WITH_IDENTITY, "ReduceMean"],
    Exactness.ROUNDING,
    examples=[
        '<ir_version: 8, opset_import: ["" : 18]> (float[n,3] x) => (float[n,3] y)'
        f"{{ a = Exp(x) y = Reduce{kind}<noop_with_empty_axes=1>(a) }}"
        for kind in ("Max", "L2", "LogSum", "SumSquare")
    ],
)
def reduce_no_axes(node: ir.Node, draft: Draft) -> Outputs:
    """A reduction over no axes is only its steps before and after the sum."""
    require(attribute(node, "noop_with_empty_axes") and stated_axes(node) == [], "it has axes")
    x = operands(node)[0]
    if node.op_type == "ReduceSumSquare":
        return [draft.op("Mul", x, x)]
    step = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}.get(node.op_type)
    return [draft.op(step, x) if step else x]
