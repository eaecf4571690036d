"""One loaded model on which choices of fixes can be tried without running or writing it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.walk import all_nodes, only_consumer
from opcheck.core.io.prepare import prepare
from opcheck.core.passes.quantized import has_quantization, strip_quantization
from opcheck.core.plan.apply import Plan
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.estimate import estimate
from opcheck.core.plan.planner import Depth, plan
from opcheck.core.resize.sized import load_sized
from opcheck.core.results import Estimate
from opcheck.core.rewrite.draft import drafting
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Fix, attempts, qualified_op
from opcheck.core.rewrite.provenance import origin, steps_of
from opcheck.core.rewrite.steps import STRIP_QUANTIZATION
from opcheck.core.target.partitions import copied_bytes, count_partitions, hand_overs
from opcheck.core.target.protocol import Place, Placement, Target

_PLANS_KEPT = 3
_MOST_MERGED = 12

# Some nodes, and those that replace them.
SideBySide = tuple[list[ir.Node], list[ir.Node]]


def open_model(path: Path, shapes: Sequence[str] = ()) -> ir.Model:
    """The file as it is, or resized where it cannot have those sizes."""
    return load_sized(path, shapes, approximate=True, mend=False).judged


def preview(
    model: ir.Model,
    target: Target,
    choices: Choices,
    before: Placement | None = None,
    depth: Depth = Depth.WHOLE,
) -> Plan:
    """What `patch` would make. For INT8 it is close to that, since `patch` also measures ranges."""
    strips = target.traits.takes_cache and choices.allows(STRIP_QUANTIZATION, Exactness.EXACT)
    if not (strips and has_quantization(model)):
        return plan(model, target, choices, before, depth)
    editor = Editor(copy_model(model))
    strip_quantization(editor, {})

    def stripped(planned: Plan) -> Plan:
        lenient = planned.with_consent
        consent = (lambda: stripped(lenient())) if lenient else None
        return replace(planned, steps=(*editor.steps, *planned.steps), with_consent=consent)

    return stripped(plan(editor.model, target, choices, depth=depth))


@dataclass(frozen=True)
class Totals:
    """What a placement costs, in the figures that a choice of fixes moves."""

    findings: int
    partitions: int
    hand_overs: int
    transfer_bytes: int
    all_sized: bool  # if not, the bytes say little
    nodes: int
    ms: float | None  # estimated

    @classmethod
    def of(cls, placement: Placement, timed: Estimate | None) -> "Totals":
        crossings = hand_overs(placement)
        return cls(
            len(placement.reasons) + len(placement.model_reasons),
            count_partitions(placement),
            len(crossings),
            copied_bytes(crossings),
            all(crossing.bytes is not None for crossing in crossings),
            sum(place is not Place.FOLDED for place in placement.places.values()),
            timed.ms if timed else None,
        )


class Proposal:
    """A plan, with each rewritten node of the original beside what would replace it."""

    def __init__(self, original: ir.Model, planned: Plan, target: Target) -> None:
        self.plan = planned
        self.fixes = planned.fixes
        self.totals = Totals.of(
            planned.placement, estimate(planned.model, target, planned.placement)[0]
        )
        self._originals = {node.name or "": node for node in all_nodes(original.graph)}
        self._order = {node: index for index, node in enumerate(self._originals.values())}
        self._old_makers = {v.name: node for node in self._order for v in node.outputs if v.name}
        self.descendants: dict[str, list[ir.Node]] = defaultdict(list)
        self._makers: dict[str | None, ir.Node] = {}
        for node in all_nodes(planned.model.graph):
            self._makers.update((value.name, node) for value in node.outputs)
            self.descendants[origin(node)].append(node)
        self.fixes_at: dict[str, list[str]] = defaultdict(list)
        for fix in self.fixes:
            for name in fix.nodes:
                self.fixes_at[name].append(fix.name)

    def has_node(self, name: str) -> bool:
        return name in self._originals

    def changes(self, name: str) -> bool:
        now = self.descendants.get(name, ())
        return name in self.fixes_at or not now or any(map(steps_of, now))

    def side_by_side(self, name: str) -> SideBySide:
        """A node with the neighbours that were rewritten as one with it, and their replacement."""
        before = [self._originals[name]]
        while not self._became(before) and len(before) < _MOST_MERGED:
            if (heir := self._heir(before[-1])) is None or heir in before:
                break
            before.append(heir)
        for new in self._became(before):
            heirs = (self._old_makers.get(value.name or "") for value in new.outputs)
            before += [heir for heir in dict.fromkeys(heirs) if heir and heir not in before]
        after = self._became(before)
        for node in before if after else ():  # grows as it is read
            for feeder in node.predecessors():
                if feeder not in before and len(before) < _MOST_MERGED and self._absorbed(feeder):
                    before.append(feeder)
        return sorted(before, key=self._order.__getitem__), after

    def _became(self, nodes: list[ir.Node]) -> list[ir.Node]:
        ordered = sorted(nodes, key=self._order.__getitem__)
        return [new for node in ordered for new in self.descendants.get(node.name or "", ())]

    def _heir(self, node: ir.Node) -> ir.Node | None:
        """The node whose replacement does the work of one that is gone."""
        if maker := self._makers.get(node.outputs[0].name):
            return self._originals.get(origin(maker))
        reader = only_consumer(node.outputs[0])
        return reader if reader and self.changes(reader.name or "") else None

    def _absorbed(self, node: ir.Node) -> bool:
        gone = node.name not in self.descendants and node.outputs[0].name not in self._makers
        return gone and node in self._order and not is_constant(node.outputs[0])


class Previewer:
    """Keeps the last few plans, since a question and its answer ask for the same ones."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        self.model = model
        self.target = target
        self._recent: dict[Choices, Proposal] = {}

    def propose(self, choices: Choices) -> Proposal:
        found = self._recent.pop(choices, None)
        found = found or Proposal(
            self.model, preview(self.model, self.target, choices), self.target
        )
        self._recent = dict([*self._recent.items(), (choices, found)][-_PLANS_KEPT:])
        return found


@drafting()
def worked_example(fix: Fix) -> SideBySide | None:
    """The fix's first example, before and after it."""
    text = fix.examples[0].strip()
    header, _, graph = text.partition(">") if text.startswith("<") else ("", "", text)
    header = header or '<ir_version: 8, opset_import: ["" : 17]'
    name = "example " if graph.lstrip().startswith("(") else ""
    original = prepare(ir.from_onnx_text(f"{header}>\n{name}{graph}"))
    editor = Editor(original.clone(), float16=True)
    for node in reversed(editor.model.graph):
        if fix.ops and qualified_op(node) not in fix.ops:
            continue
        for attempt in attempts(fix, node, editor.model.opset_imports, True):
            editor.replace(node, attempt.draft, attempt.outputs, attempt.step)
            editor.tidy()
            return list(original.graph), list(editor.model.graph)
    return None
