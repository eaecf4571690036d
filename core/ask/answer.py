"""What a runtime said of one file, and how that corrects a target's verdicts."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from opcheck.core.ask.symptoms import Symptom
from opcheck.core.results import Finding, Report
from opcheck.core.rewrite.exactness import weakest
from opcheck.core.target import invalid
from opcheck.core.target.protocol import Place, Placement, Reason, Rule, Target, Verdict
from opcheck.core.target.several import all_of, members_of

if TYPE_CHECKING:
    from opcheck.core.ask.diagnosis import Fault

_NO_CURE = "the runtime still fails after each rewrite that opcheck has for these nodes"
_NO_PLACE = "no part of the model shows it alone"
_RULES = (invalid.RUNTIME_REFUSAL.name, invalid.OPTIMIZER_FAULT.name)

# A node's name and operator. For the whole model, None.
_Key = tuple[str | None, str] | None


@dataclass(frozen=True)
class Answer:
    """What the runtime adds to the rules, or takes from them."""

    rules: Target  # those of the runtime that was asked
    did: str = ""  # what it did with the file, if it was asked as a target
    symptom: Symptom | None = None
    faults: tuple[Fault, ...] = ()  # those that no rule explains
    excused: frozenset[tuple[_Key, Rule]] = frozenset()
    notes: tuple[str, ...] = ()
    has_loaded: bool = False
    runs: int = 0  # the inputs on which it gave the right values
    is_second_opinion: bool = False  # it is no target, and its faults may hold on those too
    own: Placement | None = None  # by its rules alone

    @property
    def placement(self) -> Placement | None:
        """The corrected target's, if it takes no new judgement."""
        return None if self.faults or self.excused or self.notes else self.own

    def on_its_release(self) -> str:
        """A note on a file in which the runtime of `--python` has shown no fault."""
        runtime = f"ONNX Runtime {self.rules.version}, of --python,"
        if not self.runs:
            return f"{runtime} {'only loaded' if self.did else 'was not given'} the file."
        inputs = f"{self.runs} input{'s' * (self.runs > 1)}"
        return f"{runtime} ran the file on {inputs}, and gave the same values."

    def excusing(self, placement: Placement, reasons: Collection[Reason], note: str) -> Answer:
        groups = [(None, placement.model_reasons), *placement.reasons.items()]
        excused = ((_key(n), r.rule) for n, own in groups for r in own if r in reasons)
        return replace(self, excused=frozenset(excused), notes=(*self.notes, note))

    def corrected(self, target: Target) -> Target:
        """The target as it holds for this model and its rewrites."""
        if not (self.did or self.faults or self.notes):
            return target
        return all_of(
            [
                _Corrected(member, self) if self._is_about(member.title) else member
                for member in members_of(target)
            ]
        )

    def reported(self, report: Report) -> Report:
        """With the cures, which come after planning, so that the planner knows nothing of them."""
        faults = {fault.node: fault for fault in reversed(self.faults)}

        def cured(finding: Finding) -> Finding:
            fault = faults.get(None if self.is_second_opinion else finding.node)
            if finding.rule not in _RULES or fault is None:
                return finding
            steps = fault.cure
            return replace(
                finding,
                fix=steps[0].name if steps else None,
                exactness=weakest(*(step.exactness for step in steps)) if steps else None,
                added_nodes=sum(step.added_nodes for step in steps) if steps else None,
                why_no_fix=None if steps else _NO_CURE if fault.culprits else _NO_PLACE,
            )

        return replace(report, findings=tuple(map(cured, report.findings)))

    def reason_for(self, fault: Fault) -> Reason:
        text = f"ONNX Runtime {self.rules.version} {fault.symptom}"
        if self.is_second_opinion:
            text += f". That is at {fault.node}, and may hold here too"
            return Reason(invalid.RUNTIME_REFUSAL, text, Verdict.UNKNOWN)
        if not fault.is_sure:
            text += ". That is so on every generated input; `patch --inputs` tries real ones"
            return Reason(invalid.RUNTIME_REFUSAL, text, Verdict.UNKNOWN, culprits=fault.culprits)
        if fault.setting:  # the cause and the way round it come first, where a screen cuts the text
            text = (
                f"{fault.setting.culprit} breaks {fault.where}, and the session option "
                f"{fault.setting.option} avoids that. {text}"
            )
        elif fault.culprits[1:]:
            text += f". It takes {fault.where}"
        rule = invalid.OPTIMIZER_FAULT if fault.setting else invalid.RUNTIME_REFUSAL
        option = fault.setting.option if fault.setting else None
        return Reason(rule, text, Verdict.FAILS, culprits=fault.culprits, session_option=option)

    def _is_about(self, title: str) -> bool:
        return self.is_second_opinion or title == self.rules.title


class _Corrected:
    """A target's rules, as the runtime has corrected them for one model and its rewrites."""

    def __init__(self, rules: Target, answer: Answer) -> None:
        self._rules, self._answer = rules, answer
        self.name, self.version, self.title = rules.name, rules.version, rules.title
        self.fallback, self.traits, self.basis = rules.fallback, rules.traits, rules.basis
        if answer.did:
            self.basis = f"asked of the runtime, {answer.did}, and otherwise {rules.basis}"

    @property
    def rules(self) -> Sequence[Rule]:
        return self._rules.rules

    def describe_op(self, op: str) -> list[str]:
        return self._rules.describe_op(op)

    def folds(self, node: ir.Node) -> bool:
        return self._rules.folds(node)

    def check_node(self, node: ir.Node) -> Iterable[Reason]:
        return self._upheld(node, self._rules.check_node(node))

    def review(self, model: ir.Model, placement: Placement) -> None:
        """A fault is no objection to a node alone, so the planner tries no fix on trust."""
        self._rules.review(model, placement)
        answer = self._answer
        placement.notes += answer.notes
        placement.model_reasons[:] = self._upheld(None, placement.model_reasons)
        for node in [n for n, own in placement.reasons.items() if not self._upheld(n, own)]:
            placement.excuse(node, Place.DEVICE)
        nodes = {node.name: node for node in placement.places} if answer.faults else {}
        for fault in answer.faults:
            if fault.node is None or answer.is_second_opinion:
                placement.model_reasons.append(answer.reason_for(fault))
            elif fault.node in nodes:
                placement.refuse(nodes[fault.node], answer.reason_for(fault))

    def _upheld(self, node: ir.Node | None, reasons: Iterable[Reason]) -> list[Reason]:
        return [each for each in reasons if (_key(node), each.rule) not in self._answer.excused]


def _key(node: ir.Node | None) -> _Key:
    return None if node is None else (node.name, node.op_type)


def reasons_in(placement: Placement) -> list[Reason]:
    return [*placement.model_reasons, *(r for own in placement.reasons.values() for r in own)]


def bars_loading(reason: Reason) -> bool:
    return not (reason.rule.loads or reason.rule.miscomputes)


def is_disproved_by_loading(reason: Reason) -> bool:
    """Whether a load disproves it. Shapes that clash may pass with a warning, and fail later."""
    return reason.rule not in invalid.RULES or reason.rule.name == "duplicate-name"
