"""Follow each axis of each tensor through a graph, and compute its size while the model runs."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import dependencies, is_op, operands
from opcheck.core.resize.axes import (
    Axes,
    Axis,
    AxisRole,
    Joined,
    Merged,
    Read,
    Root,
    fixed,
    joined,
    merged,
    roots_of,
)
from opcheck.core.rewrite.draft import Draft, known
from opcheck.core.shapes.arithmetic import elements

Size = Axis | ir.Value  # the latter is a list of one number


@dataclass(frozen=True)
class Pattern:
    """The numbers that a rebuilt constant is made from, or all those of one that stays."""

    numbers: NDArray[Any]
    axes: Axes = ()  # of the part that they fill
    is_step: bool = False  # from one cell of a grid to the next


class Tracker:
    """`old` holds each tensor at the old sizes, by name. The graph itself is at the new ones."""

    def __init__(
        self, model: ir.Model, old: Mapping[str | None, ir.Value], roots: Sequence[Root]
    ) -> None:
        self.old, self.roots = old, roots
        self.is_from_tensorflow = (model.producer_name or "").lower().startswith(("keras", "tf"))
        self.assumed: list[str] = []
        self.origins: dict[Root, Axis] = {}
        self.after_layers: set[ir.Value] = set()  # tensors that a learned layer leads to
        self.stretched: dict[object, ir.Value] = {}
        self.patterns: dict[str | None, list[Pattern]] = {}  # of the constants that were rebuilt
        self.remade: set[str | None] = set()  # tensors whose node was copied for the new size
        self._axes: dict[ir.Value, Axes] = {}
        self._seen: dict[Axis, None] = {}
        self._sizes: dict[Axis, ir.Value] = {}
        inputs = {value.name: value for value in model.graph.inputs}
        for root in roots:
            name, index = root.places[0]
            axis = Read(root.old, root.new, frozenset([root]), tensor=inputs[name], index=index)
            self.origins[root] = axis
            for name, index in root.places:
                own = self.of(inputs[name])
                self.set(inputs[name], (*own[:index], axis, *own[index + 1 :]))

    def of(self, value: ir.Value) -> Axes:
        if value in self._axes:
            return self._axes[value]
        return tuple(None if size is None else fixed(size) for size in sizes(value) or ())

    def set(self, value: ir.Value, axes: Iterable[Axis | None]) -> None:
        self._axes[value] = tuple(axes)
        self._seen |= dict.fromkeys(axis for axis in self._axes[value] if axis and axis.moves)

    def old_sizes(self, value: ir.Value) -> tuple[int | None, ...] | None:
        return sizes(self.old.get(value.name, value))

    def old_numbers(self, value: ir.Value | None) -> Any:
        return None if value is None else elements(self.old.get(value.name, value))

    def is_baked(self, value: ir.Value | None) -> bool:
        """Whether an argument is the same at both sizes."""
        return value is None or (is_constant(value) and self.old_numbers(value) == elements(value))

    def assume(self, what: str) -> None:
        self.assumed.append(what)

    def changing_axes(self) -> Axes:
        return tuple(self._seen)

    def forget_sizes(self) -> None:
        """So that they are computed again, for a node before the one that first needed them."""
        self._sizes.clear()

    def earlier(self, old: int, like: Axis) -> Axis | None:
        """An axis that follows the same input size and was `old` long: the input's, or the last."""
        found = [a for a in self._seen if (a.old, a.roots) == (old, like.roots) and type(a) is Read]
        return next((a for a in found if a in self.origins.values()), found[-1] if found else None)

    def follow(self, node: ir.Node) -> None:
        """Find the axes of the outputs of a node whose shapes are inferred."""
        read = dependencies(node)
        is_layer = node.op_type.endswith(("Conv", "ConvTranspose", "Gemm", "MatMul", "Integer"))
        if is_layer or not self.after_layers.isdisjoint(read):
            self.after_layers.update(node.outputs)
        for value in node.outputs:
            old, new = self.old_sizes(value), sizes(value)
            if value in self._axes or new is None or old == new:
                continue
            if old is None or len(old) != len(new):
                self.set(value, [None] * len(new))
            else:
                self.set(value, self._rearranged(node) or self._inherited(node, value, old, new))

    def _rearranged(self, node: ir.Node) -> Axes:
        if not is_op(node, "Concat", "Flatten", "Transpose"):
            return ()
        inputs = [self.of(value) for value in operands(node)]
        first = inputs[0]
        if is_op(node, "Transpose"):
            return tuple(first[i] for i in attribute(node, "perm") or range(len(first))[::-1])
        at = attribute(node, "axis")
        if is_op(node, "Flatten"):
            halves = first[:at], first[at:]
            return tuple(None if None in each else merged(filter(None, each)) for each in halves)
        if not all(inputs):
            return ()
        parts = [axes[at] for axes in inputs]
        whole = None if None in parts else joined([part for part in parts if part])
        return tuple(whole if i == at % len(first) else axis for i, axis in enumerate(first))

    def _inherited(
        self,
        node: ir.Node,
        value: ir.Value,
        olds: Sequence[int | None],
        news: Sequence[int | None],
    ) -> Axes:
        """An axis with the sizes of an input's, at both sizes, is that axis."""
        inputs = [self.of(operand) for operand in dependencies(node)]
        spare = [axis for axes in inputs for axis in axes if axis and axis.moves]
        made: list[Axis | None] = []
        for index, (old, new) in enumerate(zip(olds, news, strict=True)):
            if old is None or new is None or old == new:
                made.append(fixed(old) if old is not None and old == new else None)
                continue
            beside = [a for axes in inputs if len(axes) == len(olds) and (a := axes[index])]
            roots = roots_of(beside)
            akin = [axis for axis in self._seen if not roots or axis.roots <= roots]
            found = beside + sorted(spare + akin, key=lambda axis: axis in made)
            found = [a for a in found if (a.old, a.new) == (old, new) and (a in akin or not roots)]
            roots = roots or frozenset(r for r in self.roots if r.role is not AxisRole.BATCH)
            own = Read(old, new, roots or frozenset(self.roots), tensor=value, index=index)
            made.append(next(iter(found), own))
        return tuple(made)

    def size(self, draft: Draft, axis: Size) -> ir.Value:
        """A list of one number, computed once."""
        if isinstance(axis, ir.Value):
            return axis
        if axis not in self._sizes:
            self._sizes[axis] = self._computed(draft, axis)
        return self._sizes[axis]

    def _computed(self, draft: Draft, axis: Axis) -> ir.Value:
        if isinstance(axis, Read):
            whole = draft.op("Gather", draft.op("Shape", axis.tensor), draft.ints([axis.index]))
            return draft.op("Div", whole, draft.ints([axis.divisor])) if axis.divisor > 1 else whole
        if isinstance(axis, Merged | Joined):
            combine = functools.partial(draft.op, "Mul" if isinstance(axis, Merged) else "Add")
            return functools.reduce(combine, [self.size(draft, part) for part in axis.parts])
        return draft.ints([axis.new])

    def shape(self, draft: Draft, axes: Sequence[Size | None]) -> ir.Value:
        given = [known(axis, "one of its sizes") for axis in axes]
        numbers = [axis.new for axis in given if isinstance(axis, Axis) and not axis.moves]
        if len(numbers) == len(given):
            return draft.ints(numbers)
        return draft.op("Concat", *(self.size(draft, axis) for axis in given), axis=0)
