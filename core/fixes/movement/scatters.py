"""The newer forms of scattering, from the older ones."""

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.sizes import (
    Arithmetic,
    as_value,
    broadcast_along,
    shape_from,
    size_of,
    sizes_of,
)
from opcheck.core.fixes.helpers.tensors import axis_of
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    ["ScatterElements", "ScatterND"],
    Exactness.ROUNDING,
    examples=[
        at_opset(29) + f"({t}[4] x, {t}[6] u) => ({t}[4] y) <int64[6] i = {{0, 1, 0, -3, 2, 1}}>"
        '{ y = ScatterElements<reduction="mean">(x, i, u) }'
        for t in ("float", "double", "int8", "int64")
    ]
    + [
        at_opset(29)
        + "(float16[3,n] x, float16[3,n] u) => (float16[3,n] y) <int32[3,1] i = {2, 0, 2}>"
        '{ y = ScatterND<reduction="mean">(x, i, u) }'
    ],
)
def scatter_mean_to_sums(node: ir.Node, draft: Draft) -> Outputs:
    """A scattered mean is a scattered sum over a scattered count, arranged not to overflow."""
    require(attribute(node, "reduction") == "mean", "it takes no mean")
    data, indices, updates = operands(node)
    dtype = element_type(data)

    def summed(first: ir.Value, others: ir.Value) -> ir.Value:
        return draft.like(node, first, indices, others, reduction="add")[0]

    def ones(like: ir.Value) -> ir.Value:
        return draft.op("Expand", draft.ints(1), draft.op("Shape", like))

    counts = summed(ones(data), ones(updates))
    if dtype.bitwidth < 64:
        wide = T.INT64 if dtype.is_integer() else T.FLOAT if dtype == T.FLOAT16 else T.DOUBLE
        total = summed(draft.cast(data, wide), draft.cast(updates, wide))
        if dtype.is_integer():
            return [draft.cast(_floored(draft, total, counts), dtype)]
        return [draft.cast(draft.op("Div", total, draft.cast(counts, wide)), dtype)]

    # With no wider type to add in, each term is divided first.
    own = draft.cast(counts, dtype)
    if node.op_type == "ScatterND":
        theirs = draft.op("GatherND", own, indices)
    else:
        theirs = draft.op("GatherElements", own, indices, axis=attribute(node, "axis"))
    terms = [(data, own), (updates, theirs)]
    shares = [draft.op("Div", value, count) for value, count in terms]
    if dtype == T.DOUBLE:
        return [summed(*shares)]
    rests = [
        draft.cast(draft.op("Sub", value, draft.op("Mul", share, count)), T.INT64)
        for (value, count), share in zip(terms, shares, strict=True)
    ]
    whole = summed(*(draft.cast(share, T.INT64) for share in shares))
    return [draft.cast(draft.op("Add", whole, _floored(draft, summed(*rests), counts)), dtype)]


def _floored(draft: Draft, a: ir.Value, b: ir.Value) -> ir.Value:
    """a / b, rounded down where Div would round towards zero."""
    return draft.op("Div", draft.op("Sub", a, draft.op("Mod", a, b)), b)


@fix(
    "TensorScatter",
    Exactness.EXACT,
    examples=[
        at_opset(24)
        + "(float[2,3,6,4] c, float[2,3,2,4] u) => (float[2,3,6,4] y) <int64[2] w = {1, 4}>"
        "{ y = TensorScatter(c, u, w) }",
        at_opset(24) + "(float[2,6,n] c, float[2,3,n] u) => (float[2,6,n] y) <int64[2] w = {5, 8}>"
        '{ y = TensorScatter<mode="circular">(c, u, w) }',
        at_opset(24)
        + "(int32[b,6,2] c, int32[b,s,2] u) => (int32[b,6,2] y) { y = TensorScatter(c, u) }",
    ],
)
def cache_update_to_scatter(node: ir.Node, draft: Draft) -> Outputs:
    """TensorScatter is a ScatterElements at each sample's write index and the places after it."""
    cache, update = operands(node)[:2]
    count = known(rank(cache), "the rank")
    axis = axis_of(node)
    places = broadcast_along(
        draft, Arithmetic(draft).count_to(size_of(draft, update, axis)), axis, count
    )
    if (starts := optional_input(node, 2)) is not None:
        places = draft.op("Add", places, broadcast_along(draft, starts, 0, count))
    if attribute(node, "mode") == "circular":
        places = draft.op("Mod", places, as_value(draft, size_of(draft, cache, axis)))
    indices = draft.op("Expand", places, shape_from(draft, *sizes_of(draft, update)))
    return [draft.op("ScatterElements", cache, indices, update, axis=axis)]
