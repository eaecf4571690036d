"""The search for replacements that a target accepts."""

from collections.abc import Container, Hashable, Mapping

import onnx_ir as ir

from opcheck.core.fixes import fixes_for
from opcheck.core.fixes.types.promotion import promote_types
from opcheck.core.rewrite.cost import Cost
from opcheck.core.rewrite.draft import drafting
from opcheck.core.rewrite.fix import Fix
from opcheck.core.rewrite.search import Allows, Replacement, Search, Standing, likeness
from opcheck.core.shapes.infer import type_clash
from opcheck.core.target.invalid import invalid_shapes
from opcheck.core.target.protocol import Target, Verdict, objections


class Legalizer(Search):
    """Searches for chains of fixes after which a target accepts a node.

    With `only_to_run`, a replacement is done once it runs, even on the fallback.
    """

    def __init__(
        self, target: Target, opsets: Mapping[str, int], allows: Allows, only_to_run: bool = False
    ) -> None:
        self._target, self._traits, self._only_to_run = target, target.traits, only_to_run
        self._legalizable: dict[Hashable, bool] = {}
        super().__init__(opsets, self._traits.float16, fixes_for, allows)

    def standing(self, node: ir.Node) -> Standing:
        reasons = objections(self._target, node)
        cost = Cost.of_node(node, reasons, self._traits)
        objects = cost.fails if self._only_to_run else reasons
        return Standing(cost, reasons[0].text if objects else None)

    def repair(self, node: ir.Node) -> Replacement | str:
        """The best replacement of a refused node, or why none is better than leaving it."""
        reasons = objections(self._target, node)
        if not reasons and invalid_shapes(node):
            return "the model contradicts itself here, and only its author knows what was meant"
        if not reasons:
            return "it is refused for its place in the graph, which no fix of it would change"
        if all(reason.verdict is Verdict.UNKNOWN for reason in reasons):
            return "it is not known to be refused"
        nearly: dict[str, str] = {}
        others: dict[str, str] = {}

        def declined(fix: Fix, drafted: bool, why: str) -> None:
            if drafted:
                nearly.setdefault(fix.name, why)
            elif fix.ops:  # a general fix declines most nodes, for reasons that say nothing
                others.setdefault(fix.name, why)

        as_it_is = Cost.of_node(node, reasons, self._traits)
        fixes = (promote_types,) if type_clash(node) else self.fixes(node)
        if found := self.best(node, fixes, as_it_is, declined=declined):
            return found
        passes = {r.remedy: "it does not apply, or gains nothing" for r in reasons if r.remedy}
        # Where a fix came close, the conditions that the others did not meet are only noise.
        by_reason = {why: name for name, why in (passes | (nearly or others)).items()}
        whys = (f"{name}: {why}" for why, name in by_reason.items())
        return "; ".join(whys) or f"no fix turns this {node.op_type} into what the target runs"

    def speed_up(self, node: ir.Node, skip: Container[str] = ()) -> Replacement | None:
        """A replacement that only saves time, and that the target runs whole."""
        fixes = [fix for fix in self.fixes(node) if fix.saves_time and fix.name not in skip]
        best = self.best(node, fixes, Cost(undecided=1)) if fixes else None
        return best if best and best.cost.is_whole else None

    def can_legalize(self, node: ir.Node) -> bool:
        if not (reasons := objections(self._target, node)):
            return True
        # A draft has no neighbours yet, so one answer serves for all of its kind.
        place = surroundings(node) if node.graph else tuple(n.op_type for n in node.predecessors())
        key = likeness(node), tuple(reason.rule.name for reason in reasons), place
        if key not in self._legalizable or self._traits.rehearse:
            with drafting():
                found = self.repair(node)
            self._legalizable[key] = isinstance(found, Replacement) and found.cost.is_whole
        return self._legalizable[key]


def surroundings(node: ir.Node) -> tuple[tuple[str | None, str], ...]:
    """A node and its neighbours by name, which changes when one is replaced, and by operator."""
    feeders = node.predecessors()
    further = (second for first in feeders for second in first.predecessors())
    readers = (reader for reader in node.successors() if reader.graph is not None)
    return tuple((n.name, n.op_type) for n in (node, *feeders, *further, *readers))
