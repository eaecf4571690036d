"""Pooling with windows, strides or edge rules that small hardware lacks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.fixes.helpers.layers import WINDOW_LIMITS, conv
from opcheck.core.fixes.helpers.selecting import select
from opcheck.core.fixes.helpers.windows import Window, window_attributes, windows_of
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_used, operands
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


def _example(op: str, before: str, after: str, attributes: str) -> str:
    return f"(float[1,2,{before}] x) => (float[1,2,{after}] y) {{ y = {op}<{attributes}>(x) }}"


@fix(
    "MaxPool",
    Exactness.EXACT,
    examples=[
        _example("MaxPool", "10,10", "10,10", "kernel_shape=[13,13], pads=[6,6,6,6]"),
        _example("MaxPool", "40,23", "2,2", "kernel_shape=[20,11], strides=[20,11]"),
        _example("MaxPool", "8,8", "4,4", "kernel_shape=[3,3], strides=[2,2], ceil_mode=1"),
        _example(
            "MaxPool", "9,9", "5,5", 'kernel_shape=[9,2], strides=[2,2], auto_pad="SAME_LOWER"'
        ),
    ],
)
def split_max_pool(node: ir.Node, draft: Draft) -> Outputs:
    """A large MaxPool is a chain of small ones, with `ceil_mode` spelled as padding."""
    require(not any(map(is_used, node.outputs[1:])), "its indices are used")
    x, windows = operands(node)[0], _tight(windows_of(node))
    require(all(window.dilation == 1 for window in windows), "it is dilated")
    require(all(max(w.before, w.after) < w.kernel for w in windows), "a window is all padding")
    draft.assume_float16(x)  # runtimes differ in what a pool makes of NaN and -inf
    limit = draft.choose(WINDOW_LIMITS)
    x, windows = _pool_blocks(draft, x, "MaxPool", windows, limit)
    while max(window.kernel for window in windows) > limit:
        steps, windows = zip(*(_first_step(window, limit) for window in windows), strict=True)  # type: ignore[assignment]
        x = draft.op("MaxPool", x, **window_attributes(steps))
    windows, pick = _short_strides(draft, windows, limit)
    x = pick(draft.op("MaxPool", x, **window_attributes(windows)))
    return [x, *[None] * len(node.outputs[1:])]


@fix(
    "AveragePool",
    Exactness.ROUNDING,
    examples=[
        _example("AveragePool", "5,6", "5,6", "kernel_shape=[3,3], pads=[1,1,1,1]"),
        _example("AveragePool", "6,6", "3,3", "kernel_shape=[2,2], strides=[2,2]"),
        _example("AveragePool", "60,26", "2,2", "kernel_shape=[30,13], strides=[30,13]"),
        _example("AveragePool", "14,11", "1,1", "kernel_shape=[14,11]"),
        _example("AveragePool", "12,12", "4,4", "kernel_shape=[9,9], count_include_pad=1"),
        _example("AveragePool", "8,8", "4,4", "kernel_shape=[3,3], strides=[2,2], ceil_mode=1"),
        _example("AveragePool", "41,41", "3,2", "kernel_shape=[1,1], strides=[20,40]"),
    ],
)
def split_average_pool(node: ir.Node, draft: Draft) -> Outputs:
    """Any AveragePool from small ones that count their padding, or from a depthwise Conv.

    Where the original leaves padding out, a constant then corrects the pixels at the edges.
    """
    x, original = operands(node)[0], windows_of(node)
    disputed = any(w.dilation > 1 and w.needed_after > w.after for w in original)
    require(not (disputed and attribute(node, "count_include_pad")), "runtimes disagree on it")
    if all(
        window.count == 1 and window.kernel == window.span == window.size for window in original
    ):
        require(not any(window.before for window in original), "it is padded")
        if max(window.kernel for window in original) > 1 and draft.choose([True, False]):
            return [draft.op("GlobalAveragePool", x)]
    limit = draft.choose(WINDOW_LIMITS)
    x, windows = _pool_blocks(draft, x, "AveragePool", _tight(original), limit)
    windows, pick = _short_strides(draft, windows, limit)
    attributes = window_attributes(windows)
    if draft.choose([True, False]):
        x = draft.op("AveragePool", x, count_include_pad=1, **attributes)
    else:
        channels = fixed_shape(x)[1]
        shape = (channels, 1, *attributes.pop("kernel_shape"))
        tap = 1 / math.prod(shape[2:])
        x = conv(draft, x, lambda: np.full(shape, tap), shape, group=channels, **attributes)
    x = pick(x)
    rows, columns = (_edge_gain(w, attribute(node, "count_include_pad")) for w in original)
    if max(rows.max(), columns.max()) > 1:
        full = fixed_shape(x)
        gain = draft.lazy(
            lambda: np.broadcast_to(np.outer(rows, columns), full).copy(), full, element_type(x)
        )
        x = draft.op("Mul", x, gain)
    return [x]


def _tight(windows: Sequence[Window]) -> list[Window]:
    """The same windows with only the padding that they reach, which replaces `ceil_mode`."""
    tight = [replace(window, after=max(window.needed_after, 0)) for window in windows]
    # A window that has one position may take any stride that leaves it no second one.
    return [
        replace(w, stride=w.kernel) if w.count == 1 and w.kernel > -w.needed_after else w
        for w in tight
    ]


def _pool_blocks(
    draft: Draft, x: ir.Value, op_type: str, windows: list[Window], limit: int
) -> tuple[ir.Value, list[Window]]:
    """Pool blocks that no window splits, until the windows that remain are small."""
    while max(max(window.kernel, window.stride) for window in windows) > limit:
        blocks, rests = zip(*(_block(window, limit) for window in windows), strict=True)
        if all(block.stride == 1 for block in blocks):
            break
        counted = {"count_include_pad": 1} if op_type == "AveragePool" else {}
        x, windows = draft.op(op_type, x, **counted, **window_attributes(blocks)), list(rests)
    return x, [replace(w, stride=1) if w.count == 1 and w.needed_after >= 0 else w for w in windows]


def _short_strides(
    draft: Draft, windows: Sequence[Window], limit: int
) -> tuple[list[Window], Callable[[ir.Value], ir.Value]]:
    """Optionally, stride 1 for a long stride that has no small factor, and what then skips."""
    long = {axis: w for axis, w in enumerate(windows, 2) if w.stride > limit}
    skips_later: bool = bool(long) and draft.choose([False, True])
    long = long if skips_later else {}

    def pick(x: ir.Value) -> ir.Value:
        for axis, w in long.items():
            x = select(draft, x, axis, range(0, w.count * w.stride, w.stride))
        return x

    return [replace(w, stride=1) if a in long else w for a, w in enumerate(windows, 2)], pick


def _block(window: Window, limit: int) -> tuple[Window, Window]:
    """A first pool whose stride divides the window's, and the window that remains after it."""
    w = window
    single = w.kernel == 1
    common = math.gcd(0 if single else w.kernel, w.stride, w.before) if w.dilation == 1 else 1
    step = max(factor for factor in range(1, limit + 1) if common % factor == 0)
    after = -w.size % step if w.needed_after > 0 and not single else 0
    size = -(-w.size // step) if single else (w.size + after) // step
    block = Window(w.size, size, 1 if single else step, step, after=after)
    rest = replace(w, size=size, stride=w.stride // step, before=w.before // step)
    rest = replace(rest, kernel=max(w.kernel // step, 1))
    return block, replace(rest, after=max(rest.needed_after, 0))


def _first_step(window: Window, limit: int) -> tuple[Window, Window]:
    """A maximum with stride 1 over part of the window, and the window that remains after it."""
    reach = min(window.kernel, limit) - 1 if window.kernel > limit else 0
    before, after = min(window.before, reach), min(window.after, reach)
    size = window.size + before + after - reach
    rest = replace(
        window,
        size=size,
        kernel=window.kernel - reach,
        before=window.before - before,
        after=window.after - after,
    )
    return Window(window.size, size, reach + 1, before=before, after=after), rest


def _edge_gain(window: Window, counts_padding: bool) -> NDArray[np.float64]:
    """For each position, the whole kernel over the number of pixels that the original counts."""
    w = window
    taps = np.arange(w.count)[:, None] * w.stride + np.arange(w.kernel) * w.dilation - w.before
    low, high = (-w.before, w.size + w.after) if counts_padding else (0, w.size)
    counted = ((taps >= low) & (taps < high)).sum(axis=1)
    require(counted.all(), "a window is all padding")
    return np.asarray(w.kernel / counted, np.float64)
