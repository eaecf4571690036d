"""Find the cheapest chain of fixes that turns a node into nodes that some judge accepts."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, small_constant
from opcheck.core.rewrite.cost import Cost
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Attempt, Fix, attempts, qualified_op
from opcheck.core.rewrite.provenance import origin
from opcheck.core.rewrite.validity import fault_of
from opcheck.core.shapes.infer import signature

MAX_CHAIN = 6
# The fixes that can start from an operator.
FixesFor = Callable[[str], Sequence[Fix]]
# Whether a fix may be used, by its name and exactness.
Allows = Callable[[str, Exactness], bool]
# Hears why a fix was not taken, and whether it got as far as a draft.
Declined = Callable[[Fix, bool, str], None]


@dataclass(frozen=True)
class Replacement:
    """A draft for a node, and the replacements that the draft's own nodes need in turn."""

    node: ir.Node
    attempt: Attempt
    cost: Cost
    nested: Sequence["Replacement"] = ()

    def walk(self) -> Iterator["Replacement"]:
        yield self
        for inner in self.nested:
            yield from inner.walk()

    def commit(self, editor: Editor) -> None:
        step = dataclasses.replace(self.attempt.step, node=origin(self.node))
        editor.replace(self.node, self.attempt.draft, self.attempt.outputs, step)
        # Last first: a later draft may hand on a value that an earlier one replaces.
        for inner in reversed(self.nested):
            inner.commit(editor)


class Standing(NamedTuple):
    """How a node fares without any fix."""

    cost: Cost
    objection: str | None = None
    replacement: Replacement | None = None  # one that needs no search


class Search(ABC):
    """A search for the best chain of fixes for a node. It changes no graph.

    Search and commit within one `drafting` block.
    """

    def __init__(
        self, opsets: Mapping[str, int], float16: bool, fixes_for: FixesFor, allows: Allows
    ) -> None:
        self.opsets, self.float16 = opsets, float16
        self.fixes_for, self.allows = fixes_for, allows
        self._dead_ends: set[Hashable] = set()

    @abstractmethod
    def standing(self, node: ir.Node) -> Standing: ...

    def parts(self, attempt: Attempt) -> Iterable[ir.Node]:
        """The nodes of a draft that are judged."""
        return attempt.draft.nodes

    def fixes(self, node: ir.Node) -> Sequence[Fix]:
        return self.fixes_for(qualified_op(node))

    def best(
        self,
        node: ir.Node,
        fixes: Sequence[Fix],
        to_beat: Cost,
        chain: tuple[Hashable, ...] = (),
        may_fall_back: bool = True,
        declined: Declined = lambda fix, drafted, why: None,
    ) -> Replacement | None:
        """The cheapest replacement, if one costs less than `to_beat`."""
        # Running on the fallback is a repair only for a node that does not run at all.
        may_fall_back = may_fall_back and bool(to_beat.fails)
        best, longer, is_valid = None, None, False
        for fix in fixes:
            if (best and _outranks(best, fix)) or not self.allows(fix.name, fix.exactness):
                continue
            is_valid = is_valid or not fault_of(node)
            refuses = partial(declined, fix, False)
            for attempt in attempts(fix, node, self.opsets, self.float16, refuses, is_valid):
                if not self.allows(fix.name, attempt.step.exactness):
                    continue
                longer = longer or (*chain, likeness(node))
                found = self._complete(node, attempt, to_beat, longer, may_fall_back)
                if isinstance(found, str):
                    declined(fix, True, found)
                else:
                    best, to_beat = found, found.cost
        return best

    def _complete(
        self,
        node: ir.Node,
        attempt: Attempt,
        to_beat: Cost,
        chain: tuple[Hashable, ...],
        may_fall_back: bool,
    ) -> Replacement | str:
        """Repair the nodes of a draft, or say why that fails or costs too much."""
        cost = Cost(weakness=attempt.step.exactness.weakness, fixes=1)
        nested = []
        for part in self.parts(attempt):
            own, objection, inner = self.standing(part)
            if objection and (inner := self._nested(part, own, chain, may_fall_back)):
                objection = None
            if inner:
                nested.append(inner)
            cost = cost.plus(inner.cost if inner else own)
            if cost.fails or (cost.fallbacks and not may_fall_back) or cost >= to_beat:
                if objection:
                    return f"the {part.op_type} that it makes is refused too ({objection})"
                break
        if cost.fails or (cost.fallbacks and not may_fall_back) or cost >= to_beat:
            return "what it makes is no better"
        return Replacement(node, attempt, cost, nested)

    def _nested(
        self, node: ir.Node, as_it_is: Cost, chain: tuple[Hashable, ...], may_fall_back: bool
    ) -> Replacement | None:
        key = likeness(node)
        # With its depth: a chain that was too long here may be short enough elsewhere.
        dead_end = key, len(chain), may_fall_back
        if key in chain or len(chain) >= MAX_CHAIN or dead_end in self._dead_ends:
            return None
        found = self.best(node, self.fixes(node), as_it_is, chain, may_fall_back)
        if found is None:
            self._dead_ends.add(dead_end)
        return found


def _outranks(found: Replacement, fix: Fix) -> bool:
    """A whole repair is not given up for a weaker fix, nor for a general or slow one like it."""
    is_last_resort = fix.slow or not fix.ops
    return found.cost.is_whole and found.cost.weakness < fix.exactness.weakness + is_last_resort


def likeness(node: ir.Node) -> Hashable:
    """Equal for two nodes that fixes treat alike, weights and neighbours aside."""
    return signature(node), tuple(map(_constancy, node.inputs))


def _constancy(value: ir.Value | None) -> Hashable:
    if value is None or not is_constant(value):
        return False
    single = value.shape is not None and all(size == 1 for size in value.shape.dims)
    data = small_constant(value) if single else None
    return True if data is None else repr(data.item())
