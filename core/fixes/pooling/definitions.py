"""Poolings from their definition: gather each window, then reduce it."""

from collections.abc import Sequence

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.sizes import (
    Arithmetic,
    Size,
    as_value,
    broadcast_along,
    reshaped,
    size_of,
    sizes_of,
    tabulated,
)
from opcheck.core.fixes.helpers.taps import gather_windows, taps_repeated_for_padding, window_places
from opcheck.core.fixes.helpers.tensors import extreme, fixed_size, widened
from opcheck.core.fixes.helpers.terms import Term
from opcheck.core.graph.constants import small_constant
from opcheck.core.graph.geometry import Slide, slides
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import is_used, operands
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


def _taps_counted(draft: Draft, x: ir.Value, slide: Slide, with_pads: bool) -> ir.Value:
    """How many taps of each window lie inside the axis, or inside its padding too."""
    size = size_of(draft, x, slide.axis)

    def table(draft: Draft) -> Sequence[ir.Value]:
        places = window_places(draft, slide, size)
        end = as_value(draft, Arithmetic(draft).add(size, slide.after * with_pads))
        counted = draft.op("Less", places, end)
        if not with_pads:
            counted = draft.op("And", counted, draft.op("Greater", places, draft.ints(-1)))
        taps = draft.op("ReduceSum", draft.cast(counted, element_type(x)), axes=[0], keepdims=0)
        return [draft.op("Max", taps, draft.scalar(1, x))]  # a window of padding alone gives 0

    return tabulated(draft, isinstance(size, int), table)[0]


def _raised(draft: Draft, x: ir.Value, p: float) -> ir.Value:
    if p == 2:
        return draft.op("Mul", x, x)
    x = draft.op("Abs", x)
    return x if p == 1 else draft.op("Pow", x, draft.scalar(p, x))


def _root(draft: Draft, x: ir.Value, p: float) -> ir.Value:
    if p == 2:
        return draft.op("Sqrt", x)
    return x if p == 1 else draft.op("Pow", x, draft.scalar(1 / p, x))


@fix(
    ["MaxPool", "AveragePool", "LpPool"],
    Exactness.ROUNDING,
    examples=[
        at_opset(19) + "(double[1,2,n,7] x) => (double[1,2,m,4] y)"
        '{ y = AveragePool<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_LOWER">(x) }',
        at_opset(19) + "(double[1,1,8,8] x) => (double[1,1,4,4] y) { y = AveragePool<ceil_mode=1,"
        "kernel_shape=[3,3], dilations=[2,2], strides=[2,2], pads=[1,1,1,1],"
        "count_include_pad=1>(x) }",
        at_opset(19) + "(float[1,1,5] x) => (float[1,1,3] y)"
        "{ y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x) }",
        at_opset(19) + "(float[n,2,5] x) => (float[n,2,3] y)"
        "{ y = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1]>(x) }",
        at_opset(19) + "(float[1,2,5,6] x) => (float[1,2,3,3] y) { y = MaxPool<ceil_mode=1,"
        "kernel_shape=[4,2], dilations=[1,3], strides=[2,2], pads=[3,0,0,1]>(x) }",
        at_opset(19) + "(float[1,1,3,3,3,3] x) => (float[1,1,2,2,2,2] y)"
        "{ y = LpPool<kernel_shape=[2,2,2,2], p=3>(x) }",
    ],
)
def pool_by_gathering(node: ir.Node, draft: Draft) -> Outputs:
    """Pool one axis at a time: gather the taps of every window, and reduce them."""
    x, op = operands(node)[0], node.op_type
    require(not any(map(is_used, node.outputs[1:])), "its indices are read")
    dtype, count = element_type(x), known(rank(x), "the rank")
    x = x if op == "MaxPool" else widened(draft, x)
    power = attribute(node, "p")
    x = _raised(draft, x, power) if op == "LpPool" else x
    axes = known(slides(node), "the kernel's shape")
    with_pads = attribute(node, "count_include_pad")
    require(not (with_pads and any(s.too_short for s in axes)), "runtimes disagree on its divisor")
    require(not any(s.skips_the_axis for s in axes), "runtimes disagree on a window of padding")
    # What ceil_mode adds beyond the pads counts where ONNX's tests say so, which is with a
    # dilation. Without one it does not, as in PyTorch and in current ONNX Runtime.
    dilated = any(slide.span > slide.kernel for slide in axes)
    reduction = "ReduceMax" if op == "MaxPool" else "ReduceSum"
    fill = extreme(dtype, highest=False) if op == "MaxPool" else 0
    for slide in axes:
        # A later fix may select by multiplying, which would turn a padding of -inf into NaN.
        if op == "MaxPool" and (places := taps_repeated_for_padding(slide)) is not None:
            taps = draft.op("Gather", x, draft.ints(places), axis=slide.axis)
        else:
            taps = gather_windows(draft, x, slide, fill)
        pooled = draft.op(reduction, taps, axes=[slide.axis], keepdims=0)
        if op == "AveragePool" and with_pads and (dilated or not slide.overhangs):
            pooled = draft.op("Div", pooled, draft.scalar(slide.kernel, x))
        elif op == "AveragePool":
            counts = _taps_counted(draft, x, slide, bool(with_pads))
            pooled = draft.op("Div", pooled, broadcast_along(draft, counts, slide.axis, count))
        x = pooled
    return [draft.cast(_root(draft, x, power) if op == "LpPool" else x, dtype)]


