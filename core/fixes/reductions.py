"""Reductions over nothing, over bool, and in types that have few kernels."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.indexing import shape_from, size_of
from opcheck.core.graph.constants import argument
from opcheck.core.graph.emptiness import (
    axes_at_stake,
    empty_axis,
    is_never_empty,
    reduced_axes,
    stated_axes,
)
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, sizes, static_shape
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_OPSET_20 = '<ir_version: 9, opset_import: ["" : 20]>'
_SUMS = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum")
WITH_IDENTITY = (*_SUMS, "ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSumExp")


def extreme(dtype: T, highest: bool) -> float:
    """The value that no other of the type is above, or below."""
    if dtype == T.BOOL:
        return highest
    if dtype.is_integer():
        return int(dtype.max if highest else dtype.min)
    return math.inf if highest else -math.inf


def _neutral(node: ir.Node, dtype: T) -> float:
    """The element that changes no result, and alone gives that of the empty set."""
    if node.op_type in _SUMS:
        return 0
    return 1 if node.op_type == "ReduceProd" else extreme(dtype, node.op_type == "ReduceMin")


def appended(draft: Draft, x: ir.Value, axes: list[int], fill: float) -> ir.Value:
    """One more element at the end of each axis that can be empty."""
    for axis in axes:
        if is_never_empty(x, axis):
            continue
        # Concat, since Pad has few types, and old releases refuse to pad an empty tensor.
        shape = [1 if a == axis else size for a, size in enumerate(sizes(x) or ())]
        row = draft.constant(np.full([1] * len(shape), fill, element_type(x).numpy()))
        if shape != [1] * len(shape):
            lengths = (size_of(draft, x, a) if n is None else n for a, n in enumerate(shape))
            row = draft.op("Expand", row, shape_from(draft, *lengths))
            row.shape = ir.Shape(shape)
        x = draft.op("Concat", x, row, axis=axis)
    return x


def _fixed_axes(node: ir.Node) -> list[int]:
    return known(reduced_axes(node), "which axes it reduces")


@fix(
    WITH_IDENTITY,
    Exactness.EXACT,
    examples=[
        "(float[0,4] x) => (float[4] y) { y = ReduceMax<axes=[0], keepdims=0>(x) }",
        "(int32[n,0,m] x) => (int32[n,1,m] y) { y = ReduceMin<axes=[1]>(x) }",
        "(int64[2,0] x) => (int64[2,1] y) { y = ReduceProd<axes=[-1]>(x) }",
        "(float[n,2] x) => (int64[2,1] y) { i = NonZero(x) y = ReduceMax<axes=[1]>(i) }",
        "(double[n,m] x) => (double y) { y = ReduceMin<keepdims=0>(x) }",
    ],
)
def reduce_with_identity(node: ir.Node, draft: Draft) -> Outputs:
    """Append the reduction's identity to each axis that can be empty, so that none is.

    The result is then the specification's on every runtime: -inf for the maximum of nothing.
    """
    x = operands(node)[0]
    fill = _neutral(node, element_type(x))
    if reduced_axes(node) is None:
        return [_reduce_at_run_time(node, draft, x, fill)]
    shape = static_shape(node.outputs[0])
    if shape is not None and 0 in (sizes(x) or ()) and node.op_type != "ReduceLogSum":
        dtype = element_type(x)
        return [draft.lazy(lambda: np.full(shape, fill, dtype.numpy()), shape, dtype)]
    longer = appended(draft, x, _fixed_axes(node), fill)
    require(longer is not x, "no reduced axis can be empty")
    return draft.like(node, longer, axes=_fixed_axes(node))


def _reduce_at_run_time(node: ir.Node, draft: Draft, x: ir.Value, fill: float) -> ir.Value:
    """Where the axes are an input, every axis grows, and those that stay are cut back."""
    count = known(rank(x), "the rank")
    longer = appended(draft, x, list(range(count)), fill)
    require(longer is not x, "no reduced axis can be empty")
    (kept,) = draft.like(node, longer, *node.inputs[1:], keepdims=1)
    axes = operands(node)[1]
    given = draft.op("Mod", draft.op("Add", axes, draft.ints(count)), draft.ints(count))
    hits = draft.cast(draft.op("Equal", draft.ints(np.arange(count)[:, None]), given), T.INT64)
    # One more column of zeros, or of ones if no axes means all, keeps this sum from being empty.
    none = draft.cast(draft.op("Equal", draft.op("Size", axes), draft.ints(0)), T.INT64)
    all_axes = not attribute(node, "noop_with_empty_axes")
    column = draft.op("Mul", draft.ints(np.full([count, 1], all_axes)), none)
    reduced = draft.op("ReduceSum", draft.op("Concat", hits, column, axis=1), axes=[1], keepdims=0)
    reduced = draft.op("Greater", reduced, draft.ints(0))
    ends = draft.op("Where", reduced, draft.ints(1), draft.op("Shape", x))
    result = draft.op("Slice", kept, draft.ints([0] * count), ends)
    if attribute(node, "keepdims"):
        return result
    shape = draft.op("Compress", ends, draft.op("Not", reduced))
    return draft.op("Reshape", result, shape, allowzero=1)


@fix(
    ["ReduceMax", "ReduceMin"],
    Exactness.EXACT,
    examples=[
        _OPSET_20 + "(bool[3,n] x) => (bool[3] y) <int64[1] a = {1}>"
        "{ y = ReduceMax<keepdims=0>(x, a) }",
        _OPSET_20 + "(bool[n,m] x) => (bool[1,1] y) { y = ReduceMin(x) }",
    ],
)
def reduce_bool_as_number(node: ir.Node, draft: Draft) -> Outputs:
    """Reduce bool as 0 and 1. An axis that can be empty first gets the identity, false or true."""
    x = operands(node)[0]
    require(x.dtype == T.BOOL, "it is not on bool")
    numbers = draft.cast(x, draft.choose([T.INT32, T.FLOAT]))
    fill = node.op_type == "ReduceMin"
    if x.shape is None:  # no axis can be named, so the number that comes out is read with care
        (result,) = draft.like(node, draft.cast(numbers, T.FLOAT), *node.inputs[1:])
        return [draft.op("Greater", result, draft.scalar(0.5, result))]
    if reduced_axes(node) is None and not all(is_never_empty(x, a) for a in axes_at_stake(node)):
        return [draft.cast(_reduce_at_run_time(node, draft, numbers, fill), T.BOOL)]
    longer = appended(draft, numbers, axes_at_stake(node), fill)
    if axes := reduced_axes(node):
        return [draft.cast(draft.like(node, longer, axes=axes)[0], T.BOOL)]
    return [draft.cast(draft.like(node, longer, *node.inputs[1:])[0], T.BOOL)]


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
    require(dtype == T.DOUBLE or dtype.is_integer(), "a kernel or a cast serves this type")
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
    axis = attribute(node, "axis") % known(rank(x), "the rank")
    flattens = node.op_type == "Hardmax" and draft.opset < 13
    axes = list(range(axis, rank(x) or 0)) if flattens else [axis]
    best = draft.op("ReduceMin" if node.op_type == "ArgMin" else "ReduceMax", x, axes=axes)
    mask = draft.cast(draft.op("Equal", x, best), T.FLOAT)
    if node.op_type == "Hardmax":
        return [draft.cast(draft.like(node, mask)[0], dtype)]
    return draft.multi("ArgMax", [mask], dict(node.attributes), 1)


@fix(
    [*WITH_IDENTITY, "ReduceMean", "ArgMax", "ArgMin"],
    Exactness.EXACT,
    examples=[
        _OPSET_20 + "(float[n,3] x) => (float y) { y = ReduceL2<keepdims=0>(x) }",
        "(float[0,3] x) => (float[0] y) { y = ReduceMax<axes=[-1], keepdims=0>(x) }",
        "(float[0,3] x) => (int64[0,1] y) { y = ArgMax<axis=-1>(x) }",
    ],
)
def name_reduced_axes(node: ir.Node, draft: Draft) -> Outputs:
    """List a reduction's axes, counted from the front, where it names none or may be empty."""
    x, axes = operands(node)[0], _fixed_axes(node)
    given = stated_axes(node)
    require(axes and (not given or (min(given) < 0 and empty_axis(x))), "its axes are plain")
    if node.op_type.startswith("Arg"):
        return draft.like(node, x, axis=axes[0])
    return draft.like(node, x, axes=axes)
