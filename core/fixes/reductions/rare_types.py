"""Reductions and searches in types that have few kernels."""

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.sizes import Arithmetic, broadcast_along, size_of
from opcheck.core.fixes.helpers.tensors import axis_of
from opcheck.core.graph.constants import argument
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


def _reduce(draft: Draft, op_type: str, x: ir.Value, like: ir.Node) -> ir.Value:
    """Another reduction over the same axes."""
    axes = operands(like)[1] if len(operands(like)) > 1 else argument(like, "axes")
    noop = attribute(like, "noop_with_empty_axes") or None
    return draft.op(
        op_type, x, axes=axes, keepdims=attribute(like, "keepdims"), noop_with_empty_axes=noop
    )


@fix(
    ["ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare", "ReduceMean"],
    Exactness.ROUNDING,
    examples=[
        "(double[n,4] x) => (double[n,1] y) { y = ReduceL1<axes=[1]>(x) }",
        "(double[n,4] x) => (double[4] y) { y = ReduceL2<axes=[0], keepdims=0>(x) }",
        "(double[3,4] x) => (double[1,1] y) { a = Exp(x) y = ReduceLogSum(a) }",
        "(int64[3,n] x) => (int64[3,1] y) { y = ReduceMean<axes=[1]>(x) }",
    ],
)
def reduce_through_sum(node: ir.Node, draft: Draft) -> Outputs:
    """The norms, the logarithm of a sum and the mean of integers, from ReduceSum."""
    x, op = operands(node)[0], node.op_type
    dtype = element_type(x)
    require(dtype in (T.DOUBLE, T.FLOAT) or dtype.is_integer(), "a cast serves this type")
    if op == "ReduceMean":
        total = _reduce(draft, "ReduceSum", x, node)
        parts = draft.op("Max", draft.op("Size", total), draft.ints(1))
        count = draft.op("Max", draft.op("Div", draft.op("Size", x), parts), draft.ints(1))
        require(dtype.is_integer(), "the mean of no floats is not a number")
        return [draft.op("Div", total, draft.cast(count, dtype))]
    if op != "ReduceLogSum":
        x = draft.op("Abs", x) if op == "ReduceL1" else draft.op("Mul", x, x)
    total = _reduce(draft, "ReduceSum", x, node)
    last = {"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}.get(op)
    return [draft.op(last, total) if last else total]


@fix(
    ["ArgMax", "ArgMin", "Hardmax"],
    Exactness.EXACT,
    examples=[
        "(int64[n,5] x) => (int64[n] y) { y = ArgMax<axis=1, keepdims=0>(x) }",
        "(int64[5,3] x) => (int64[1,3] y) { y = ArgMin<select_last_index=1>(x) }",
        "(double[n,5] x) => (double[n,5] y) { y = Hardmax(x) }",
    ],
)
def locate_by_mask(node: ir.Node, draft: Draft) -> Outputs:
    """Find the extreme value with a reduction, then its place in the mask of equal values."""
    (x,) = operands(node)
    dtype = element_type(x)
    require(dtype in (T.INT64, T.DOUBLE), "a cast serves this type")
    axis = axis_of(node)
    flattens = node.op_type == "Hardmax" and draft.opset < 13
    axes = list(range(axis, rank(x) or 0)) if flattens else [axis]
    best = draft.op("ReduceMin" if node.op_type == "ArgMin" else "ReduceMax", x, axes=axes)
    mask = draft.cast(draft.op("Equal", x, best), T.FLOAT)
    if node.op_type == "Hardmax":
        return [draft.cast(draft.like(node, mask)[0], dtype)]
    return draft.multi("ArgMax", [mask], dict(node.attributes), 1)


@fix(
    "Hardmax",
    Exactness.EXACT,
    examples=[
        "(float[n,5] x) => (float[n,5] y) { y = Hardmax(x) }",
        "(float[2,3,4] x) => (float[2,3,4] y) { y = Hardmax<axis=1>(x) }",
    ],
)
def hardmax_from_argmax(node: ir.Node, draft: Draft) -> Outputs:
    """Hardmax is 1 where the position along the axis equals ArgMax's."""
    (x,) = operands(node)
    axis, count = axis_of(node), known(rank(x), "the rank")
    require(draft.opset >= 13 or axis == count - 1, "it flattens several axes")
    positions = broadcast_along(
        draft, Arithmetic(draft).count_to(size_of(draft, x, axis)), axis, count
    )
    chosen = draft.op("Equal", draft.op("ArgMax", x, axis=axis), positions)
    return [draft.cast(chosen, element_type(x))]