@fix(
    ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"],
    Exactness.ROUNDING,
    examples=[
        "(double[n,2,3,m] x) => (double[n,2,1,1] y) { y = GlobalAveragePool(x) }",
        "(float[1,2,3,4] x) => (float[1,2,1,1] y) { y = GlobalMaxPool(x) }",
        "(float[1,2,5] x) => (float[1,2,1] y) { y = GlobalLpPool<p=3>(x) }",
    ],
)
def global_pool_to_reduction(node: ir.Node, draft: Draft) -> Outputs:
    """A global pooling is a reduction over the spatial axes."""
    (x,) = operands(node)
    axes = list(range(2, known(rank(x), "the rank")))
    require(axes, "it has no spatial axis")
    if node.op_type != "GlobalLpPool":
        reduction = "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"
        return [draft.op(reduction, x, axes=axes)]
    power, dtype = attribute(node, "p"), element_type(x)
    total = draft.op("ReduceSum", _raised(draft, widened(draft, x), power), axes=axes)
    return [draft.cast(_root(draft, total, power), dtype)]


@fix(
    "MaxPool",
    Exactness.EXACT,
    slow=True,
    examples=[
        "(float[n,2,5,6] x) => (float[n,2,3,2] y, int64[n,2,3,2] i) { y, i = MaxPool<"
        f"kernel_shape=[3,2], strides=[2,2], dilations=[1,2], pads=[1,0,1,0], {order}>(x) }}"
        for order in ("storage_order=0", "storage_order=1")
    ],
)
def locate_pooled_maxima(node: ir.Node, draft: Draft) -> Outputs:
    """MaxPool's indices are those of the first tap of each window that holds its maximum."""
    require(any(map(is_used, node.outputs[1:])), "its indices are not read")
    x, calc = operands(node)[0], Arithmetic(draft)
    axes, extent = known(slides(node), "the kernel's shape"), sizes_of(draft, x)
    require(not any(s.skips_the_axis for s in axes), "runtimes disagree on a window of padding")
    numbers = draft.op("Range", draft.ints(0), as_value(draft, calc.mul(*extent)), draft.ints(1))
    if attribute(node, "storage_order"):
        places = reshaped(draft, numbers, *extent[:2], *extent[:1:-1])
        places = draft.op("Transpose", places, perm=[0, 1, *range(len(extent) - 1, 1, -1)])
    else:
        places = reshaped(draft, numbers, *extent)
    for slide in reversed(axes):  # so that of equal values, the first by rows wins
        at, size = slide.axis, extent[slide.axis]
        # A tap in the padding reads the window's nearest tap within the axis.
        taps = window_places(draft, slide, size)
        last, stride = as_value(draft, calc.sub(size, 1)), draft.ints(slide.dilation)
        first = draft.op("Mod", taps, stride)
        final = draft.op("Sub", last, draft.op("Mod", draft.op("Sub", last, taps), stride))
        taps = as_value(draft, calc.least(calc.most(taps, first), final))
        x, places = (draft.op("Gather", each, taps, axis=at) for each in (x, places))
        best = draft.op("ArgMax", x, axis=at)
        x, places = (
            draft.op("Squeeze", draft.op("GatherElements", each, best, axis=at), axes=[at])
            for each in (x, places)
        )
    return [x, places]


