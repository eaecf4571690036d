"""Ask the installed ONNX Runtime about a file. Where it contradicts the rules, it wins."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import onnx_ir as ir

from opcheck.core.ask.answer import Answer, bars_loading, is_disproved_by_loading, reasons_in
from opcheck.core.ask.symptoms import NO_OPTIMIZER, Examiner, OnTheCpu, Stage, Symptom
from opcheck.core.ask.workload import Effort, inputs_to_try, is_safe_to_load
from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.values import static_shape
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.graph.work import has_free_inputs
from opcheck.core.io.binary import read_binary
from opcheck.core.io.samples import Inputs
from opcheck.core.io.text import is_text_name, read_text
from opcheck.core.io.weights import data_files
from opcheck.core.plan.choices import Choices
from opcheck.core.results import Alarm, Detail, Verification
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.run.runner import Runner
from opcheck.core.run.runs import Feeds
from opcheck.core.target.protocol import Placement, Target, Verdict, judge, miscomputed_nodes
from opcheck.core.target.several import members_of

_RUNTIME, _ONLY_THE_RUNTIME = "onnxruntime", re.compile(r"onnxruntime \S+")
_READ_WHOLE = 2**22  # the bytes of a file that is not worth hollowing out


@runtime_checkable
class Askable(Protocol):
    """A target that may be the very ONNX Runtime of an environment on this machine."""

    @property
    def is_here(self) -> bool: ...

    @property
    def python(self) -> Path | None:
        """That environment's, unless it is opcheck's own."""


def asked_member(target: Target) -> Target | None:
    return next((m for m in members_of(target) if isinstance(m, Askable) and m.is_here), None)


def python_of(target: Target) -> Path | None:
    member = asked_member(target)
    return member.python if isinstance(member, Askable) else None


@dataclass(frozen=True)
class InstalledRuntime:
    """The runtime of one of the targets. If none is here, opcheck's own gives a second opinion."""

    runner: Runner
    target: Target
    installed: Target  # the rules of opcheck's own runtime, which is the reference
    choices: Choices
    inputs: Inputs

    @property
    def member(self) -> Target | None:
        return asked_member(self.target)

    @property
    def is_foreign(self) -> bool:
        return python_of(self.target) is not None

    @property
    def rules(self) -> Target:
        return self.member or self.installed

    @property
    def _execute(self) -> OnTheCpu:
        return OnTheCpu(self.runner.shipped, scratch=self.runner.folder)

    def ask(
        self, model: ir.Model, file: Path, effort: Effort, has_own_inputs: bool = True
    ) -> Answer:
        """`model` was prepared from `file`. The user's inputs may be for a changed one."""
        asked = self if has_own_inputs else replace(self, inputs=None)
        return asked.begin(model, file, effort)()

    def begin(self, model: ir.Model, file: Path, effort: Effort) -> Callable[[], Answer]:
        """The runtime loads the file while the caller goes on. The function gives its answer."""
        if not is_safe_to_load(model):
            note = "ONNX Runtime was not asked, since its constants would fill the memory."
            return lambda: Answer(self.rules, notes=(Detail(note),) * bool(self.member))
        loading = self._begin_load(model, file, self._execute)

        def answer() -> Answer:
            if self.member is None:
                return self._for_another(model, loading(), effort)
            placement = judge(model, self.rules)
            return replace(self._answer(model, file, effort, placement, loading()), own=placement)

        return answer

    def naming_truly(self, found: Verification, model: ir.Model, file: Path) -> Verification:
        """The reference may have run a mended copy of a file that its runtime does not load."""
        name = found.reference or ""
        if _RUNTIME not in name:
            return found
        plain = OnTheCpu(self.runner.child, NO_OPTIMIZER)
        if not is_safe_to_load(model) or not self._begin_load(model, file, plain)():
            return found
        if _ONLY_THE_RUNTIME.match(name):
            return replace(found, reference="the original as opcheck reads it")
        return replace(found, reference=name.partition(", else")[0] + ", the rest run one by one")

    def cure(self, editor: Editor) -> None:
        """Rewrite whatever the runtime gets wrong in a model that the rules accept."""
        from opcheck.core.ask.diagnosis import Doctor

        if not _fails(judge(editor.model, self.rules, is_trial=True)):
            examiner, inputs = self._examiner(editor.model), self._feeds(editor.model, Effort.ALL)
            if found := examiner.first_symptom(editor.model, inputs):
                list(Doctor(examiner, self.rules, self.choices).cure(editor, inputs, found))

    def has_fault(self, model: ir.Model) -> bool:
        inputs = self._feeds(model, Effort.ALL)
        return self._examiner(model).first_symptom(model, inputs) is not None

    def _begin_load(
        self, model: ir.Model, file: Path, execute: OnTheCpu
    ) -> Callable[[], Symptom | None]:
        """Large weights stay in the file, where the runtime reads only those that it rewrites."""
        size, folder = file.stat().st_size, file.parent
        source: str | bytes = str(file.absolute())
        is_hollow = size > _READ_WHOLE and not (is_text_name(file) or data_files(model))
        if is_text_name(file):
            source = read_text(file).SerializeToString()
        elif is_hollow:
            with (real := file.resolve()).open("rb") as stream:
                source = read_binary(stream, size, file, real.name).SerializeToString()
            folder = real.parent
        waited = execute.begin(source, folder, None)

        def symptom() -> Symptom | None:
            outcome = waited()
            if is_hollow and isinstance(outcome, Symptom) and not outcome.hung:
                outcome = execute(model, file, None)  # the hollow form may be what it minds
            return outcome if isinstance(outcome, Symptom) else None

        return symptom

    def _answer(
        self,
        model: ir.Model,
        file: Path,
        effort: Effort,
        placement: Placement,
        refusal: Symptom | None,
    ) -> Answer:
        doubted = [reason for reason in reasons_in(placement) if bars_loading(reason)]
        if refusal and refusal.hung:
            return Answer(self.rules, notes=(f"This verdict is predicted: {refusal.said}.",))
        if refusal:
            answer = Answer(self.rules, "which does not load it", refusal)
            return answer if doubted else self._diagnosed(answer, model, None, effort)
        inputs = self._feeds(model, max(effort, Effort.USUAL) if doubted else effort)
        own_file = None if is_text_name(file) else file
        found = self._examiner(model).first_symptom(model, inputs, own_file) if inputs else None
        symptom, feeds = found or (None, None)
        has_run = bool(inputs) and not found
        did, runs = "which loaded it" + " and ran it" * has_run, len(inputs) * has_run
        answer = Answer(self.rules, did, symptom, has_loaded=True, runs=runs)
        if disproved := [
            r for r in doubted if has_run or (not found and is_disproved_by_loading(r))
        ]:
            does = "loads and runs" if has_run else "loads"
            note = (
                f"The rules refuse it ({disproved[0].text}), but the installed runtime {does} "
                "this file at its default optimization level."
            )
            answer = answer.excusing(placement, disproved, note)
        if symptom is None or _fails(placement):  # then the rules have said why
            return answer
        diagnosed = self._diagnosed(answer, model, feeds, effort)
        if symptom.stage is not Stage.RUN or self._is_its_own_fault(model, feeds, diagnosed):
            return diagnosed
        from opcheck.core.ask.diagnosis import fails_whatever_it_gets

        if fails_whatever_it_gets(self._examiner(model), model, inputs):
            return replace(diagnosed, faults=(replace(diagnosed.faults[0], is_sure=False),))
        doubt = "The inputs were generated, and may be at fault; `patch --inputs` tries real ones."
        kind = Detail if has_free_inputs(model.graph) and effort is Effort.GLANCE else Alarm
        note = kind(f"ONNX Runtime {self.rules.version} {symptom}. {doubt}")
        return replace(answer, symptom=None, notes=(note,))

    def _diagnosed(
        self, answer: Answer, model: ir.Model, feeds: Feeds | None, effort: Effort
    ) -> Answer:
        """A copy is cured, so that the fix which a finding names is known to work."""
        from opcheck.core.ask.diagnosis import Doctor  # few models need it

        assert answer.symptom is not None
        doctor = Doctor(self._examiner(model), self.rules, self.choices)
        inputs = self._feeds(model, effort) or [*filter(None, [feeds])]
        faults = doctor.cure(Editor(copy_model(model)), inputs, (answer.symptom, feeds))
        return replace(answer, faults=tuple(faults))

    def _is_its_own_fault(self, model: ir.Model, feeds: Feeds | None, answer: Answer) -> bool:
        """Whether a failed run cannot be put down to inputs that were made up."""
        fault = answer.faults[0]
        if self.inputs is not None or fault.setting:
            return True
        node = next((node for node in model.graph if node.name == fault.node), None)
        if node and _fails_on_any_data(node):
            return True
        plain = OnTheCpu(self.runner.child, NO_OPTIMIZER)
        path = self.runner.scratch.write(model)
        return self.is_foreign and not isinstance(plain(model, path, feeds), Symptom)

    def _for_another(self, model: ir.Model, refusal: Symptom | None, effort: Effort) -> Answer:
        """Before a file is called sound: what no rule of this runtime explains may be broken."""
        silent = Answer(self.rules, has_loaded=not refusal)
        is_akin = any(member.name == self.installed.name for member in members_of(self.target))
        if not refusal:
            return self._of_its_optimizer(silent, model, effort) if is_akin else silent
        if any(map(bars_loading, reasons_in(judge(model, self.rules)))):
            return silent
        if reasons_in(judge(model, self.target)):
            return silent
        answer = self._diagnosed(replace(silent, symptom=refusal), model, None, Effort.LOAD)
        fault = answer.faults[0]
        if (fault.setting and not is_akin) or not fault.node:  # another runtime, another optimizer
            return silent
        return replace(answer, faults=(fault,), is_second_opinion=True)

    def _of_its_optimizer(self, silent: Answer, model: ir.Model, effort: Effort) -> Answer:
        """Most faults that no rule lists are old, so another release is likely to share them."""
        inputs = self._feeds(model, effort)
        found = self._examiner(model).first_symptom(model, inputs) if inputs else None
        if not found or _fails(judge(model, self.rules)):
            return silent
        answer = self._diagnosed(replace(silent, symptom=found[0]), model, found[1], effort)
        fault = answer.faults[0]
        return replace(answer, faults=(fault,), is_second_opinion=True) if fault.setting else silent

    def _examiner(self, model: ir.Model) -> Examiner:
        return Examiner(self.runner, self._execute, miscomputed_nodes(model, self.installed))

    def _feeds(self, model: ir.Model, effort: Effort) -> Sequence[Feeds]:
        return inputs_to_try(model, self.inputs, effort, self.is_foreign)


def _fails(placement: Placement) -> bool:
    return any(reason.verdict is Verdict.FAILS for reason in reasons_in(placement))


def _fails_on_any_data(node: ir.Node) -> bool:
    """No value that it is given is an index, a count or a size."""
    from opcheck.core.ask.diagnosis import reads_floats_as_labels

    is_list = is_op(node, "Dropout", "NonMaxSuppression", "OneHot", "Range", "Resize", "Upsample")
    return not reads_floats_as_labels(node) and all(
        value.dtype
        and value.dtype.is_floating_point()
        and (shape := static_shape(value)) is not None
        and (len(shape) > 1 or not is_list)
        for value in operands(node)
        if not is_constant(value)
    )
