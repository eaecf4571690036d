"""Bring a tensor that was made for the old size to the new one."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.graph.constants import argument, constant, is_constant
from opcheck.core.graph.geometry import resize_argument
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, shape_text, sizes
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.resize.axes import Axis, AxisRole, Joined, Merged, Unproven, factors, fixed
from opcheck.core.resize.operators import POINTWISE
from opcheck.core.resize.tracker import Pattern, Size, Tracker
from opcheck.core.rewrite.draft import Decline, Draft, known, require

Array = NDArray[Any]

_FIRST_INDICES = 2  # cell centres begin at a half, and some position indices at 2
_LONGEST_CHAIN = 50


def stretched(
    track: Tracker,
    draft: Draft,
    value: ir.Value,
    wanted: Mapping[int, Axis],
    broadcasts: bool,
    depth: int = 0,
) -> ir.Value:
    """`value` with other axes. If its reader `broadcasts`, those along which it is even are 1."""
    key = value, frozenset(wanted.items()), broadcasts
    if wanted and key not in track.stretched:
        axes = [wanted.get(index, axis) for index, axis in enumerate(track.of(value))]
        require(depth < _LONGEST_CHAIN, f"'{value.name}' is made for the old size")
        made = _stretched(track, draft, value, wanted, broadcasts, depth)
        now = zip(axes, known(sizes(made), "its shape"), strict=True)
        track.set(made, [fixed(1) if size == 1 and a and a.new != 1 else a for a, size in now])
        track.stretched[key] = made
    return track.stretched.get(key, value)


def _stretched(
    track: Tracker,
    draft: Draft,
    value: ir.Value,
    wanted: Mapping[int, Axis],
    broadcasts: bool,
    depth: int,
) -> ir.Value:
    named = f"'{value.name}' ({shape_text(track.old.get(value.name, value))})"
    own = track.of(value)
    data = None if any(axis is None or axis.moves for axis in own) else constant(value)
    if data is not None:
        axes = [wanted.get(index, fixed(size)) for index, size in enumerate(data.shape)]
        with suppress(Unproven):
            return _Rebuilder(track, draft, named, False).of(value, data, axes, broadcasts)
    if made := _remade(track, draft, value, wanted, broadcasts, depth + 1):
        track.remade.add(value.name)
        return made
    if data is not None:
        return _Rebuilder(track, draft, named, True).of(value, data, axes, broadcasts)
    index, axis = next(iter(wanted.items()))
    if value.is_graph_input():
        raise Decline(f"it also reads the input {named}, which needs a --shape too")
    raise Decline(f"axis {index} of {named} does not come to {axis.new}, as the others' does")


def _remade(
    track: Tracker,
    draft: Draft,
    value: ir.Value,
    wanted: Mapping[int, Axis],
    broadcasts: bool,
    depth: int,
) -> ir.Value | None:
    """The node that made it, again for the new size."""
    node = value.producer()
    if node is None or node.domain or not node.inputs:
        return None
    axes, x = [wanted.get(i, axis) for i, axis in enumerate(track.of(value))], operands(node)[0]

    def aligned(operand: ir.Value) -> ir.Value:
        shift, own = len(axes) - (rank(operand) or 0), sizes(operand) or ()
        theirs = {i - shift: a for i, a in wanted.items() if i >= shift and own[i - shift] != 1}
        return stretched(track, draft, operand, theirs, broadcasts, depth)

    if is_op(node, "Resize") and resize_argument(node) is node.inputs[-1] and len(node.inputs) == 4:
        return resized_to(track, draft, node, axes)
    pairs = zip(sizes(x) or (), sizes(value) or (), strict=False)
    if is_op(node, "Expand") or (is_op(node, "Tile") and all(a in (1, b) for a, b in pairs)):
        return draft.op("Expand", aligned(x), track.shape(draft, axes))
    if node.op_type in POINTWISE:
        inputs = [operand and aligned(operand) for operand in node.inputs]
        return None if inputs == list(node.inputs) else draft.like(node, *inputs)[0]
    if is_op(node, "Unsqueeze"):
        added = [axis % len(axes) for axis in argument(node, "axes")]
        inner = {i - sum(each < i for each in added): a for i, a in wanted.items()}
        if wanted.keys().isdisjoint(added):
            inside = stretched(track, draft, x, inner, broadcasts, depth)
            return draft.like(node, inside, *node.inputs[1:])[0]
    if is_op(node, "Gather") and attribute(node, "axis") == 0:
        indices = operands(node)[1]
        if max(wanted) < (rank(indices) or 0):
            return draft.like(node, x, stretched(track, draft, indices, wanted, False, depth))[0]
    if is_op(node, "Slice") and is_constant(value):  # the first rows of a longer table
        cut = [axis % len(axes) for axis in argument(node, "axes", [0])]
        plain = not any(argument(node, "starts")) and set(argument(node, "steps", [1])) == {1}
        if plain and wanted.keys() <= set(cut):
            ends = track.shape(draft, [axes[index] for index in cut])
            return draft.op("Slice", x, starts=[0] * len(cut), ends=ends, axes=cut)
    return None


def resized_to(
    track: Tracker, draft: Draft, node: ir.Node, axes: Sequence[Size | None]
) -> ir.Value:
    """A copy of a Resize that is given sizes, with others."""
    listed = [axes[index] for index in attribute(node, "axes", range(len(axes)))]
    return draft.like(node, *node.inputs[:3], track.shape(draft, listed))[0]


class _Rebuilder:
    """Draft the nodes that give a constant at any size, if its values show how it was made."""

    def __init__(self, track: Tracker, draft: Draft, named: str, may_assume: bool) -> None:
        self._track, self._draft, self._named, self._may_assume = track, draft, named, may_assume
        self._patterns: list[Pattern] = []

    def of(self, value: ir.Value, data: Array, axes: Sequence[Axis], broadcasts: bool) -> ir.Value:
        """The numbers that it is made from may hold the size too, so the tracker keeps them."""
        made = self.rebuilt(data, axes, broadcasts)
        self._track.patterns[value.name] = self._patterns
        return made

    def rebuilt(self, data: Array, axes: Sequence[Axis], broadcasts: bool = False) -> ir.Value:
        kept = list(axes)
        for index, axis in enumerate(axes):
            first = np.take(data, [0], index)
            if axis.moves and (data == first).all() and self._is_even_at_any_size(axis):
                data, kept[index] = first, fixed(1)
        if not any(axis.moves for axis in kept):
            self._patterns.append(Pattern(data, tuple(axes)))
        made = self._varying(data, kept)
        if broadcasts or kept == list(axes):
            return made
        return self._draft.op("Expand", made, self._track.shape(self._draft, axes))

    def _is_even_at_any_size(self, axis: Axis) -> bool:
        """One cell shows no grid."""
        return all(part.old > 1 or not part.is_extent for part in factors([axis]))

    def _varying(self, data: Array, axes: Sequence[Axis]) -> ir.Value:
        draft = self._draft
        moving = [index for index, axis in enumerate(axes) if axis.moves]
        if not moving:
            return draft.constant(np.array(data))
        for index, axis in enumerate(axes):
            before, after = axes[:index], axes[index + 1 :]
            if isinstance(axis, Joined):
                ends = list(itertools.accumulate(part.old for part in axis.parts))
                pieces = zip(np.split(data, ends[:-1], index), axis.parts, strict=True)
                made = [self.rebuilt(piece, [*before, part, *after]) for piece, part in pieces]
                return draft.op("Concat", *made, axis=index)
            if isinstance(axis, Merged):
                apart = [*before, *axis.parts, *after]
                whole = self.rebuilt(data.reshape([each.old for each in apart]), apart)
                return draft.op("Reshape", whole, self._track.shape(draft, axes))
        found = self._grid(data, axes, moving) or self._triangle(data, axes, moving)
        return found or self._table(data, axes, moving)

    def _indices(self, axes: Sequence[Axis], index: int) -> ir.Value:
        draft = self._draft
        count = draft.op("Squeeze", self._track.size(draft, axes[index]), axes=[0])
        indices = draft.op("Range", draft.ints(0), count, draft.ints(1))
        return draft.op(
            "Reshape", indices, shape=[-1 if i == index else 1 for i in range(len(axes))]
        )

    def _grid(self, data: Array, axes: Sequence[Axis], moving: Sequence[int]) -> ir.Value | None:
        """Indices times a whole stride. A fraction or a far start would depend on the size."""
        if data.dtype.kind not in "fiu" or any(data.shape[index] < 2 for index in moving):
            return None

        def corner(step: int | None) -> Array:
            at = {index: slice(index == step, 1 + (index == step)) for index in moving}
            return data[tuple(at.get(i, slice(None)) for i in range(data.ndim))].astype(np.float64)

        if not np.isfinite(data).all():
            return None
        start = corner(None)
        strides = {index: corner(index) - start for index in moving}
        places = np.indices(data.shape, sparse=True)
        widest = np.max(list(strides.values()), axis=0)
        if (
            any((stride < 0).any() or (stride % 1).any() for stride in strides.values())
            or ((widest > 0) & ((start < -widest / 2) | (start > _FIRST_INDICES * widest))).any()
            or (start + sum(strides[i] * places[i] for i in moving) != data).any()
            # A flat index steps by a row, which holds the size.
            or ((sum(stride > 0 for stride in strides.values()) > 1) & (widest > 1)).any()
        ):
            return None
        self._patterns += [Pattern(s, (axes[index],), True) for index, s in strides.items()]
        self._patterns += [Pattern(start[widest == 0].astype(data.dtype), tuple(axes))]
        draft, dtype = self._draft, ir.DataType.from_numpy(data.dtype)
        exact = ir.DataType.INT64 if dtype.is_integer() else ir.DataType.FLOAT
        made = draft.constant(start, exact)
        for index, stride in strides.items():
            indices = draft.cast(self._indices(axes, index), exact)
            made = draft.op("Add", made, draft.op("Mul", indices, draft.constant(stride, exact)))
        return draft.cast(made, dtype)

    def _triangle(
        self, data: Array, axes: Sequence[Axis], moving: Sequence[int]
    ) -> ir.Value | None:
        """A causal mask: one value above the diagonal, one on it and one below."""
        if len(moving) != 2 or {data.shape[index] for index in moving} & {1, 2}:
            return None
        if axes[moving[0]].roots != axes[moving[1]].roots:
            return None
        places: Sequence[Array] = np.indices(data.shape, sparse=True)
        row, column = places[moving[0]], places[moving[1]]
        above, on, below = (
            np.take(np.take(data, [i], moving[0]), [j], moving[1])
            for i, j in ((0, 1), (0, 0), (1, 0))
        )
        if (np.where(row < column, above, np.where(row > column, below, on)) != data).any():
            return None
        self._patterns.append(Pattern(np.stack([above, on, below]), tuple(axes)))
        draft, dtype = self._draft, ir.DataType.from_numpy(data.dtype)
        held = ir.DataType.FLOAT if dtype == ir.DataType.BOOL else dtype  # for Where's kernels
        rows, columns = (self._indices(axes, index) for index in moving)
        made = draft.constant(on, held)
        for test, side in (("Less", above), ("Greater", below)):
            made = draft.op(
                "Where", draft.op(test, rows, columns), draft.constant(side, held), made
            )
        return draft.cast(made, dtype)

    def _table(self, data: Array, axes: Sequence[Axis], moving: Sequence[int]) -> ir.Value:
        """Learned, as far as anyone can tell."""
        held = f"{self._named} holds values for the old size, made by no rule that opcheck knows"
        if not self._may_assume:
            raise Unproven(held)
        draft, roots = self._draft, [root for index in moving for root in axes[index].roots]
        require(all(root.role is not AxisRole.BATCH for root in roots), held)
        if all(r.role is AxisRole.LENGTH and (r.new < r.old or not r.number) for r in roots):
            self._track.assume(f"{held}; its first entries would be kept")
            ends = self._track.shape(draft, [axes[index] for index in moving])
            table = draft.constant(np.array(data))
            return draft.op("Slice", table, starts=[0] * len(moving), ends=ends, axes=moving)
        require(data.dtype.kind == "f" and np.isfinite(data).all() and len(moving) <= 2, held)
        self._track.assume(f"{held}; it would be interpolated")
        order = [*(index for index in range(data.ndim) if index not in moving), *moving]
        sides = [fixed(1), *(axes[index] for index in moving)][-2:]
        planes = data.transpose(order).reshape(1, -1, *(side.old for side in sides))
        wanted = self._track.shape(draft, [*map(fixed, planes.shape[:2]), *sides])
        unused = draft.constant([], ir.DataType.FLOAT) if draft.opset < 13 else None
        table = draft.constant(planes, ir.DataType.FLOAT)
        made = draft.op("Resize", table, unused, unused, sizes=wanted, mode="cubic")
        made = draft.op("Reshape", made, self._track.shape(draft, [axes[index] for index in order]))
        made = draft.op("Transpose", made, perm=np.argsort(order))
        return draft.cast(made, ir.DataType.from_numpy(data.dtype))
