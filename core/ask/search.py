"""The one search for the culprit: cut a graph until the smallest part that still fails is left."""

import bisect
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from opcheck.core.ask.parts import Case, Cutter
from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.walk import all_nodes, bodies, is_op, with_inner_nodes

T = TypeVar("T")

PATIENCE = 120.0  # seconds for one search
_NAMED = 4


@dataclass(frozen=True)
class Culprit:
    nodes: tuple[ir.Node, ...]  # of the whole model, in execution order
    part: Case
    is_smallest: bool  # without any one of its nodes it is sound; else the time ran out

    @property
    def last(self) -> ir.Node:
        return self.nodes[-1]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(node.name or "" for node in self.nodes)

    @property
    def layers(self) -> tuple[str, ...]:
        """The names without those of Q/DQ nodes, which belong to the layers between them."""
        own = (n for n in self.nodes if not is_op(n, "DequantizeLinear", "QuantizeLinear"))
        return tuple(node.name or "" for node in own) or self.names

    def __str__(self) -> str:
        named = [f"{node.name} ({node.op_type})" for node in self.nodes]
        if len(named) > _NAMED:
            return f"the {len(named):,} nodes from {named[0]} to {named[-1]}"
        return " and ".join(filter(None, (", ".join(named[:-1]), named[-1])))


def find_culprit(
    cutter: Cutter,
    fails: Callable[[Case], bool],
    suspect: ir.Node | None = None,
    patience: float = PATIENCE,
) -> Culprit | None:
    """Cut a failing model down to the nodes at fault. Of several faults, it finds the first.

    None if even a copy of the whole model does not fail. A `suspect`, such as the node that a
    message names, is tried first.
    """
    search, nodes = _CulpritSearch(cutter, fails, patience), _movable(cutter.case.model.graph)
    if not (suspect and search.fails([suspect])):
        if not search.fails_whole(nodes):
            return None
        search.narrow(nodes)
    assert search.best is not None
    kept, part = search.best
    in_order = tuple(node for node in all_nodes(cutter.case.model.graph) if node in kept)
    return Culprit(in_order, part, not search.was_cut_short)


def shrink(items: Sequence[T], holds: Callable[[list[T]], bool]) -> list[T]:
    """Drop ever shorter runs of items, the last first, until no single one can go."""
    kept, size = list(items), len(items)
    while len(kept) > 1:
        size, count = (min(size, len(kept)) + 1) // 2, len(kept)
        for start in reversed(range(0, count, size)):
            if (rest := kept[:start] + kept[start + size :]) and holds(rest):
                kept = rest
        if size == 1 and len(kept) == count:
            break
    return kept


class _CulpritSearch:
    def __init__(self, cutter: Cutter, fails: Callable[[Case], bool], patience: float) -> None:
        self._cutter, self._fails = cutter, fails
        self._deadline = time.monotonic() + patience
        self._known: dict[frozenset[ir.Node], bool] = {}
        self.best: tuple[frozenset[ir.Node], Case] | None = None
        self.was_cut_short = False

    def fails(self, nodes: Sequence[ir.Node]) -> bool:
        if (kept := frozenset(nodes)) not in self._known:
            if self.best and time.monotonic() > self._deadline:
                self.was_cut_short = True
                return False
            part = self._cutter.part(kept) if kept else None
            self._known[kept] = part is not None and self._fails(part)
            if part and self._known[kept] and (not self.best or len(kept) <= len(self.best[0])):
                self.best = kept, part
        return self._known[kept]

    def fails_whole(self, nodes: Sequence[ir.Node]) -> bool:
        """Each with all that its bodies hold."""
        return self.fails(_with_bodies(nodes))

    def narrow(self, nodes: list[ir.Node]) -> None:
        if self.fails_whole(computed := [node for node in nodes if not is_foldable(node)]):
            nodes = computed
        ends = range(1, len(nodes))
        nodes = nodes[: 1 + bisect.bisect(ends, False, key=lambda n: self.fails_whole(nodes[:n]))]
        length = 1  # the fault is complete at the last node, and mostly begins shortly before it
        while length < len(nodes) and not self.fails_whole(nodes[-length:]):
            length *= 4
        nodes = shrink(nodes[-length:], self.fails_whole)
        for index, node in enumerate(nodes):
            for body in bodies(node):
                if self.fails_whole(flat := [*nodes[:index], *_movable(body), *nodes[index + 1 :]]):
                    return self.narrow(flat)
        shrink(_with_bodies(nodes), self.fails)


def _movable(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if not is_op(node, "Constant")]


def _with_bodies(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    return [each for n in nodes for each in with_inner_nodes(n) if not is_op(each, "Constant")]
