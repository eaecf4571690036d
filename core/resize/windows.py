"""Nodes that slide over an axis, pad it or resample it."""

import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import small_constant
from opcheck.core.graph.geometry import Slide, constant_pads, resize_argument, resize_scales, slides
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import (
    is_op,
    operands,
    optional_input,
    produced_by,
)
from opcheck.core.resize.axes import (
    Axis,
    divided,
    fixed,
    merged,
    roots_of,
)
from opcheck.core.resize.constants import resized_to
from opcheck.core.resize.cuts import is_block, is_border
from opcheck.core.resize.numbers import equals
from opcheck.core.resize.operators import MOVES, POOLS
from opcheck.core.resize.tracker import Size, Tracker
from opcheck.core.rewrite.draft import Draft, Outputs, require
from opcheck.core.shapes.arithmetic import elements

_SMALL_WINDOW, _FEW_WINDOWS = 3, 8
_USUAL_SCALES = (1, 1.5, 2, 3, 4, 8, 16, 32, 4 / 3)
_USUAL_MULTIPLES = (8, 14, 16, 32, 64)


def resize(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    x, target = operands(node)[0], optional_input(node, 3)
    now, was, axes = elements(target), track.old_numbers(target), track.of(x)
    if not now or not was or not roots_of(axes):
        _doubt_scales(track, node)
        return None
    listed: list[Size | None] = [None] * len(axes)
    changed = False
    for place, index in enumerate(attribute(node, "axes", range(len(axes)))):
        axis, size = axes[index], now[place]
        if size != was[place] or not isinstance(size, int):
            listed[index] = draft.op("Gather", target, draft.ints([place]))
        elif axis is None or not (axis.is_baked or axis.old == size):
            listed[index] = fixed(size)
        else:
            listed[index] = follows = _resized_axis(track, x, axis, size)
            changed |= follows.moves
    stretches = attribute(node, "keep_aspect_ratio_policy") in (None, "stretch")
    return [resized_to(track, draft, node, listed)] if changed and stretches else None


def _doubt_scales(track: Tracker, node: ir.Node) -> None:
    """An odd scale may have been worked out to reach some size."""
    axes, given = track.of(operands(node)[0]), resize_argument(node)
    now, was = (small_constant(v) for v in (given, given and track.old.get(given.name)))
    if now is not None and was is not None and not np.array_equal(now, was):
        return  # the model works it out itself
    scales = resize_scales(node) or ()
    for axis, scale in zip(axes, scales, strict=False):
        if (
            axis
            and axis.is_extent
            and scale
            and not equals([scale, 1 / scale], _USUAL_SCALES, 1e-6).any()
        ):
            track.assume(f"it scales an axis of {axis.old} by {scale:g}, as it still would")


def _resized_axis(track: Tracker, x: ir.Value, axis: Axis, size: int) -> Axis:
    """A network resizes to the size of another of its tensors, or by a whole factor."""
    if size == axis.old:
        return axis
    if found := track.earlier(size, axis):
        return found
    is_whole = size % axis.old == 0 or axis.old % size == 0
    if x not in track.after_layers and not is_whole and not _is_rounded_from(size, axis.old):
        return fixed(size)  # it brings any picture to the network's own size
    if not is_whole:
        track.assume(f"it resizes {axis.old} to {size}, which would stay {size}")
        return fixed(size)
    if x not in track.after_layers or 2 * min(size, axis.old) != max(size, axis.old):
        track.assume(f"it resizes {axis.old} to {size}, which would be taken for a scale")
    return (
        merged([axis, fixed(size // axis.old)])
        if size > axis.old
        else divided(axis, axis.old // size)
    )


def _is_rounded_from(size: int, old: int) -> bool:
    """By a simple scale, or to the next multiple of a stride."""
    is_next = any(
        size % step == 0 and abs(size - old) < step and old % step for step in _USUAL_MULTIPLES
    )
    return is_next or size in (old * 3 // 4, old * 5 // 4, old * 3 // 2, old // 2, old * 2 // 3)


def pool(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    """A window as large as its axis was a global pooling."""
    x = operands(node)[0]
    axes, windows = track.of(x), slides(node) or []
    own = [(w, a) for w in windows if axes and (a := axes[w.axis])]
    whole = [
        w.axis for w, a in own if w.kernel == a.old > 1 and not (w.before or w.after or w.same)
    ]
    if not any(axis.is_extent for _, axis in own):
        return None
    if not any(axis.is_extent for w, axis in own if w.axis in whole):
        _doubt_own_pads(track, node)
        if any(_may_be_adaptive(track, node, w, a) for w, a in own if a.is_extent):
            track.assume("it may be an adaptive pooling, and its window would stay as it is")
        return None
    if all(w.kernel <= _SMALL_WINDOW and w.stride > 1 for w in windows if w.axis in whole):
        if any(_pools_locally(track, other, node) for other in node.graph or ()):
            return None  # it is the last of several like it, on a map that has become small
        track.assume("its small window covers the whole map, and it would become global")
    plain = all(w.axis in whole or (w.kernel, w.stride, w.pads) == (1, 1, (0, 0)) for w in windows)
    alone = not any(value.name for value in node.outputs[1:])
    require(
        plain and alone and not is_op(node, "LpPool"), "it pools over the whole of the old size"
    )
    if len(whole) == len(windows):
        return [draft.op(f"Global{node.op_type}", x)]
    return [draft.op("ReduceMax" if is_op(node, "MaxPool") else "ReduceMean", x, axes=whole)]


def _pools_locally(track: Tracker, other: ir.Node, like: ir.Node) -> bool:
    names = "kernel_shape", "strides"
    if other.op_type != like.op_type or any(
        attribute(other, n) != attribute(like, n) for n in names
    ):
        return False
    return any(size != 1 for size in (track.old_sizes(other.outputs[0]) or ())[2:])


def _may_be_adaptive(track: Tracker, node: ir.Node, window: Slide, axis: Axis) -> bool:
    """Exporters write a pooling to a fixed size as one with the window that gives that size."""
    if window.before or window.after or window.same:
        return False
    count = (axis.old - window.span) // window.stride + 1
    if _is_called_adaptive(node):
        return count > 1
    if window.kernel != window.stride:
        is_padded = produced_by(node.inputs[0], "Pad") is not None
        return window.kernel > _SMALL_WINDOW and count <= _FEW_WINDOWS and not is_padded
    beside = operands(node)[0].consumers()
    pools = {tuple(attribute(n, "kernel_shape")) for n in beside if is_op(n, *POOLS)}
    in_pyramid = len(pools) > 1 or any(n.op_type.startswith("Global") for n in beside)
    return window.kernel > 1 and (in_pyramid or not is_block(window.kernel, axis))


def _is_called_adaptive(node: ir.Node) -> bool:
    """PyTorch's tracer gives pads to every other AveragePool, and names nodes by a path."""
    said = " ".join([node.name or "", node.doc_string or "", *node.metadata_props.values()])
    is_bare = is_op(node, "AveragePool") and set(node.attributes) == {"kernel_shape", "strides"}
    is_traced = re.fullmatch(r"(/.*)?/AveragePool(_\d+)?", node.name or "")
    return bool(re.search(r"(?i)adaptive_?(avg|max)", said) or (is_bare and is_traced))


def convolution(track: Tracker, draft: Draft, node: ir.Node) -> None:
    _doubt_own_pads(track, node)
    for window, axis in _over_extents(track, node):
        if window.span == axis.old > _SMALL_WINDOW and not (window.before or window.same):
            track.assume(f"its filter covers the whole of the old size {axis.old}, and would stay")


def transposed_convolution(track: Tracker, draft: Draft, node: ir.Node) -> None:
    is_stated = "output_shape" in node.attributes and any(_over_extents(track, node))
    require(not is_stated, "its attribute output_shape holds the old size")


def _over_extents(track: Tracker, node: ir.Node) -> Iterator[tuple[Slide, Axis]]:
    axes = track.of(operands(node)[0])
    for window in (axes and slides(node)) or ():
        if (axis := axes[window.axis]) and axis.is_extent:
            yield window, axis


def _doubt_own_pads(track: Tracker, node: ir.Node) -> None:
    for window, axis in _over_extents(track, node):
        pads = window.before, window.after
        is_even = pads[0] == pads[1] and is_border(pads[0], axis)
        is_same = track.is_from_tensorflow and _is_same_at_one_size(pads, window, axis)
        if is_same or not (_suits(pads, window, axis) or is_even):
            track.assume("its padding may have been worked out for the old size, and would stay")


def _suits(pads: tuple[int, int], window: Slide, axis: Axis) -> bool:
    """Whether a window explains the pads. With a stride, "same" pads depend on the size."""
    before, after = pads
    if before == after or window.stride == 1:
        return before < window.span if before == after else before + after == window.span - 1
    is_causal = (before, after) == (window.span - 1, 0)
    return is_causal or (_is_alike(window, axis) and max(pads) < window.span)


def _is_alike(window: Slide, axis: Axis) -> bool:
    is_fixed = all(root.number for root in axis.roots)
    return is_fixed and (axis.old - axis.new) % window.stride == 0


def _is_same_at_one_size(pads: tuple[int, int], window: Slide, axis: Axis) -> bool:
    """TensorFlow's "same" pads are even at a size such as 513, and uneven at 512."""
    needed = window.span - (axis.old % window.stride or window.stride)
    return window.stride > 1 and sum(pads) == needed > 0 and not _is_alike(window, axis)


def pad(track: Tracker, draft: Draft, node: ir.Node) -> None:
    """Pads hold no size if they suit a window, make up for a cut, or are a border."""
    if not track.is_baked(optional_input(node, 1)):
        return
    readers = list(_readers(track.old[node.outputs[0].name]))
    windows = [w for reader in readers if _is_sliding(reader) for w in slides(reader) or ()]
    for axis, pads in zip(track.of(operands(node)[0]), constant_pads(node) or (), strict=False):
        if not (axis and axis.is_extent and any(pads)):
            continue
        added, is_cut = sum(pads), bool(readers) and all(is_op(n, "Slice") for n in readers)
        is_small = all(is_border(abs(each), axis) for each in pads)
        is_even = pads[0] == pads[1]
        restores = added > 0 and any(
            (other.old, other.new, other.roots) == (axis.old + added, axis.new + added, axis.roots)
            for other in filter(None, track.changing_axes())
        )
        is_same = any(_is_same_at_one_size(pads, window, axis) for window in windows)
        if any(_suits(pads, window, axis) for window in windows) and not (is_same and is_even):
            continue
        if is_same or not (is_small and (restores or is_cut or is_even or not added)):
            track.assume(
                f"it pads an axis of {axis.old} by {pads[0]} and {pads[1]}, as it still would"
            )


def _is_sliding(node: ir.Node) -> bool:
    return node.op_type in ("Conv", "ConvInteger", "FusedConv", "QLinearConv", *POOLS)


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    """Past those that only change the layout or the type."""
    for node in value.consumers():
        if node.op_type in MOVES - {"Gather", "Slice", "Split"}:
            yield from _readers(node.outputs[0])
        elif not is_op(node, "Shape"):
            yield node
