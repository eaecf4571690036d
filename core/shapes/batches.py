"""What the shapes of a graph at two batch sizes show about its samples."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, small_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, sizes
from opcheck.core.graph.walk import dependencies, from_data, is_op, operands
from opcheck.core.shapes.analyse import at_sizes

Axes = Iterable[tuple[str, int]]  # inputs and their axes

_PICTURE_RANK = 4


def is_called_batch(name: str | None) -> bool:
    """By its exporter. "the batch" is what a first axis without a name is called here."""
    return name not in (None, "the batch") and ("batch" in str(name).lower() or name in ("b", "B"))


def may_be_length(name: str | None, places: Axes, graph: ir.Graph) -> bool:
    """Whether a first axis could be something else than a batch, as pictures' never is."""
    names = {name for name, _ in places}
    ranks = [rank(value) or 0 for value in graph.inputs if value.name in names]
    return not is_called_batch(name) and max(ranks, default=0) < _PICTURE_RANK


def runs_along(graph: ir.Graph, has_it: Callable[[ir.Value], Sequence[bool]]) -> bool:
    """Whether attention, a recurrent layer or a filter treats an axis as a sequence.

    `has_it` tells which axes of a tensor hold that axis.
    """
    for node in (node for node in graph if operands(node)):
        held = has_it(operands(node)[0])
        if is_op(node, "GRU", "LSTM", "RNN") and held and held[attribute(node, "layout") or 0]:
            return True
        if sum(has_it(node.outputs[0])) > 1 or (is_op(node, "Conv") and any(held[2:])):
            return True
    return False


@dataclass(frozen=True)
class Meeting:
    """A node that makes one tensor of all samples, or takes some of them."""

    node: ir.Node
    outputs: frozenset[str]  # of the model, which it reaches


class BatchShapes:
    """A model with a free batch, analysed for a few samples and for more."""

    def __init__(
        self, model: ir.Model, shapes: dict[str, tuple[int, ...]], places: Axes, count: int
    ) -> None:
        """`shapes` are those of the inputs for the few."""
        few = {(name, axis): n for name, own in shapes.items() for axis, n in enumerate(own)}
        self._places, self._count = list(places), count
        self._graph = at_sizes(model, few | dict.fromkeys(self._places, count)).graph
        small = at_sizes(model, few).graph
        made = (value for node in small for value in node.outputs)
        self._few = {value.name: sizes(value) for value in (*small.inputs, *made)}

    def _has_batch(self, value: ir.Value) -> list[bool]:
        pairs = zip(sizes(value) or (), self._few.get(value.name) or (), strict=False)
        return [None not in pair and pair[0] != pair[1] for pair in pairs]

    def is_no_batch(self, name: str) -> bool:
        """It is a sequence, or a set of which each output tells as a whole."""
        outputs = self._graph.outputs
        is_pooled = not any(self._may_have_batch(value) for value in outputs)
        is_other = runs_along(self._graph, self._has_batch) or (
            is_pooled and not self.last_unread()
        )
        return may_be_length(name, self._places, self._graph) and is_other

    def _may_have_batch(self, value: ir.Value) -> bool:
        return None in (sizes(value) or [None] * (value.shape is None)) or any(
            self._has_batch(value)
        )

    def meetings(self) -> list[Meeting]:
        """Samples can reach each other's results through these, if the values allow."""
        reaches = {value: {value.name or ""} for value in self._graph.outputs}
        found = []
        for node in reversed(self._graph):
            ends = {name for value in node.outputs for name in reaches.get(value, ())}
            for value in _data_read(node):
                reaches.setdefault(value, set()).update(ends)
            if ends and self._loses_batch(node):
                found.append(Meeting(node, frozenset(ends)))
        return found[::-1]

    def shared(self) -> list[ir.Node]:
        """The meetings that make one number of the samples' values, or give one sample to all.

        Several that each take a sample are an unrolled loop.
        """
        data = set(from_data(self._graph))
        nodes = [each.node for each in self.meetings() if each.node in data]
        picks = [node for node in nodes if is_op(node, "Gather", "Slice")]
        return [n for n in nodes if n.op_type.startswith("Reduce")] + picks * (len(picks) == 1)

    def _loses_batch(self, node: ir.Node) -> bool:
        has_it = any(any(self._has_batch(value)) for value in _data_read(node))
        is_filled_up = is_op(node, "Concat", "Pad")  # to a fixed number of samples
        return has_it and not is_filled_up and not all(map(self._may_have_batch, node.outputs))

    def last_unread(self) -> tuple[str, ir.Node] | None:
        """An output that the last sample cannot reach although others do, and the node at fault."""
        names = {name for name, _ in self._places}
        whole = {value for value in self._graph.inputs if value.name in names}
        partial: dict[ir.Value, ir.Node] = {}
        for node in self._graph:
            read = _data_read(node)
            if not whole.isdisjoint(read) and not self._leaves_out_last(node):
                whole.update(node.outputs)
            elif not whole.isdisjoint(read):
                partial |= dict.fromkeys(node.outputs, node)
            elif first := next((partial[value] for value in read if value in partial), None):
                partial |= dict.fromkeys(node.outputs, first)
        return next(((v.name or "", partial[v]) for v in self._graph.outputs if v in partial), None)

    def _leaves_out_last(self, node: ir.Node) -> bool:
        if not is_op(node, "Gather") or not (held := self._has_batch(operands(node)[0])):
            return False
        axis, indices = attribute(node, "axis"), small_constant(node.inputs[1])
        is_batch = held[axis] and (sizes(operands(node)[0]) or ())[axis] == self._count
        last = (-1, self._count - 1)
        return is_batch and indices is not None and not np.isin(indices, last).any()


def _data_read(node: ir.Node) -> list[ir.Value]:
    """Without what follows from shapes alone."""
    if is_op(node, "Shape", "Size"):
        return []
    return [value for value in dependencies(node) if not is_constant(value)]
