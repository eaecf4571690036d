"""Convolutions and poolings from their definition: gather each window, then combine it."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.indexing import (
    Arithmetic,
    Size,
    along,
    as_value,
    reshaped,
    shape_from,
    size_of,
    sizes_of,
    tabulated,
)
from opcheck.core.fixes.reductions import extreme
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.sliding import Slide, slides
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import is_used, operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_OPSET_19 = '<ir_version: 9, opset_import: ["" : 19]>'


def _same_pads(draft: Draft, slide: Slide, size: Size) -> tuple[Size, Size]:
    if slide.pads is not None:
        return slide.pads
    calc = Arithmetic(draft)
    last_start = calc.mul(calc.div(calc.sub(size, 1), slide.stride), slide.stride)
    total = calc.sub(calc.add(last_start, slide.span), size)
    total = total if slide.crops else calc.most(total, 0)
    before = calc.div(calc.add(total, int(slide.auto_pad == "SAME_LOWER")), 2)
    return before, calc.sub(total, before)


def window_places(draft: Draft, slide: Slide, size: Size) -> ir.Value:
    """Where each tap of each window lies, as [taps, windows]. Some lie outside the axis."""
    calc = Arithmetic(draft)
    before, after = _same_pads(draft, slide, size)
    room = calc.add(calc.add(size, before), calc.sub(after, slide.span))
    count = calc.div(calc.add(room, slide.stride + slide.ceil * (slide.stride - 1)), slide.stride)
    if slide.ceil:  # a window that would start in the padding after the axis is dropped
        starts = calc.div(calc.add(calc.add(size, before), slide.stride - 1), slide.stride)
        count = calc.least(count, starts)
    first = as_value(draft, calc.sub(calc.mul(calc.count_to(count), slide.stride), before))
    return draft.op("Add", draft.ints(np.arange(slide.kernel)[:, None] * slide.dilation), first)


def _windows(draft: Draft, x: ir.Value, slide: Slide, fill: float) -> ir.Value:
    """`x` with one axis turned into [taps, windows]."""
    axis, size = slide.axis, size_of(draft, x, slide.axis)
    padded = slide.pads != (0, 0) or slide.ceil

    def tables(draft: Draft) -> Sequence[ir.Value]:
        places, end = window_places(draft, slide, size), as_value(draft, size)
        inside = draft.op(
            "And", draft.op("Greater", places, draft.ints(-1)), draft.op("Less", places, end)
        )
        return [draft.op("Where", inside, places, end)]

    (indices,) = tabulated(draft, isinstance(size, int), tables)
    if padded:  # one more element stands for all of the padding
        count = known(rank(x), "the rank")
        pads = [int(i == count + axis) for i in range(2 * count)]
        name = "constant_value" if draft.opset >= 11 else "value"
        x = draft.op("Pad", x, pads=pads, **{name: fill})
    return draft.op("Gather", x, indices, axis=axis)


def _taps_counted(draft: Draft, x: ir.Value, slide: Slide, with_pads: bool) -> ir.Value:
    """How many taps of each window lie inside the axis, or inside its padding too."""
    size = size_of(draft, x, slide.axis)

    def table(draft: Draft) -> Sequence[ir.Value]:
        places = window_places(draft, slide, size)
        end = as_value(draft, Arithmetic(draft).add(size, slide.after * with_pads))
        counted = draft.op("Less", places, end)
        if not with_pads:
            counted = draft.op("And", counted, draft.op("Greater", places, draft.ints(-1)))
        return [draft.op("ReduceSum", draft.cast(counted, element_type(x)), axes=[0], keepdims=0)]

    return tabulated(draft, isinstance(size, int), table)[0]


@fix(
    ["Conv", "ConvInteger", "MaxPool", "AveragePool", "LpPool"],
    Exactness.EXACT,
    examples=[
        "(float[1,2,7,6] x, float[2,2,2,3] w) => (float[1,2,4,3] y)"
        '{ y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w) }',
        "(float[1,2,n] x, float[2,2,2] w) => (float[1,2,m] y)"
        '{ y = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, w) }',
        "(float[1,2,n,5] x) => (float[1,2,n,5] y)"
        '{ y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[2,3]>(x) }',
    ],
)
def spell_out_same_padding(node: ir.Node, draft: Draft) -> Outputs:
    """Replace `auto_pad=SAME_*` by the pads that it stands for."""
    axes = known(slides(node), "the kernel's shape")
    require(axes[0].same, "its pads are explicit")
    fixed = [slide.pads for slide in axes if slide.pads is not None]
    if len(fixed) == len(axes):
        pads = [pair[end] for end in (0, 1) for pair in fixed]
        require(min(pads) >= 0, "a pad would be negative")
        return draft.like(node, *node.inputs, auto_pad=None, pads=pads, ceil_mode=None)
    require("Conv" in node.op_type, "a pooling cannot tell padding from data")
    x, *others = node.inputs
    assert x is not None
    ends = [_same_pads(draft, slide, size_of(draft, x, slide.axis)) for slide in axes]
    amounts = shape_from(draft, *(n for end in (0, 1) for n in (0, 0, *(p[end] for p in ends))))
    padded = draft.op(
        "Pad", x, amounts, optional_input(node, 2) if node.op_type == "ConvInteger" else None
    )
    padded.shape = ir.Shape([*known(x.shape, "the rank").dims[:2], *[None] * len(axes)])
    return draft.like(node, padded, *others, auto_pad=None, pads=None)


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
        _OPSET_19 + "(double[1,2,n,7] x) => (double[1,2,m,4] y)"
        '{ y = AveragePool<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_LOWER">(x) }',
        _OPSET_19 + "(double[1,1,8,8] x) => (double[1,1,4,4] y) { y = AveragePool<ceil_mode=1,"
        "kernel_shape=[3,3], dilations=[2,2], strides=[2,2], pads=[1,1,1,1],"
        "count_include_pad=1>(x) }",
        _OPSET_19 + "(float[1,1,5] x) => (float[1,1,3] y)"
        "{ y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x) }",
        _OPSET_19 + "(float[n,2,5] x) => (float[n,2,3] y)"
        "{ y = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1]>(x) }",
        _OPSET_19 + "(float[1,1,3,3,3,3] x) => (float[1,1,2,2,2,2] y)"
        "{ y = LpPool<kernel_shape=[2,2,2,2], p=3>(x) }",
    ],
)
def pool_by_gathering(node: ir.Node, draft: Draft) -> Outputs:
    """Pool one axis at a time: gather the taps of every window, and reduce them."""
    x, op = operands(node)[0], node.op_type
    require(not any(map(is_used, node.outputs[1:])), "its indices are read")
    dtype, count = element_type(x), known(rank(x), "the rank")
    if op != "MaxPool" and dtype.bitwidth < 32:
        x = draft.cast(x, T.FLOAT)
    power = attribute(node, "p")
    x = _raised(draft, x, power) if op == "LpPool" else x
    axes, with_pads = (
        known(slides(node), "the kernel's shape"),
        attribute(node, "count_include_pad"),
    )
    # What ceil_mode adds beyond the pads counts where ONNX's tests say so, which is with a
    # dilation. Without one it does not, as in PyTorch and in current ONNX Runtime.
    dilated = any(slide.span > slide.kernel for slide in axes)
    for slide in axes:
        taps = _windows(draft, x, slide, extreme(dtype, highest=False) if op == "MaxPool" else 0)
        reduction = "ReduceMax" if op == "MaxPool" else "ReduceSum"
        pooled = draft.op(reduction, taps, axes=[slide.axis], keepdims=0)
        if op == "AveragePool" and with_pads and (dilated or not slide.ceil):
            pooled = draft.op("Div", pooled, draft.scalar(slide.kernel, x))
        elif op == "AveragePool":
            counts = _taps_counted(draft, x, slide, bool(with_pads))
            pooled = draft.op("Div", pooled, along(draft, counts, slide.axis, count))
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
    wide = draft.cast(x, T.FLOAT) if dtype.bitwidth < 32 else x
    total = draft.op("ReduceSum", _raised(draft, wide, power), axes=axes)
    return [draft.cast(_root(draft, total, power), dtype)]


def multiply_columns(
    draft: Draft, node: ir.Node, columns: ir.Value, extent: Sequence[Size], bias: ir.Value | None
) -> ir.Value:
    """A convolution's result from its gathered windows, laid out as [N, C, taps..., windows...]."""
    weight, group = operands(node)[1], attribute(node, "group")
    filters, *depth = fixed_shape(weight)
    batch, calc = size_of(draft, columns, 0), Arithmetic(draft)
    columns = reshaped(draft, columns, batch, group, math.prod(depth), calc.mul(*extent))
    rows = draft.reshape(weight, [group, filters // group, math.prod(depth)])
    y = reshaped(draft, draft.op("MatMul", rows, columns), batch, filters, *extent)
    return y if bias is None else draft.op("Add", y, along(draft, bias, 1, 2 + len(extent)))


@fix(
    "Conv",
    Exactness.ROUNDING,
    examples=[
        "(double[n,4,6,5] x, double[6,2,3,2] w, double[6] b) => (double[n,6,3,4] y)"
        "{ y = Conv<group=2, strides=[2,1], dilations=[1,2], pads=[1,1,1,0]>(x, w, b) }",
        "(double[1,2,n] x, double[3,2,3] w) => (double[1,3,n] y) { y = Conv<pads=[1,1]>(x, w) }",
    ],
)
def conv_to_matmul(node: ir.Node, draft: Draft) -> Outputs:
    """A Conv in double is a MatMul over its gathered windows, with no digit lost to float32."""
    x = operands(node)[0]
    require(x.dtype == T.DOUBLE, "a kernel or a cast serves this type")
    axes = known(slides(node), "the kernel's shape")
    for slide in reversed(axes):
        x = _windows(draft, x, slide, 0)
    taps, windows = (list(range(first, 2 + 2 * len(axes), 2)) for first in (2, 3))
    extent = sizes_of(draft, x, windows)
    if len(axes) > 1:
        x = draft.op("Transpose", x, perm=[0, 1, *taps, *windows])
    return [multiply_columns(draft, node, x, extent, optional_input(node, 2))]


@fix(
    "ConvTranspose",
    Exactness.ROUNDING,
    examples=[
        "(double[n,2,3,4] x, double[2,3,3,2] w, double[3] b) => (double[n,3,6,11] y)"
        "{ y = ConvTranspose<strides=[2,3], dilations=[1,2], pads=[1,0,1,1],"
        "output_padding=[1,0]>(x, w, b) }",
        "(double[1,2,n] x, double[2,1,3] w) => (double[1,1,m] y)"
        '{ y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(x, w) }',
    ],
)
def conv_transpose_to_conv(node: ir.Node, draft: Draft) -> Outputs:
    """A ConvTranspose in double is a Conv with the mirrored kernel, on data spread by zeros."""
    x, weight = operands(node)[:2]
    require(x.dtype == T.DOUBLE, "a kernel or a cast serves this type")
    axes, group = known(slides(node), "the kernel's shape"), attribute(node, "group")
    channels, filters, *kernel = fixed_shape(weight)
    extra = attribute(node, "output_padding") or [0] * len(axes)
    wanted = attribute(node, "output_shape")
    for i, slide in enumerate(axes):
        before, after = _cropped(slide, extra[i], wanted[i - len(axes)] if wanted else None)
        x = _spread(draft, x, slide, slide.span - 1 - before, slide.span - 1 - after + extra[i])
    by_group = draft.reshape(weight, [group, channels // group, filters, math.prod(kernel)])
    mirrored = draft.op("Gather", by_group, draft.ints(np.arange(math.prod(kernel))[::-1]), axis=3)
    swapped = draft.op("Transpose", mirrored, perm=[0, 2, 1, 3])
    weight = draft.reshape(swapped, [group * filters, channels // group, *kernel])
    dilations = [slide.dilation for slide in axes]
    return [draft.op("Conv", x, weight, optional_input(node, 2), group=group, dilations=dilations)]


def _cropped(slide: Slide, extra: int, wanted: int | None) -> tuple[int, int]:
    """What a ConvTranspose cuts from both ends of an axis."""
    if wanted is None and not slide.same:
        return slide.before, slide.after
    total = extra + slide.span - slide.stride
    if wanted is not None:
        total += slide.stride * known(slide.size, "the input's size") - wanted
    require(wanted or total >= 0, "runtimes disagree on SAME with so wide a stride")
    before = (max(total, 0) + (slide.auto_pad != "SAME_UPPER")) // 2
    return before, total - before


def _spread(draft: Draft, x: ir.Value, slide: Slide, before: int, after: int) -> ir.Value:
    """Put stride - 1 zeros between the elements of an axis, and pad or crop its ends."""
    size, count = size_of(draft, x, slide.axis), known(rank(x), "the rank")

    def table(draft: Draft) -> Sequence[ir.Value]:
        calc, end = Arithmetic(draft), as_value(draft, size)
        length = calc.add(calc.mul(calc.sub(size, 1), slide.stride), 1 + before + after)
        places = as_value(draft, calc.sub(calc.count_to(length), before))
        source = draft.op("Div", places, draft.ints(slide.stride))
        hit = draft.op("Equal", draft.op("Mul", source, draft.ints(slide.stride)), places)
        inside = draft.op(
            "And", draft.op("Greater", places, draft.ints(-1)), draft.op("Less", source, end)
        )
        return [draft.op("Where", draft.op("And", hit, inside), source, end)]

    (indices,) = tabulated(draft, isinstance(size, int), table)
    padded = draft.op("Pad", x, pads=[int(i == count + slide.axis) for i in range(2 * count)])
    return draft.op("Gather", padded, indices, axis=slide.axis)
