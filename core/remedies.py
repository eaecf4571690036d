"""Name the fix for each finding, and count those that only save time, without applying any."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.legalize import Legalizer, likeness
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.steps import CONVERT_OPSET
from opcheck.core.target import Place, Placement, Reason, Target


@dataclass(frozen=True)
class Remedy:
    name: str | None = None
    exactness: Exactness | None = None
    added_nodes: int | None = None


class Remedies:
    def __init__(self, model: ir.Model, target: Target) -> None:
        opsets = model.opset_imports
        self._safe = Legalizer(target, opsets, lambda _, e: e is not Exactness.APPROXIMATE)
        self._any = Legalizer(target, opsets, lambda _, e: True)
        self._found: dict[Hashable, Remedy] = {}

    def for_model(self, reason: Reason) -> Remedy:
        return Remedy(reason.remedy or (CONVERT_OPSET if reason.opset else None))

    def for_node(self, node: ir.Node, reasons: Sequence[Reason]) -> Remedy:
        # What feeds a node decides its proven range and the patterns that end at it.
        feeder = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
        key = likeness(node), feeder and feeder.op_type, tuple(r.rule.name for r in reasons)
        if key not in self._found:
            self._found[key] = self._search(node, reasons)
        return self._found[key]

    def _search(self, node: ir.Node, reasons: Sequence[Reason]) -> Remedy:
        if all(reason.opset for reason in reasons):
            return Remedy(CONVERT_OPSET)
        by_pass = reasons[0].remedy if all(reason.remedy for reason in reasons) else None
        found = self._safe.repair(node) or (None if by_pass else self._any.repair(node))
        if found is None:
            return Remedy(by_pass)
        found.discard()
        return Remedy(found.attempt.step.name, found.exactness, found.cost.nodes - 1)

    def time_savers(self, placement: Placement) -> Counter[str]:
        """How often each fix that `--faster` adds would apply."""
        counts: Counter[str] = Counter()
        for node, place in placement.places.items():
            if place is Place.DEVICE and (found := self._safe.speed_up(node)):
                found.discard()
                counts[found.attempt.step.name] += 1
        return counts
