"""Ask the installed runtime about a file. Where it contradicts the rules, it wins."""

import bisect
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.cut import cut_at
from opcheck.core.graph.values import static_shape
from opcheck.core.graph.walk import all_nodes, is_op, operands
from opcheck.core.graph.work import work_of
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.samples import Inputs
from opcheck.core.results import Alarm
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.run import jobs
from opcheck.core.run.child import RunFailed
from opcheck.core.run.messages import without_internals
from opcheck.core.run.runner import Runner
from opcheck.core.run.runs import Feeds
from opcheck.core.target.invalid import RUNTIME_REFUSAL
from opcheck.core.target.protocol import Place, Placement, Reason, Rule, Target, Verdict, judge
from opcheck.core.target.several import all_of, members_of

# A model with nothing to fix is run unasked only if that is quick.
_MOST_MACS, _MOST_BYTES = 10**11, 2**31
_NAMED = re.compile(r"Node \((.+?)\) Op \(|Name:'(.+?)' Status|node with name '(.+?)'|Node:(\S+)")
_LONGEST_MESSAGE = 400

_Key = tuple[str | None, str]


def _key(node: ir.Node) -> _Key:
    return node.name, node.op_type


@dataclass(frozen=True)
class _Answer:
    """What the runtime adds to the rules, or takes from them."""

    refusal: Reason | None = None
    refused: _Key | None = None  # None: the refusal is of the whole model
    excused: frozenset[_Key] = frozenset()
    notes: tuple[str, ...] = ()


class _Corrected:
    """A target's rules, as the runtime has corrected them for one model and its rewrites."""

    def __init__(self, rules: Target, answer: _Answer) -> None:
        self._rules, self._answer = rules, answer
        self.name, self.version, self.title = rules.name, rules.version, rules.title
        self.fallback, self.traits = rules.fallback, rules.traits
        self.basis = f"{rules.basis}, and the installed runtime's answer for this file"

    @property
    def rules(self) -> Sequence[Rule]:
        return self._rules.rules

    def describe_op(self, op: str) -> list[str]:
        return self._rules.describe_op(op)

    def folds(self, node: ir.Node) -> bool:
        return _key(node) != self._answer.refused and self._rules.folds(node)

    def check_node(self, node: ir.Node) -> Iterable[Reason]:
        reasons = self._rules.check_node(node)
        if _key(node) in self._answer.excused:
            return [reason for reason in reasons if not _bars_loading(reason)]
        if self._answer.refusal and _key(node) == self._answer.refused:
            return [self._answer.refusal, *reasons]
        return reasons

    def review(self, model: ir.Model, placement: Placement) -> None:
        self._rules.review(model, placement)
        placement.notes += self._answer.notes
        if self._answer.refusal and self._answer.refused is None:
            placement.model_reasons.append(self._answer.refusal)
        for node in [node for node in placement.reasons if _key(node) in self._answer.excused]:
            if all(map(_bars_loading, placement.reasons[node])):
                placement.excuse(node, Place.DEVICE)


