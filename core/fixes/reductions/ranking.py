"""TopK with a K that is large or computed, and selections whose size the data decides."""

import math

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.sizes import (
    Arithmetic,
    Size,
    as_value,
    broadcast_along,
    shape_from,
    size_of,
    sizes_of,
)
from opcheck.core.fixes.helpers.tensors import axis_of, extreme, join, transpose
from opcheck.core.graph.constants import argument, is_constant
from opcheck.core.graph.ranges import greatest_k
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_ROUND_SIZES = (3840, 1024)  # what sorting kernels are known to take
_MOST_ROUNDS = 64
_MOST_COMPARED = 2**26  # pairs of elements


def _filled(draft: Draft, like: ir.Value, number: ir.Value, axis: int, length: Size) -> ir.Value:
    extent = sizes_of(draft, like)
    extent[axis] = length
    return draft.op("Expand", number, shape_from(draft, *extent))


@fix(
    "TopK",
    Exactness.EXACT,
    examples=[
        "(float[n,8000] x) => (float[n,7900] y, int64[n,7900] i) <int64[1] k = {7900}>"
        "{ y, i = TopK(x, k) }",
        "(int32[4000,2] x) => (int32[3841,2] y, int64[3841,2] i) <int64[1] k = {3841}>"
        "{ y, i = TopK<axis=0, largest=0>(x, k) }",
    ],
)
def top_k_in_rounds(node: ir.Node, draft: Draft) -> Outputs:
    """A large TopK is several small ones, each over what the earlier ones left.

    What was taken is cut out, not masked, so ties and infinities keep their order.
    """
    x, axis, calc = operands(node)[0], axis_of(node), Arithmetic(draft)
    given, most = argument(node, "k"), draft.choose(_ROUND_SIZES)
    wanted = given[0] if isinstance(given, list) else given
    require(most < wanted <= most * _MOST_ROUNDS, "its K is small, or far too large")
    settings = {"axis": axis, "largest": attribute(node, "largest")}
    count, length = known(rank(x), "the rank"), size_of(draft, x, axis)
    line = broadcast_along(draft, draft.cast(calc.count_to(length), T.INT32), axis, count)
    places, zero = _filled(draft, x, line, axis, length), draft.constant(0, T.INT32)
    values, indices = [], []
    for done in range(0, wanted, most):
        top, at = draft.multi(
            "TopK", [x], {**settings, "k": _k(draft, min(most, wanted - done))}, 2
        )
        values.append(top)
        indices.append(draft.op("GatherElements", places, at, axis=axis))
        if done + most >= wanted:
            break
        ones = _filled(draft, x, draft.constant(1, T.INT32), axis, length)
        stays = draft.op(
            "ScatterElements", ones, at, _filled(draft, x, zero, axis, most), axis=axis
        )
        # What stays moves up to 1, 2, ..., and what was taken lands on 0, which is dropped.
        goals = draft.op("Mul", draft.op("CumSum", stays, draft.ints(axis)), stays)
        length = calc.sub(length, most)
        x, places = (_moved_up(draft, each, goals, axis, length) for each in (x, places))
    return [join(draft, values, axis), draft.cast(join(draft, indices, axis), T.INT64)]


def _k(draft: Draft, number: int) -> int | list[int]:
    return [number] if draft.opset >= 10 else number


def _moved_up(draft: Draft, x: ir.Value, goals: ir.Value, axis: int, length: Size) -> ir.Value:
    moved = draft.op("ScatterElements", x, goals, x, axis=axis)
    end = shape_from(draft, Arithmetic(draft).add(length, 1))
    return draft.op("Slice", moved, starts=[1], ends=end, axes=[axis])


@fix(
    "TopK",
    Exactness.EXACT,
    examples=[
        "(float[n,6] x, bool[1] c) => (float[n,m] y, int64[n,m] i)"
        "<int64[1] p = {2}, int64[1] q = {5}> { k = Where(c, p, q) y, i = TopK(x, k) }",
        "(float[2,n] x) => (float[2,m] y, int64[2,m] i) <int64[1] p = {4}>"
        "{ s = Shape<start=1>(x) k = Min(s, p) y, i = TopK<largest=0>(x, k) }",
    ],
)
def top_k_then_slice(node: ir.Node, draft: Draft) -> Outputs:
    """A TopK whose K is computed takes as many as K can be, and a Slice keeps the first K."""
    x, axis, k = operands(node)[0], axis_of(node), known(optional_input(node, 1), "K as an input")
    require(not is_constant(k), "its K is constant")
    length = size_of(draft, x, axis)
    most = min(greatest_k(k), length if isinstance(length, int) else math.inf)
    require(0 < most < 2**31, "neither K nor its axis has a bound; --shape fixes the axis")
    if not isinstance(length, int):  # it may be shorter than that
        worst = extreme(element_type(x), highest=not attribute(node, "largest", 1))
        x = join(draft, [x, _filled(draft, x, draft.scalar(worst, x), axis, int(most))], axis)
    results = draft.like(node, x, draft.ints([int(most)]), sorted=None)
    return [draft.op("Slice", each, starts=[0], ends=k, axes=[axis]) for each in results]


