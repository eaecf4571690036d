"""Rewrite a node whose arguments hold the old size. Each rule gives None where it holds none."""

import math
from collections.abc import Callable

import onnx_ir as ir

from opcheck.core.graph.constants import constant, small_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import (
    BROADCASTING,
    is_op,
    operands,
    optional_input,
    produced_by,
)
from opcheck.core.resize import cuts, windows
from opcheck.core.resize.axes import (
    Axis,
    fixed,
    regrouped,
    roots_of,
)
from opcheck.core.resize.constants import stretched
from opcheck.core.resize.operators import POOLS
from opcheck.core.resize.tracker import Size, Tracker
from opcheck.core.rewrite.draft import Decline, Draft, Outputs
from opcheck.core.shapes.arithmetic import elements

Rule = Callable[[Tracker, Draft, ir.Node], Outputs | None]

_FEW_BLOCKS = 4


def rewritten(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    rule = _RULES.get(node.op_type) if not node.domain or node.op_type == "FusedConv" else None
    return rule(track, draft, node) if rule else None


def _reshape(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    x, target = operands(node)[0], optional_input(node, 1)
    axes, before = track.of(x), track.old_sizes(node.outputs[0])
    was, now = track.old_numbers(target), elements(target)
    if None in axes or not roots_of(axes) or before is None or None in before or 0 in before:
        return None
    if math.prod(axis.old for axis in axes if axis) != math.prod(filter(None, before)):
        return None
    computed = {i: new for i, new in enumerate(now or ()) if was and new != was[i]}
    try:
        made, blocks = regrouped([axis for axis in axes if axis], [size or 0 for size in before])
    except Decline:
        if computed:
            return None
        raise
    if any(made[index].new != size for index, size in computed.items()):
        return None  # the model computes its sizes itself, and knows better
    sizes = [axis.new for axis in made]
    own = [
        x_axis.new if size == 0 and x_axis else size
        for size, x_axis in zip(now or (), (*axes, *[None] * len(sizes)), strict=False)
    ]
    is_kept = own and all(size in (-1, wanted) for size, wanted in zip(own, sizes, strict=True))
    for axis, block in blocks if not computed else ():
        # It may as well be the number of blocks that is fixed, unless a -1 stands for that.
        is_counted = is_kept and axis.old // block > _FEW_BLOCKS
        if axis.is_extent and not (cuts.is_block(block, axis) or is_counted):
            track.assume(f"it cuts an axis into blocks of {block}, whose number would change")
    if is_kept:
        track.set(node.outputs[0], made)
        return None
    listed: list[Size] = list(made)
    for index, axis in enumerate(made):
        if axis.moves and axes[index : index + 1] == (axis,):
            listed[index] = fixed(0)
    if left := [index for index, axis in enumerate(made) if listed[index] is axis and axis.moves]:
        listed[left[-1]] = fixed(-1)
    result = draft.op("Reshape", x, shape=track.shape(draft, listed))
    track.set(result, made)
    return [result]


def _expand(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    """Where the target only repeats a size of the input, 1 does as well."""
    x, target = operands(node)
    now, was, axes = elements(target), track.old_numbers(target), track.of(x)
    if not now or not was:
        return None
    beside = (*[None] * len(now), *axes)[-len(now) :]
    stale = [
        bool(a and a.moves and n == w == a.old != 1)
        for a, n, w in zip(beside, now, was, strict=True)
    ]
    if not any(stale):
        return None
    ones = draft.ints([1])
    return [draft.op("Expand", x, draft.op("Where", draft.constant(stale), ones, target))]


def _meet(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    """Operands that had one size must have one again."""
    inputs, is_concat = operands(node), is_op(node, "Concat")
    most = max(len(track.of(value)) for value in inputs)
    wanted: dict[ir.Value, dict[int, Axis]] = {value: {} for value in inputs}
    for back in range(3 if is_op(node, "MatMul") else 1, most + 1):
        if is_concat and most - back == attribute(node, "axis") % most:
            continue
        there = {v: a for v in inputs if len(own := track.of(v)) >= back and (a := own[-back])}
        # The size that a Resize gives was a guess, unless the other was one too.
        leaders = sorted(there, key=lambda value: produced_by(value, "Resize") is not None)
        leader = next((there[value] for value in leaders if there[value].is_baked), None)
        for value, axis in there.items() if leader else ():
            fits = leader and (axis.new == leader.new or (axis.new == 1 and not is_concat))
            if leader and not fits and axis.old == leader.old:
                wanted[value][len(track.of(value)) - back] = leader
    if is_concat:
        _doubt_filling(track, node)
    if not any(wanted.values()):
        return None
    return draft.like(node, *(stretched(track, draft, v, wanted[v], not is_concat) for v in inputs))


def _doubt_filling(track: Tracker, node: ir.Node) -> None:
    """Zeros that are joined to an axis may fill it up to some length."""
    parts = {v: own[attribute(node, "axis")] for v in operands(node) if (own := track.of(v))}
    if not (axis := next((part for part in parts.values() if part and part.is_extent), None)):
        return
    for value, part in parts.items():
        if not part or part.moves or part.old <= 1:
            continue
        is_border = value is node.inputs[0] and cuts.is_border(part.old, axis)
        data = constant(value)
        if not is_border and data is not None and (data == data.flat[0]).all():
            track.assume(f"it fills an axis of {axis.old} with {part.old} more, as it still would")


def _grid_sample(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    """A stored grid is repeated for each sample."""
    x, grid = operands(node)
    batch, own = (next(iter(track.of(value)), None) for value in (x, grid))
    if not (batch and own and batch.is_baked and not own.moves and own.old == batch.old):
        return None
    return draft.like(node, x, stretched(track, draft, grid, {0: batch}, False))


def _recurrent(track: Tracker, draft: Draft, node: ir.Node) -> Outputs | None:
    """The first states are for one batch size, and the lengths for one length."""
    axes, at = track.of(operands(node)[0]), 1 - (attribute(node, "layout") or 0)
    if len(axes) != 3 or not (batch := axes[at]) or not (steps := axes[1 - at]):
        return None
    inputs = list(node.inputs)
    for index, value in enumerate(inputs[4:7], 4):
        if value is None or not (own := track.of(value)):
            continue
        data = small_constant(value) if index == 4 and not roots_of(own) else None
        if data is not None and (data == steps.old).all() and roots_of([batch, steps]):
            inputs[index] = None
        elif batch.moves and (axis := own[place := 0 if index == 4 else at]) and not axis.moves:
            inputs[index] = stretched(track, draft, value, {place: batch}, False)
    return None if inputs == list(node.inputs) else draft.like(node, *inputs)


def _tile(track: Tracker, draft: Draft, node: ir.Node) -> None:
    x, repeats = operands(node)[:2]
    pairs = zip(track.of(x), elements(repeats) or (), strict=False)
    for axis, times in pairs if track.is_baked(repeats) else ():
        if axis and axis.is_extent and times not in (1, 2):
            track.assume(f"it repeats an axis of {axis.old} {times} times, as it still would")


_RULES: dict[str, Rule] = {
    **dict.fromkeys((*BROADCASTING, "Concat", "MatMul"), _meet),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(POOLS, windows.pool),
    **dict.fromkeys(("Conv", "ConvInteger", "FusedConv", "QLinearConv"), windows.convolution),
    **dict.fromkeys(("Resize", "Upsample"), windows.resize),
    "ConvTranspose": windows.transposed_convolution,
    "Expand": _expand,
    "Gather": cuts.gather,
    "GridSample": _grid_sample,
    "Pad": windows.pad,
    "Reshape": _reshape,
    "Slice": cuts.slice_,
    "Split": cuts.split,
    "Tile": _tile,
    "TopK": cuts.top_k,
}