class InstalledRuntime:
    """The runtime here, as a second opinion. `installed` has its rules."""

    def __init__(self, runner: Runner, installed: Target, inputs: Inputs) -> None:
        self._runner, self._installed, self._inputs = runner, installed, inputs
        self._contradicted = False

    def corrected(self, target: Target, model: ir.Model, file: Path) -> Target:
        """The target as it holds for `model`, which was prepared from `file`."""
        members, here = members_of(target), self._installed.title
        if any(member.title == here for member in members):
            answer = self._ask(model, file)
            members = tuple(_Corrected(m, answer) if m.title == here else m for m in members)
        else:
            answer = self._ask_for_another(target, model, file)
            members = tuple(_Corrected(member, answer) for member in members)
        self._contradicted |= answer != _Answer()
        return target if answer == _Answer() else all_of(members)

    def of_result(self, target: Target, model: ir.Model, file: Path) -> Target:
        """For a patched file. For another target, it is loaded only if the original failed."""
        is_here = any(member.title == self._installed.title for member in members_of(target))
        return self.corrected(target, model, file) if is_here or self._contradicted else target

    def _ask_for_another(self, target: Target, model: ir.Model, file: Path) -> _Answer:
        """Before a file is called sound: what no rule of this runtime explains may be broken."""
        own = judge(model, target)
        if own.reasons or own.model_reasons or _fails_to_load(judge(model, self._installed)):
            return _Answer()
        message = self._failure(file)
        if not (message and (node := _named_in(message, model) or self._first_refused(model))):
            return _Answer()
        text = (
            f"{self._refusing('load it', message)}. That is at {node.name}, and may hold here too"
        )
        return _Answer(Reason(RUNTIME_REFUSAL, text, Verdict.UNKNOWN))

    def _ask(self, model: ir.Model, file: Path) -> _Answer:
        placement = judge(model, self._installed)
        if message := self._failure(file):
            if _fails_to_load(placement):
                return _Answer()
            node = _named_in(message, model) or self._first_refused(model)
            return self._against(node, "load it", message)
        doubted = [n for n, rs in placement.reasons.items() if any(map(_bars_loading, rs))]
        if not doubted and (placement.reasons or placement.model_reasons):
            return _Answer()  # it is known not to run as it is
        if (feeds := self._feeds(model)) is None:
            return _Answer()
        message = self._failure(file, feeds)
        if not doubted:
            return self._of_failed_run(model, feeds, message) if message else _Answer()
        if message:
            return _Answer()
        note = (
            f"The rules refuse {doubted[0].name} ({placement.reasons[doubted[0]][0].text}), but "
            "the installed runtime loads and runs this file at its default optimization level."
        )
        return _Answer(excused=frozenset(map(_key, doubted)), notes=(note,))

    def _of_failed_run(self, model: ir.Model, feeds: Feeds, message: str) -> _Answer:
        node = _named_in(message, model) or self._first_refused(model, feeds)
        if self._inputs is not None or (node and _fails_on_any_data(node)):
            return self._against(node, "run it", message)
        doubt = "The inputs were generated, and may be at fault: pass real ones with --inputs."
        return _Answer(notes=(Alarm(f"{self._refusing('run it', message)}. {doubt}"),))

    def _against(self, node: ir.Node | None, verb: str, message: str) -> _Answer:
        reason = Reason(RUNTIME_REFUSAL, self._refusing(verb, message), Verdict.FAILS)
        return _Answer(reason, _key(node) if node else None)

    def _refusing(self, verb: str, message: str) -> str:
        said = " ".join(without_internals(message).split())[:_LONGEST_MESSAGE].rstrip(".")
        return f"ONNX Runtime {self._installed.version} does not {verb}: {said}"

    def _feeds(self, model: ir.Model) -> Feeds | None:
        if self._inputs is None:
            work = work_of(model.graph)
            if work and (work.macs > _MOST_MACS or work.moved_bytes > _MOST_BYTES):
                return None
            if work is None or any(is_op(node, "Loop") for node in all_nodes(model.graph)):
                return None  # sizes would be guesses, and a loop may never end on them
        try:
            return make_feeds(model, self._inputs)
        except InputError:
            return None

    def _failure(self, file: Path, feeds: Feeds | None = None) -> str | None:
        try:
            return self._runner.child.call(jobs.failure_of, file, feeds)
        except RunFailed as failure:
            return str(failure)

    def _first_refused(self, model: ir.Model, feeds: Feeds | None = None) -> ir.Node | None:
        """For a message that names no node. In a copy all have names; else it is cut shorter."""
        if node := _named_in(self._failure(self._runner.scratch.write(model), feeds), model):
            return node
        nodes = list(model.graph)

        def is_refused(index: int) -> bool:
            part = copy_model(model)
            made = [v for node in list(part.graph)[: index + 1] for v in node.outputs if v.name]
            cut_at(part.graph, made, keep_inputs=True)
            return self._failure(self._runner.scratch.write(part), feeds) is not None

        first = bisect.bisect_left(range(len(nodes)), True, key=is_refused)
        return nodes[first] if first < len(nodes) else None


def _bars_loading(reason: Reason) -> bool:
    return not (reason.rule.loads or reason.rule.miscomputes)


def _fails_to_load(placement: Placement) -> bool:
    groups = (placement.model_reasons, *placement.reasons.values())
    return any(_bars_loading(reason) for reasons in groups for reason in reasons)


def _named_in(message: str | None, model: ir.Model) -> ir.Node | None:
    names = {name for found in _NAMED.findall(message or "") for name in found if name}
    return next((node for node in all_nodes(model.graph) if node.name in names), None)


def _fails_on_any_data(node: ir.Node) -> bool:
    """No value that it is given is an index, a count or a size."""
    is_list = is_op(node, "Dropout", "NonMaxSuppression", "OneHot", "Range", "Resize", "Upsample")
    return all(
        value.dtype
        and value.dtype.is_floating_point()
        and (shape := static_shape(value)) is not None
        and (len(shape) > 1 or not is_list)
        for value in operands(node)
        if not is_constant(value)
    )
