"""From a symptom to the nodes at fault, the optimizer, and a cure, until the model is sound."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from opcheck.core.ask.cures import cures_for, pattern_of
from opcheck.core.ask.optimizers import Setting, mildest_setting
from opcheck.core.ask.parts import Case, Cutter
from opcheck.core.ask.search import PATIENCE, Culprit, find_culprit
from opcheck.core.ask.symptoms import Examiner, OnTheCpu, Stage, Symptom
from opcheck.core.graph.walk import all_nodes, bodies
from opcheck.core.plan.choices import Choices
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.provenance import Step, origin
from opcheck.core.rewrite.steps import KEEP_UNFUSED
from opcheck.core.run.runs import Feeds
from opcheck.core.target.protocol import Target

_MOST_SEARCHES = 12


@dataclass(frozen=True)
class Fault:
    symptom: Symptom
    node: str | None = None  # None: no part of the model shows it
    culprits: tuple[str, ...] = ()
    where: str = ""  # the culprits, in words
    setting: Setting | None = None  # one that avoids it, if the optimizer is at fault
    cure: Sequence[Step] = ()


def culprit_of(
    examiner: Examiner, case: Case, symptom: Symptom, patience: float = PATIENCE
) -> Culprit | None:
    """None for a hang, since each cut would mean waiting again."""
    if symptom.hung:
        return None
    case = Case(case.model) if symptom.stage is Stage.LOAD else case

    def fails(part: Case) -> bool:
        return symptom.is_like(examiner.symptom(part.model, part.feeds))

    cutter = Cutter(case, examiner.runner, examiner.distrusted)
    return find_culprit(cutter, fails, symptom.named_node(case.model), patience)


def setting_for(examiner: Examiner, case: Case) -> Setting | None:
    """With which the CPU provider gets a failing case right."""
    if not isinstance(usual := examiner.execute, OnTheCpu):
        return None

    def is_sound(setting: Setting) -> bool:
        execute = replace(usual, level=setting.level, disabled=setting.disabled)
        return not replace(examiner, execute=execute).symptom(case.model, case.feeds, file)

    file = examiner.runner.scratch.write(case.model)
    return mildest_setting(is_sound)


@dataclass(frozen=True)
class Doctor:
    """Cures the model of an editor, one fault after another."""

    examiner: Examiner
    target: Target  # it must accept what a cure makes
    choices: Choices

    def cure(
        self, editor: Editor, inputs: Sequence[Feeds], first: tuple[Symptom, Feeds | None]
    ) -> Iterator[Fault]:
        """It stops at a fault that has no cure, since that hides any others."""
        found: tuple[Symptom, Feeds | None] | None = first
        seen: set[Hashable] = set()
        for _ in range(_MOST_SEARCHES):
            assert found is not None
            faults = self._treat(editor, Case(editor.model, found[1]), found[0], seen)
            yield from faults
            if not faults[0].cure:
                return
            editor.tidy()
            if not (found := self.examiner.first_symptom(editor.model, inputs)):
                return
        assert found is not None
        yield Fault(found[0])

    def _treat(
        self, editor: Editor, case: Case, symptom: Symptom, seen: set[Hashable]
    ) -> list[Fault]:
        """A fault that is met again is cured wherever its pattern stands, with no more searches."""
        if not (culprit := culprit_of(self.examiner, case, symptom)):
            named = symptom.named_node(case.model)
            return [Fault(symptom, origin(named) if named else None)]
        part, names = culprit.part, tuple(dict.fromkeys(map(origin, culprit.nodes)))
        setting = setting_for(self.examiner, part)
        named = symptom.named_node(case.model)
        blamed = named if named and named in culprit.nodes and not bodies(named) else culprit.last
        fault = Fault(symptom, origin(blamed), names, str(culprit), setting)

        def is_sound(model: ir.Model) -> bool:
            return not self.examiner.symptom(model, part.feeds)

        # Unless the optimizer is at fault, a spacer could only hide an error until the model runs.
        skip = self.choices.skip | ({KEEP_UNFUSED} if setting is None else set())
        cures = cures_for(culprit, self.target, replace(self.choices, skip=skip), is_sound)
        if not (cure := next(cures, None)):
            return [fault]
        pattern = pattern_of(cure.node)
        others = all_nodes(editor.model.graph) if pattern in seen else ()
        alike = [node for node in others if node is not cure.node and pattern_of(node) == pattern]
        seen.add(pattern)
        faults = [replace(fault, cure=cure.apply(editor, cure.node))]
        for name, node in [(origin(node), node) for node in alike]:
            if steps := cure.apply(editor, node):
                where = f"nodes like {fault.where}"
                faults.append(replace(fault, node=name, culprits=(name,), where=where, cure=steps))
        return faults
