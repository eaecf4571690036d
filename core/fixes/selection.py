"""Concat, Slice and Gather for hardware that joins channels only and slices without steps."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opcheck.core.fixes.blocks import (
    as_image,
    conv,
    crop,
    filled_shape,
    floating,
    join,
    section,
    swap_axes,
)
from opcheck.core.graph.constants import argument, constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

ZERO = -1  # an index that selects no element but a zero
_MAX_RUNS = 16


@fix(
    "Concat",
    Exactness.EXACT,
    examples=[
        "(float[1,2,3,4] a, float[1,2,3,5] b) => (float[1,2,3,9] y) { y = Concat<axis=-1>(a, b) }",
        "(float[2,2,3,4] a, float[2,2,1,4] b) => (float[2,2,4,4] y) { y = Concat<axis=2>(a, b) }",
        "(float[1,2,3] a, float[1,2,5] b) => (float[1,2,8] y) { y = Concat<axis=2>(a, b) }",
        "(float[1,2,3,4] a, float[1,0,3,4] b) => (float[1,2,3,4] y) { y = Concat<axis=1>(a, b) }",
    ],
)
def concat_on_channels(node: ir.Node, draft: Draft) -> Outputs:
    """A Concat on any axis is one on the channel axis, between Transposes."""
    shape = filled_shape(floating(node.outputs[0]))
    axis = attribute(node, "axis") % len(shape)
    parts = [value for value in operands(node) if element_count(value) != 0]
    if len(parts) == 1:
        return parts
    require((len(shape), axis) != (4, 1) or parts != operands(node), "it joins channels already")
    turned, at = {}, 1
    for part in dict.fromkeys(parts):
        image, at = as_image(draft, part, axis)
        turned[part] = swap_axes(draft, image, 1, at)
    joined = join(draft, [turned[part] for part in parts], 1)
    return [draft.reshape(swap_axes(draft, joined, 1, at), shape)]


@fix(
    "Slice",
    Exactness.EXACT,
    examples=[
        f"(float[{before}] x) => (float[{after}] y) <int64[2] s = {{{s}}}, int64[2] e = {{{e}}},"
        f"int64[2] a = {{{a}}}, int64[2] t = {{{t}}}> {{ y = Slice(x, s, e, a, t) }}"
        for before, after, s, e, a, t in [
            ("1,2,6,7", "1,2,3,3", "0,1", "99,99", "2,3", "2,2"),
            ("1,6,4,9", "1,3,4,2", "1,0", "6,5", "1,-1", "2,3"),
            ("2,3,4,5", "2,3,2,5", "-1,1", "-99,3", "3,2", "-1,1"),
            ("1,3,8", "1,2,4", "1,0", "3,8", "1,2", "1,2"),
        ]
    ],
)
def slice_without_steps(node: ir.Node, draft: Draft) -> Outputs:
    """A Slice with steps is a plain one, then a pool of one pixel with that stride.

    Across channels, or backwards, it picks its elements as a Gather does.
    """
    x = floating(operands(node)[0])
    shape, picked = filled_shape(x), slice_ranges(node)
    require(any(run.step != 1 for run in picked), "it has no steps")
    picked = [run if len(run) > 1 else range(run[0], run[0] + 1) for run in picked]
    image = len(shape) == 4
    pooled = [run.step == 1 or (image and a > 1 and run.step > 0) for a, run in enumerate(picked)]
    spans = [
        (run.start, min(len(run) * run.step, size - run.start)) if plain else (0, size)
        for run, size, plain in zip(picked, shape, pooled, strict=True)
    ]
    x = crop(draft, x, [start for start, _ in spans], [length for _, length in spans])
    strides = [run.step if plain else 1 for run, plain in zip(picked, pooled, strict=True)]
    x = subsample(draft, x, strides[2:])
    for axis, run in enumerate(picked):
        x = x if pooled[axis] else select(draft, x, axis, run)
    return [x]


@fix(
    "Gather",
    Exactness.EXACT,
    examples=[
        "(float[1,4,2,3] x) => (float[1,5,2,3] y) <int64[5] i = {3,0,1,-1,1}>"
        "{ y = Gather<axis=1>(x, i) }",
        "(float[2,4,2,3] x) => (float[2,4,2,2] y) <int64[2] i = {1,2}>{ y = Gather<axis=3>(x, i) }",
        "(float[1,5,3] x) => (float[1,3] y) <int64 i = {0}> { y = Gather<axis=1>(x, i) }",
        "(float[1,2,5] x) => (float[1,2,2,2] y) <int32[2,2] i = {4,0,2,2}>"
        "{ y = Gather<axis=-1>(x, i) }",
    ],
)
def gather_to_slices(node: ir.Node, draft: Draft) -> Outputs:
    """A Gather with constant indices is a Concat of Slices, or a 1x1 Conv of ones and zeros."""
    x, indices = operands(node)
    shape, result = filled_shape(floating(x)), filled_shape(node.outputs[0])
    axis = attribute(node, "axis") % len(shape)
    picks = known(constant(indices), "the indices").ravel()
    require(-shape[axis] <= picks.min() and picks.max() < shape[axis], "an index is out of range")
    return [draft.reshape(select(draft, x, axis, (picks % shape[axis]).tolist()), result)]


def slice_ranges(node: ir.Node) -> list[range]:
    """The indices that a Slice takes along each axis."""
    shape, result = filled_shape(operands(node)[0]), filled_shape(node.outputs[0])
    starts = argument(node, "starts")
    picked = [range(size) for size in shape]
    axes, steps = argument(node, "axes", range(len(starts))), argument(node, "steps")
    for axis, start, step in zip(axes, starts, steps or itertools.repeat(1), strict=False):
        first = min(max(start + shape[axis] * (start < 0), 0), shape[axis] - 1)
        picked[axis] = range(first, first + step * result[axis], step)
    return picked


def subsample(draft: Draft, x: ir.Value, strides: Sequence[int]) -> ir.Value:
    """Every n-th pixel of an image, from the first."""
    if max(strides, default=1) == 1:
        return x
    return draft.op("AveragePool", x, kernel_shape=[1, 1], strides=strides, count_include_pad=1)


def select(draft: Draft, x: ir.Value, axis: int, indices: Sequence[int]) -> ir.Value:
    """The given elements along one axis, in the given order. `ZERO` stands for a zero."""
    shape = list(fixed_shape(x))
    size, shape[axis] = shape[axis], len(indices)
    picks = np.asarray(indices)
    runs = np.split(picks, np.flatnonzero(np.diff(picks) != 1) + 1)
    sliceable = ZERO not in picks and len(runs) <= _MAX_RUNS
    x, at = as_image(draft, x, axis)
    if sliceable and len(runs) == 1:
        return draft.reshape(section(draft, x, at, picks[0], picks[-1] + 1), shape)
    x = swap_axes(draft, x, 1, at)
    if draft.choose([True, False] if sliceable else [False]):
        x = join(draft, [section(draft, x, 1, run[0], run[-1] + 1) for run in runs], 1)
    else:
        draft.assume_float16(x)  # the zero weights would turn an infinity into NaN
        x = conv(draft, x, lambda: picks[:, None] == np.arange(size), (len(picks), size, 1, 1))
    return draft.reshape(swap_axes(draft, x, 1, at), shape)