@fix(
    "Col2Im",
    Exactness.ROUNDING,
    slow=True,
    examples=[
        at_opset(18) + "(float[n,12,12] x) => (float[n,2,5,6] y)"
        "<int64[2] i = {5,6}, int64[2] b = {3,2}>"
        "{ y = Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,1,0]>(x, i, b) }"
    ],
)
def col2im_by_gathering(node: ir.Node, draft: Draft) -> Outputs:
    """Col2Im gathers, for each pixel and tap, the one block that puts it there, and sums them."""
    (x, image, block), calc = operands(node), Arithmetic(draft)
    count = fixed_size(image, 0)
    ones, pads = [1] * count, attribute(node, "pads") or [0] * 2 * count
    strides, dilations = (attribute(node, name) or ones for name in ("strides", "dilations"))

    def entries(given: ir.Value) -> list[Size]:
        if (stored := small_constant(given)) is not None:
            return list(stored.tolist())
        return [draft.op("Gather", given, draft.ints(axis)) for axis in range(count)]

    extent, kernel = entries(image), entries(block)
    rooms = (
        calc.sub(calc.add(size, pads[a] + pads[a + count]), calc.mul(calc.sub(k, 1), dilations[a]))
        for a, (size, k) in enumerate(zip(extent, kernel, strict=True))
    )
    blocks = [calc.div(calc.add(room, s - 1), s) for room, s in zip(rooms, strides, strict=True)]
    batch, rows = sizes_of(draft, x, [0, 1])
    channels = calc.div(rows, calc.mul(*kernel))
    y = widened(draft, x) if element_type(x).is_floating_point() else x
    for a in range(count):
        outer, between = calc.mul(batch, channels), calc.mul(*kernel[a + 1 :], *extent[:a])
        inner = calc.mul(*blocks[a + 1 :])
        y = reshaped(draft, y, outer, kernel[a], between, blocks[a], inner)
        y = draft.op("Transpose", y, perm=[0, 2, 1, 3, 4])
        y = reshaped(draft, y, calc.mul(outer, between), calc.mul(kernel[a], blocks[a]), inner)
        taps = Term(draft, draft.op("Unsqueeze", calc.count_to(kernel[a]), axes=[1]))
        length = Term(draft, as_value(draft, blocks[a]))
        start = Term(draft, calc.count_to(extent[a])) + pads[a] - taps * dilations[a]
        which = (start / strides[a]).apply("Max", 0).apply("Min", length - 1)
        hit = draft.op("Unsqueeze", (which * strides[a]).apply("Equal", start).value, axes=[2])
        y = draft.op("Gather", y, (taps * length + which).value, axis=1)
        y = draft.op("Where", hit, y, draft.scalar(0, y))
        y = draft.op("ReduceSum", y, axes=[1], keepdims=0)
    return [draft.cast(reshaped(draft, y, batch, channels, *extent), element_type(x))]