def _true_places(draft: Draft, mask: ir.Value) -> ir.Value:
    return draft.op("Squeeze", draft.op("NonZero", mask), axes=[0])


def _on_axis(node: ir.Node, draft: Draft) -> tuple[ir.Value, int]:
    """The data and the axis of an operator that flattens the data if it is given no axis."""
    if "axis" in node.attributes:
        return operands(node)[0], axis_of(node)
    return draft.op("Reshape", node.inputs[0], shape=[-1]), 0


@fix(
    "Compress",
    Exactness.EXACT,
    examples=[
        "(float[3,n] x, bool[2] c) => (float[k,n] y) { y = Compress<axis=0>(x, c) }",
        "(int64[2,3] x, bool[6] c) => (int64[k] y) { y = Compress(x, c) }",
    ],
)
def compress_by_gathering(node: ir.Node, draft: Draft) -> Outputs:
    """Compress is a Gather at the places where its condition holds."""
    x, axis = _on_axis(node, draft)
    return [draft.op("Gather", x, _true_places(draft, operands(node)[1]), axis=axis)]


@fix(
    "Unique",
    Exactness.EXACT,
    slow=True,
    examples=[
        f"(int32[{shape}] x) => (int32[{result}] y, int64[k] i, int64[m] v, int64[k] c)"
        f"{{ y, i, v, c = Unique<{settings}>(x) }}"
        for shape, result, settings in (
            ("n,4", "k", "sorted=1"),
            ("9", "k", "sorted=0"),
            ("2,40", "2,k", "axis=-1"),
        )
    ],
)
def unique_by_comparing(node: ir.Node, draft: Draft) -> Outputs:
    """Unique compares every element with every other, and keeps each with no equal before it."""
    x, axis = _on_axis(node, draft)
    calc, length = Arithmetic(draft), size_of(draft, x, axis)
    pairs = (element_count(x) or 0) * (length if isinstance(length, int) else 0)
    require(pairs <= _MOST_COMPARED, "it has too many elements to compare")
    draft.notes.append("Time and memory grow with the square of the number of elements.")
    order = [axis, *(a for a in range(known(rank(x), "the rank")) if a != axis)]
    rows = draft.op("Flatten", transpose(draft, x, order), axis=1)
    mine, theirs = (draft.op("Unsqueeze", rows, axes=[at]) for at in (1, 0))
    above, below = (draft.cast(draft.op(op, mine, theirs), T.INT32) for op in ("Greater", "Less"))
    # The first element in which two rows differ decides their order.
    width = size_of(draft, rows, 1)
    weight = draft.cast(as_value(draft, calc.sub(width, calc.count_to(width))), T.INT32)
    above, below = (
        draft.op("ReduceMax", draft.op("Mul", side, weight), axes=[2], keepdims=0)
        for side in (above, below)
    )
    same, places = draft.op("Equal", above, below), calc.count_to(length)
    first = draft.op("Where", same, places, as_value(draft, length))
    first = draft.op("ReduceMin", first, axes=[1], keepdims=0)
    is_first, column = draft.op("Equal", first, places), draft.op("Unsqueeze", first, axes=[1])
    is_sorted = attribute(node, "sorted")
    follows = draft.op("Greater", *((above, below) if is_sorted else (column, places)))

    def counted(mask: ir.Value) -> ir.Value:
        return draft.op("ReduceSum", draft.cast(mask, T.INT64), axes=[1], keepdims=0)

    inverse, kept = counted(draft.op("And", follows, is_first)), _true_places(draft, is_first)
    kept = draft.op("ScatterElements", kept, draft.op("Gather", inverse, kept), kept)
    counts = draft.op("Gather", counted(same), kept)
    return [draft.op("Gather", x, kept, axis=axis), kept, inverse, counts][: len(node.outputs)]
