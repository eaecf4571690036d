"""Gather the taps of a sliding window, along axes of any size."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opcheck.core.fixes.helpers.sizes import (
    Arithmetic,
    Size,
    as_value,
    broadcast_along,
    reshaped,
    size_of,
    tabulated,
)
from opcheck.core.graph.geometry import Slide
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, fixed_shape, known


def same_pads(draft: Draft, slide: Slide, size: Size) -> tuple[Size, Size]:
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
    before, after = same_pads(draft, slide, size)
    after = after if slide.same else slide.reached_after
    room = calc.add(calc.add(size, before), calc.sub(after, slide.span))
    count = calc.div(calc.add(room, slide.stride), slide.stride)
    first = as_value(draft, calc.sub(calc.mul(calc.count_to(count), slide.stride), before))
    return draft.op("Add", draft.ints(np.arange(slide.kernel)[:, None] * slide.dilation), first)


def gather_windows(draft: Draft, x: ir.Value, slide: Slide, fill: float) -> ir.Value:
    """`x` with one axis turned into [taps, windows]."""
    axis, size = slide.axis, size_of(draft, x, slide.axis)
    padded = slide.pads != (0, 0) or slide.overhangs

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


def taps_repeated_for_padding(slide: Slide) -> np.ndarray | None:
    """[taps, windows], with a tap of the same window for each that lies outside the axis."""
    if slide.size is None or slide.pads is None or not slide.count:
        return None
    starts = np.arange(slide.count) * slide.stride - slide.pads[0]
    places = np.arange(slide.kernel)[:, None] * slide.dilation + starts
    inside = (places >= 0) & (places < slide.size)
    last = np.where(inside, places, -1).max(axis=0)
    return np.where(inside, places, last) if last.min() >= 0 else None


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
    return (
        y if bias is None else draft.op("Add", y, broadcast_along(draft, bias, 1, 2 + len(extent)))
    )
