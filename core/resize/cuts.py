"""Nodes that take part of an axis: where its places go at the new size."""

import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import argument, constant, is_constant, small_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count
from opcheck.core.graph.walk import (
    operands,
    optional_input,
)
from opcheck.core.resize.axes import (
    Axis,
    Joined,
    Merged,
    fixed,
    joined,
    leaves,
    merged,
    roots_of,
)
from opcheck.core.resize.tracker import Tracker
from opcheck.core.rewrite.draft import Draft, Outputs, require

_TO_THE_END, _ENDLESS = 2**63 - 1, 10**7  # exporters spell the end in many ways
_BORDER, _SMALLEST_SHARE = 4, 8


def is_border(count: int, axis: Axis) -> bool:
    """Whether so many elements are a border or special tokens, and no share of the axis."""
    if count <= 1:
        return count == 0 or axis.old > 3
    is_share = axis.old % count == 0 and axis.old // count <= _SMALLEST_SHARE
    return count <= _BORDER and _BORDER * (count + 1) <= axis.old and not is_share


def is_block(size: int, axis: Axis) -> bool:
    """Whether pieces of this size are small enough that their number is what changes."""
    return size <= 2 or size <= min(_BORDER, axis.old // size - 1)


def _bound(track: Tracker, axis: Axis, at: int) -> Axis:
    """Where a place on an axis goes. One that is negative counts from the end."""
    if axis.is_extent and axis.old < abs(at) and not _reaches(axis, abs(at)):
        return fixed(at)
    if axis.is_extent and axis.old < abs(at) < _ENDLESS:
        track.assume(f"it cuts an axis at {at}, beyond its old size, and would still do so")
        return fixed(at)
    if at >= axis.old:
        return fixed(_TO_THE_END)
    if at == 0 or at <= -axis.old:
        return fixed(0)
    if isinstance(axis, Joined):
        ends = list(itertools.accumulate(part.old for part in axis.parts))
        if at % axis.old in ends:
            return joined(axis.parts[: ends.index(at % axis.old) + 1])
    if is_border(abs(at), axis):
        return fixed(at)
    if at > 0 and is_border(axis.old - at, axis):
        return fixed(at - axis.old)
    if at > 0 and 2 * at > axis.old and (found := track.earlier(at, axis)):
        return found
    track.assume(f"it cuts an axis of {axis.old} at {at}, which would stay {at}")
    return fixed(at)


def _backwards(track: Tracker, axis: Axis, at: int) -> Axis:
    if at >= axis.old - 1 or at < -axis.old:
        return fixed(-1 if at >= 0 else -_TO_THE_END)
    return _bound(track, axis, at)


def _reaches(axis: Axis, size: int) -> bool:
    return axis.new > size or any(root.number is None for root in axis.roots)


def _listed(node: ir.Node, name: str) -> list[int]:
    return [int(number) for number in np.ravel(argument(node, name, []))]


def slice_(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    x = operands(node)[0]
    axes, given = track.of(x), [optional_input(node, index) for index in range(1, 5)]
    if not any(axis and axis.is_baked for axis in axes) or not all(
        map(is_constant, operands(node)[1:])
    ):
        return None
    old = {name: _listed(node, name) for name in ("starts", "ends")}
    cut = _listed(node, "axes") or list(range(len(old["starts"])))
    steps = _listed(node, "steps") or [1] * len(cut)
    require(len({*map(len, (cut, steps, *old.values()))}) == 1, "its bounds differ in number")
    for index, step in zip(cut, steps, strict=True):
        axis = axes[index]
        if axis and axis.is_extent and not is_block(abs(step), axis):
            track.assume(f"it steps by {step} along an axis of {axis.old}, as it still would")
    new: dict[str, Any] = {}
    for (name, bounds), value in zip(old.items(), given, strict=False):
        if not track.is_baked(value):
            new[name] = value
            continue
        moved = []
        for index, at, step in zip(cut, bounds, steps, strict=True):
            axis = axes[index]
            if not (axis and axis.is_baked) or abs(at) >= _ENDLESS:
                moved.append(fixed(at))
            elif step < 0:
                moved.append(_backwards(track, axis, at))
            elif name == "starts" and 0 <= at < step:  # one of several interleaved parts
                moved.append(fixed(at))
            else:
                moved.append(_bound(track, axis, at))
        numbers = [each.new for each in moved]
        new[name] = track.shape(draft, moved) if roots_of(moved) else numbers
        if not roots_of(moved) and numbers == bounds:
            new[name] = value or bounds
    if all(new[name] in (value, old[name]) for name, value in zip(old, given, strict=False)):
        return None
    new = {
        n: draft.cast(v, ir.DataType.INT64) if isinstance(v, ir.Value) else v
        for n, v in new.items()
    }
    return [draft.op("Slice", x, **new, axes=cut, steps=_listed(node, "steps") or None)]


def split(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    x, index = operands(node)[0], attribute(node, "axis")
    axis = track.of(x)[index] if track.of(x) else None
    if not (axis and axis.is_baked and track.is_baked(optional_input(node, 1))):
        return None
    if not (lengths := argument(node, "split")):
        return None
    ends = list(itertools.accumulate(lengths))[:-1]
    marks = set(itertools.accumulate(p.old for p in axis.parts)) if isinstance(axis, Joined) else ()
    if len(set(lengths)) == 1 and not set(ends) <= set(marks):
        require(lengths[0] > 1, "it makes a tensor of each element along an axis that changes")
        if axis.is_extent and len(lengths) > 2:
            track.assume(f"it makes parts of {lengths[0]}, whose size would change")
        count = len(lengths) if draft.opset >= 18 else None
        return draft.like(node, x, split=None, num_outputs=count)
    bounds = [fixed(0), *(_bound(track, axis, end) for end in ends), fixed(_TO_THE_END)]
    listed = [track.size(draft, each) if each.moves else [each.new] for each in bounds]
    pairs = itertools.pairwise(listed)
    return [draft.op("Slice", x, starts=start, ends=end, axes=[index]) for start, end in pairs]


def gather(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    x, indices = operands(node)
    axis = track.of(x)[attribute(node, "axis")] if track.of(x) else None
    if isinstance(axis, Merged) and not axis.is_extent and track.is_baked(indices):
        return _gather_from_each_sample(track, draft, node, axis)
    if not (axis and axis.is_extent and is_constant(indices) and track.is_baked(indices)):
        return None
    if element_count(indices) != 1 or (data := small_constant(indices)) is None:
        track.assume(f"its indices '{indices.name}' are for the old size, and would stay")
        return None
    at = int(data.item())
    moved = _bound(track, axis, at if at != -axis.old else 0)
    if moved.new == at and not moved.moves:
        return None
    index = draft.op("Reshape", track.size(draft, moved), shape=list(data.shape))
    return draft.like(node, x, index)


def _gather_from_each_sample(
    track: Tracker, draft: Draft, node: ir.Node, axis: Merged
) -> Outputs | None:
    """A strided view is exported as indices into all elements, the same for each sample."""
    (x, indices), batch, inner = operands(node), axis.parts[0], merged(axis.parts[1:])
    data = constant(indices) if len(track.of(x)) == 1 and batch.is_baked else None
    if data is None or inner.moves or data.shape[:1] != (batch.old,):
        return None
    own = (data.T - np.arange(batch.old) * inner.old).T
    if not data.size or (own != own[0]).any() or own.min() < 0 or own.max() >= inner.old:
        return None
    rows = draft.op("Reshape", x, shape=[-1, inner.old])
    result = draft.op("Gather", rows, draft.ints(own[0]), axis=1)
    track.set(result, [batch, *map(fixed, data.shape[1:])])
    return [result]


def top_k(track: Tracker, draft: Draft, node: ir.Node) -> None:
    """A count is the model's own if it is no share of the axis, such as a quarter or 30%."""
    axes = track.of(operands(node)[0])
    axis = axes[attribute(node, "axis")] if axes else None
    if not (axis and axis.is_extent and track.is_baked(optional_input(node, 1))):
        return
    k, size = _listed(node, "k")[0], axis.old
    shares = [size / parts for parts in (1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100)]
    shares += [size * tenths / 10 for tenths in (1.5, 3, 4, 6, 7, 7.5, 8, 9)]
    shares += [size - 1, math.sqrt(size), *(part.old for part in leaves([axis]) if part.moves)]
    is_usual = k in (1, 2, 3, 5, 10, 20, 50, 100, 200, 300, 500, 1000)
    if k > 1 and any(k == share if is_usual else abs(k - share) < 1 for share in shares):
        track.assume(f"it takes {k} of {size} elements, and would still take {k}")
