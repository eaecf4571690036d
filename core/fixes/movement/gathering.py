"""Operators that only move values, written with indices so that they serve any type and size."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.sizes import (
    Arithmetic,
    Size,
    as_value,
    broadcast_along,
    reshaped,
    shape_from,
    size_of,
    sizes_of,
    tabulated,
)
from opcheck.core.graph.constants import constant
from opcheck.core.graph.geometry import constant_pads, slides
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "Pad",
    Exactness.EXACT,
    examples=[
        "(float[n,3] x) => (float[n,6] y) <int64[4] p = {0,2,0,1}>"
        '{ y = Pad<mode="reflect">(x, p) }',
        at_opset(19) + "(int32[2,n] x) => (int32[3,m] y)"
        '<int64[4] p = {1,0,0,1}> { y = Pad<mode="wrap">(x, p) }',
    ],
)
def pad_by_gathering(node: ir.Node, draft: Draft) -> Outputs:
    """Reflecting and wrapping pads of any length are a Gather along each padded axis."""
    x, mode = operands(node)[0], attribute(node, "mode")
    require(mode in ("reflect", "wrap"), "it neither reflects nor wraps")
    for axis, (before, after) in enumerate(known(constant_pads(node), "the pads")):
        require(min(before, after) >= 0, "it also crops")
        if before or after:
            places = _folded_places(draft, size_of(draft, x, axis), before, after, mode)
            x = draft.op("Gather", x, places, axis=axis)
    return [x]


def _folded_places(draft: Draft, size: Size, before: int, after: int, mode: str) -> ir.Value:
    def table(draft: Draft) -> Sequence[ir.Value]:
        calc = Arithmetic(draft)
        places = calc.sub(calc.count_to(calc.add(size, before + after)), before)
        period = size if mode == "wrap" else calc.most(calc.mul(calc.sub(size, 1), 2), 1)
        turn = draft.op("Mod", as_value(draft, places), as_value(draft, period))
        return [
            turn if mode == "wrap" else as_value(draft, calc.least(turn, calc.sub(period, turn)))
        ]

    return tabulated(draft, isinstance(size, int), table)[0]


@fix(
    "OneHot",
    Exactness.EXACT,
    examples=[
        "(int64[n,3] i, double[2] v) => (double[n,4,3] y) <int64 d = {4}>"
        "{ y = OneHot<axis=1>(i, d, v) }",
        "(int64[5] i, float[2] v) => (float[5,3] y) <int64[1] d = {3}> { y = OneHot(i, d, v) }",
    ],
)
def one_hot_by_comparing(node: ir.Node, draft: Draft) -> Outputs:
    """OneHot compares the indices with 0 to depth - 1, for any mix of its three types."""
    indices, depth, values = operands(node)
    count = known(rank(indices), "the rank") + 1
    axis = attribute(node, "axis") % count
    depth = draft.reshape(draft.cast(depth, T.INT64), [])
    indices = draft.cast(indices, T.INT64)
    negative = draft.op("Less", indices, draft.ints(0))
    indices = draft.op("Where", negative, draft.op("Add", indices, depth), indices)
    classes = broadcast_along(draft, Arithmetic(draft).count_to(depth), axis, count)
    hot = draft.op("Equal", draft.op("Unsqueeze", indices, axes=[axis]), classes)
    return [draft.op("Gather", values, draft.cast(hot, T.INT32))]


@fix(
    "MaxUnpool",
    Exactness.EXACT,
    examples=[
        "(float[1,1,2,2] x) => (float[1,1,4,4] y) <int64[1,1,2,2] i = {5,7,13,14}>"
        "{ y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(x, i) }",
        "(float[n,2,4] x) => (float[n,2,4] y) { m, i = MaxPool<kernel_shape=[2], strides=[2]>(x)"
        " s = Shape(x) y = MaxUnpool<kernel_shape=[2], strides=[2]>(m, i, s) }",
    ],
)
def max_unpool_to_scatter(node: ir.Node, draft: Draft) -> Outputs:
    """MaxUnpool scatters its values into zeros, at indices into the flattened result."""
    (x, indices, *_), shape = operands(node), optional_input(node, 2)
    if shape is None:
        calc, extent = Arithmetic(draft), sizes_of(draft, x)
        for s in known(slides(node), "the kernel's shape"):
            rest = s.kernel - s.stride - s.before - s.after
            extent[s.axis] = calc.add(calc.mul(extent[s.axis], s.stride), rest)
        shape = shape_from(draft, *extent)
    zeros, places, flat = (
        draft.op("Reshape", value, shape=[-1])
        for value in (draft.op("Expand", draft.scalar(0, x), shape), indices, x)
    )
    return [draft.op("Reshape", draft.op("ScatterElements", zeros, places, flat), shape)]


@fix(
    ["DepthToSpace", "SpaceToDepth"],
    Exactness.EXACT,
    examples=[
        "(int64[n,8,2,3] x) => (int64[n,2,4,6] y) { y = DepthToSpace<blocksize=2>(x) }",
        '(int64[1,8,n,3] x) => (int64[1,2,m,6] y) { y = DepthToSpace<blocksize=2, mode="CRD">(x) }',
        "(int64[n,2,4,6] x) => (int64[n,8,2,3] y) { y = SpaceToDepth<blocksize=2>(x) }",
    ],
)
def blocks_to_transpose(node: ir.Node, draft: Draft) -> Outputs:
    """DepthToSpace and SpaceToDepth are a Transpose between two Reshapes."""
    (x,), block, calc = operands(node), attribute(node, "blocksize"), Arithmetic(draft)
    require(rank(x) == 4 and element_type(x) != T.FLOAT, "a kernel serves it")
    n, c, h, w = sizes_of(draft, x)
    depth_first = attribute(node, "mode", "DCR") == "DCR"
    if node.op_type == "DepthToSpace":
        c = calc.div(c, block * block)
        split = (n, block, block, c, h, w) if depth_first else (n, c, block, block, h, w)
        perm = [0, 3, 4, 1, 5, 2] if depth_first else [0, 1, 4, 2, 5, 3]
        joined = n, c, calc.mul(h, block), calc.mul(w, block)
    else:
        h, w = calc.div(h, block), calc.div(w, block)
        split = n, c, h, block, w, block
        perm = [0, 3, 5, 1, 2, 4] if depth_first else [0, 1, 3, 5, 2, 4]
        joined = n, calc.mul(c, block * block), h, w
    return [reshaped(draft, draft.op("Transpose", reshaped(draft, x, *split), perm=perm), *joined)]


@fix(
    "GatherND",
    Exactness.EXACT,
    slow=True,
    examples=[
        "(bool[1,4] x) => (bool[1,1,4] y) <int64[1,1,4,2] i = {0,0,0,1,0,2,0,3}>"
        "{ y = GatherND(x, i) }",
        "(float[2,3,2] x) => (float[3,2] y) <int64[3,2] i = {1,-1,0,0,-2,2}>{ y = GatherND(x, i) }",
        "(float[2,3] x, bool[4,2] b) => (float[4] y) { i = Cast<to=7>(b) y = GatherND(x, i) }",
    ],
)
def gather_on_one_axis(node: ir.Node, draft: Draft) -> Outputs:
    """GatherND is a Gather once the axes that it indexes are one, or only a Reshape."""
    (x, indices), result = operands(node), fixed_shape(node.outputs[0])
    require(not attribute(node, "batch_dims"), "it has batch axes")
    shape, depth = fixed_shape(x), fixed_shape(indices)[-1]
    require(0 not in shape, "it is empty")
    extents, count = np.array(shape[:depth]), math.prod(shape[:depth])
    strides = count // np.cumprod(extents)
    if (listed := constant(indices)) is not None:
        require(np.all((-extents <= listed) & (listed < extents)), "an index is out of range")
        flat = (listed % extents @ strides).reshape(-1)
        if np.array_equal(flat, np.arange(count)):
            return [draft.reshape(x, result)]
        places = draft.ints(flat)
    else:
        places = draft.reshape(draft.cast(indices, T.INT64), [-1, depth])
        wrapped = draft.cast(draft.op("Less", places, draft.ints(0)), T.INT64)
        places = draft.op("Add", places, draft.op("Mul", wrapped, draft.ints(extents)))
        places = draft.op("Mul", places, draft.ints(strides))
        places = draft.op("ReduceSum", places, axes=[1], keepdims=0)
    rows = draft.reshape(x, [count, *shape[depth:]])
    return [draft.reshape(draft.op("Gather", rows, places), result)]
