"""Operators on tensors that are or may be empty, and reductions over no axes."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.tensors import appended, axis_of, extreme
from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.emptiness import (
    empty_axis,
    is_never_empty,
    possibly_reduced_axes,
    reduced_axes,
    stated_axes,
)
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank, sizes, static_shape
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_SUMS = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum")
_WITH_IDENTITY = (*_SUMS, "ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSumExp")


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
        "(float[2,n] x) => (float[2,m] y, int64[2,m] i) <int64[1] k = {1}> { y, i = TopK(x, k) }"
    ],
)
def take_at_most_k(node: ir.Node, draft: Draft) -> Outputs:
    """TopK takes all the elements where there are fewer than K, in place of failing."""
    x, k = operands(node)[0], known(optional_input(node, 1), "K as an input")
    axis = axis_of(node)
    require(is_constant(k) and known(sizes(x), "the rank")[axis] is None, "its count is fixed")
    count = draft.op("Gather", draft.op("Shape", x), draft.ints([axis]))
    return draft.like(node, x, draft.op("Where", draft.op("Less", count, k), count, k))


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
    rows = range(axis_of(node))
    axes = [axis for axis in rows if not is_never_empty(x, axis)]
    require(axes, "it always has rows")
    results = draft.like(node, appended(draft, x, axes, 0), *node.inputs[1:])
    bounds = {"starts": [0] * len(axes), "ends": [-1] * len(axes), "axes": axes}
    return [draft.op("Slice", result, **bounds) for result in results]


@fix(
    [*_WITH_IDENTITY, "ReduceMean"],
    Exactness.ROUNDING,
    examples=[
        at_opset(18) + "(float[n,3] x) => (float[n,3] y)"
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


def _neutral(node: ir.Node, dtype: T) -> float:
    """The element that changes no result, and alone gives that of the empty set."""
    if node.op_type in _SUMS:
        return 0
    return 1 if node.op_type == "ReduceProd" else extreme(dtype, node.op_type == "ReduceMin")


def _fixed_axes(node: ir.Node) -> list[int]:
    return known(reduced_axes(node), "which axes it reduces")


@fix(
    _WITH_IDENTITY,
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
        at_opset(20) + "(bool[3,n] x) => (bool[3] y) <int64[1] a = {1}>"
        "{ y = ReduceMax<keepdims=0>(x, a) }",
        at_opset(20) + "(bool[n,m] x) => (bool[1,1] y) { y = ReduceMin(x) }",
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
    if reduced_axes(node) is None and not all(
        is_never_empty(x, a) for a in possibly_reduced_axes(node)
    ):
        return [draft.cast(_reduce_at_run_time(node, draft, numbers, fill), T.BOOL)]
    longer = appended(draft, numbers, possibly_reduced_axes(node), fill)
    if axes := reduced_axes(node):
        return [draft.cast(draft.like(node, longer, axes=axes)[0], T.BOOL)]
    return [draft.cast(draft.like(node, longer, *node.inputs[1:])[0], T.BOOL)]


@fix(
    [*_WITH_IDENTITY, "ReduceMean", "ArgMax", "ArgMin"],
    Exactness.EXACT,
    examples=[
        at_opset(20) + "(float[n,3] x) => (float y) { y = ReduceL2<keepdims=0>(x) }",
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
