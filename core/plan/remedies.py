"""Read from a plan which fix settles each finding, or why none does."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from opcheck.core.io.record import patches_of
from opcheck.core.plan.apply import Plan
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.legalize import Legalizer
from opcheck.core.plan.planner import COSTS_TIME, MOST_SETTLED, Depth, plan
from opcheck.core.plan.preview import preview
from opcheck.core.rewrite.draft import drafting
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness, weakest
from opcheck.core.rewrite.provenance import Step, ancestor, steps_of
from opcheck.core.rewrite.steps import BIND_SHAPES, CONVERT_OPSET, CONVERT_TO_FLOAT16, needs_consent
from opcheck.core.target.protocol import Place, Placement, Reason, Target, Verdict, judge

SCATTERS = "a repair would only scatter small pieces over the model"
SAVES_NO_COPY = "a repair would save no copy"
DO_NOT_PAY = (SCATTERS, SAVES_NO_COPY, COSTS_TIME)
NEEDS_SIZES = "whether a repair pays depends on the sizes, which --shape gives"
NEEDS_PATCH = "in so large a model, only `patch` works out whether a repair pays"
# A plan takes longer than the rest of a scan. These are the most nodes for which one is made.
_MOST_PLANNED, _MOST_PLANNED_UNSIZED = 5000, 200


@dataclass(frozen=True)
class Remedy:
    name: str | None = None
    exactness: Exactness | None = None
    added_nodes: int | None = None
    why_not: str | None = None


class Remedies:
    """What `patch` would do about each finding, and with consent about those that it leaves."""

    def __init__(
        self,
        model: ir.Model,
        target: Target,
        before: Placement,
        planned: Plan | None,
        choices: Choices,
    ) -> None:
        self._with_consent: Callable[[], _PlanOutcome] | None = None
        self.to_opset = None
        self.planned: Plan | None = None  # unless an outline had to do
        if not (planned or before.reasons or before.model_reasons):
            planned = Plan(model, (), before)  # there is nothing to name a fix for
        unsized = any(reason.remedy == BIND_SHAPES for reason in before.model_reasons)
        if planned is None and _outline_will_do(model, target, before, unsized):
            outlined = plan(model, target, choices, before, Depth.OUTLINE)
            left_open = NEEDS_SIZES if unsized else NEEDS_PATCH
            self._outcome = _PlanOutcome(before, outlined, target, left_open)
            return
        depth = Depth.FIRST_CUT if len(before.places) > MOST_SETTLED else Depth.WHOLE
        planned = planned or preview(model, target, choices, before, depth)
        self.planned, self._outcome = planned, _PlanOutcome(before, planned, target)
        if (opset := planned.model.opset_imports.get("")) != model.opset_imports.get(""):
            self.to_opset = opset
        # What is worth an approximation can be told only once the sizes are given.
        if planned.with_consent and not unsized:
            lenient = planned.with_consent
            self._with_consent = cache(lambda: _PlanOutcome(before, lenient(), target))

    def of(self, node: ir.Node | None, reasons: Sequence[Reason]) -> Remedy:
        remedy = self._outcome.remedy(node, reasons)
        if remedy.name or self._with_consent is None:
            return remedy
        other = self._with_consent().remedy(node, reasons)
        if other.name and not needs_consent(other.name, other.exactness):
            return Remedy(why_not=f"{other.name} helps only together with an approximate fix")
        return other if other.name else remedy


def _outline_will_do(model: ir.Model, target: Target, before: Placement, unsized: bool) -> bool:
    """The sizes will change the plan anyway, or else no finding calls for a whole-model step."""
    if len(before.places) <= (_MOST_PLANNED_UNSIZED if unsized else _MOST_PLANNED):
        return False
    is_broken = any(reason.verdict is Verdict.FAILS for reason in before.model_reasons)
    if is_broken or patches_of(model) or target.traits.rehearse:
        return False
    return unsized or not any(r.remedy or r.opset for rs in before.reasons.values() for r in rs)


class _PlanOutcome:
    """One plan, seen from the nodes of the original model."""

    def __init__(
        self, before: Placement, planned: Plan, target: Target, left_open: str = ""
    ) -> None:
        """`left_open` is what an outline says where only a whole plan can tell."""
        self._before, self._obstacles, self._left_open = before, planned.obstacles, left_open
        self._after, steps, self._passes = planned.placement, planned.steps, target.traits.passes
        if target.traits.standalone and self._after.reasons and not left_open:
            from opcheck.core.passes.edges import without_edge_reshapes  # few scans need it

            final = without_edge_reshapes(Editor(planned.model), target.traits.max_axis)
            self._after, steps = judge(final.model, target), (*steps, *final.steps)
        self._applied = {step.name: step for step in steps}
        self._steps_at: dict[str | None, list[Step]] = defaultdict(list)
        for step in steps:
            self._steps_at[step.node].append(step)
        self._heirs: dict[str | None, list[ir.Node]] = defaultdict(list)
        for node in self._after.places if before.reasons else ():
            self._heirs[ancestor(node)].append(node)
        self._nearest = self._nearest_steps() if steps else {}

    def remedy(self, node: ir.Node | None, reasons: Sequence[Reason]) -> Remedy:
        if node is None:
            return self._of_model(reasons[0])
        left = [heir for heir in self._heirs[node.name] if heir in self._after.reasons]
        runs_now = all(self._after.places[heir] is not Place.FAILS for heir in left)
        if left and not (runs_now and reasons[0].verdict is Verdict.FAILS):
            return Remedy(why_not=self._why_left(left[0]))
        if own := self._steps_at.get(node.name):
            hinted = {reason.remedy for reason in reasons}
            first = next((step for step in own if step.name in hinted), own[0])
            if first.name in self._passes:  # it may have needed a fix that needs consent
                first = next((s for s in own if s.exactness is Exactness.APPROXIMATE), first)
            exactness = weakest(*(step.exactness for step in own))
            return Remedy(first.name, exactness, sum(step.added_nodes for step in own))
        inherited = (step for heir in self._heirs[node.name] for step in steps_of(heir)[-1:])
        step = self._hinted(reasons) or next(inherited, None) or self._nearest.get(node)
        step = step or next(iter(self._applied.values()))
        return Remedy(step.name, step.exactness)

    def _of_model(self, reason: Reason) -> Remedy:
        if reason.remedy == BIND_SHAPES:  # it waits for the user's sizes
            return Remedy(BIND_SHAPES, Exactness.EXACT)
        if reason.remedy == CONVERT_TO_FLOAT16:  # it comes after the plan
            return Remedy(CONVERT_TO_FLOAT16, Exactness.APPROXIMATE)
        if reason not in self._after.model_reasons and (step := self._hinted([reason])):
            return Remedy(step.name, step.exactness)
        if all(other.rule != reason.rule for other in self._after.model_reasons):
            return Remedy(why_not="it needs none of its own, and goes with the other fixes")
        why = self._stopped([reason]) or self._left_open
        return Remedy(why_not=why or "no fix changes this in a model")

    def _hinted(self, reasons: Iterable[Reason]) -> Step | None:
        names = (name for r in reasons for name in (r.remedy, r.opset and CONVERT_OPSET))
        return next((self._applied[n] for n in names if n and n in self._applied), None)

    def _stopped(self, reasons: Iterable[Reason]) -> str | None:
        """Why the whole-model step that a reason points to was not taken."""
        for reason in reasons:
            if why := self._obstacles.opsets.get(reason.opset or 0):
                return f"the model {why}"
            if why := self._obstacles.steps.get(reason.remedy or ""):
                return why
        return None

    def _why_left(self, node: ir.Node) -> str:
        if node in self._after.leave_alone:
            return SCATTERS
        why = self._stopped(self._after.reasons[node]) or self._obstacles.nodes.get(node.name or "")
        return why or self._left_open or SAVES_NO_COPY

    def _nearest_steps(self) -> dict[ir.Node, Step]:
        """For nodes that a neighbour's fix absorbs or frees: a reader's, else a feeder's."""
        nodes = list(self._before.places)
        nearest = {n: steps[0] for n in nodes if (steps := self._steps_at.get(n.name))}
        for order, beside in ((nodes[::-1], ir.Node.successors), (nodes, ir.Node.predecessors)):
            for node in (n for n in order if n in self._before.reasons and n not in nearest):
                if step := next((nearest[n] for n in beside(node) if n in nearest), None):
                    nearest[node] = step
        return nearest


def time_savers(
    model: ir.Model, target: Target, placement: Placement, choices: Choices
) -> dict[str, str]:
    """Each fix that `--faster` would add, with the first node that it applies to."""
    legalizer = Legalizer(target, model.opset_imports, choices.allows)
    first: dict[str, str] = {}
    running = [node for node, place in placement.places.items() if place is Place.DEVICE]
    kinds = {(node.domain, node.op_type): node for node in running}
    ops = {op for op, node in kinds.items() if any(f.saves_time for f in legalizer.fixes(node))}
    for node in (node for node in running if (node.domain, node.op_type) in ops):
        with drafting():
            if found := legalizer.speed_up(node, skip=first):
                first[found.attempt.step.name] = node.name or ""
    return first
