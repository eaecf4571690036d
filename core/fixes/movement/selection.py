"""Concat, Slice and Gather for hardware that joins channels only and slices without steps."""

import onnx_ir as ir

from opcheck.core.fixes.helpers.layers import as_image, crop, filled_shape, floating
from opcheck.core.fixes.helpers.selecting import select, slice_ranges, subsample
from opcheck.core.fixes.helpers.tensors import join, swap_axes
from opcheck.core.graph.constants import constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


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
