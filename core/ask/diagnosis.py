"""From a symptom to the nodes at fault, the optimizer, and a cure, until the model is sound."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from opcheck.core.ask.cures import cures_for, pattern_of
from opcheck.core.ask.optimizers import SessionSetting, mildest_setting
from opcheck.core.ask.parts import Case, Cutter
from opcheck.core.ask.search import PATIENCE, Culprit, find_culprit
from opcheck.core.ask.symptoms import Examiner, OnTheCpu, Stage, Symptom
from opcheck.core.ask.workload import scaled
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import all_nodes, bodies, is_op, operands
from opcheck.core.plan.choices import Choices
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.provenance import Step, origin
from opcheck.core.rewrite.steps import KEEP_UNFUSED
from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import is_float
from opcheck.core.shapes.baked import free_sizes
from opcheck.core.target.protocol import Target

_MOST_SEARCHES = 12
_LOUD = 16  # enough of such inputs pass a threshold for the nodes after it to run


@dataclass(frozen=True)
class Fault:
    symptom: Symptom
    node: str | None = None  # None: no part of the model shows it
    culprits: tuple[str, ...] = ()
    where: str = ""  # the culprits, in words
    setting: SessionSetting | None = None  # one that avoids it, if the optimizer is at fault
    cure: Sequence[Step] = ()
    is_sure: bool = True  # else only generated inputs show it, and the reference fails on them too


def culprit_of(
    examiner: Examiner, case: Case, symptom: Symptom, patience: float = PATIENCE
) -> Culprit | None:
    """The fewest nodes that show the symptom. None for a hang, since each try would wait again."""
    if symptom.hung:
        return None
    case = Case(case.model) if symptom.stage is Stage.LOAD else case

    def fails(part: Case) -> bool:
        return symptom.is_like(examiner.symptom(part.model, part.feeds))

    cutter = Cutter(case, examiner.runner, examiner.distrusted)
    return find_culprit(cutter, fails, symptom.named_node(case.model), patience)


def setting_for(examiner: Examiner, case: Case) -> SessionSetting | None:
    """The mildest session setting with which the CPU provider gets a failing case right."""
    if not isinstance(usual := examiner.execute, OnTheCpu):
        return None

    def is_sound(setting: SessionSetting) -> bool:
        execute = replace(usual, level=setting.level, disabled=setting.disabled)
        return not replace(examiner, execute=execute).symptom(case.model, case.feeds, file)

    file = examiner.runner.scratch.write(case.model)
    return mildest_setting(is_sound)


def fails_whatever_it_gets(examiner: Examiner, model: ir.Model, generated: Sequence[Feeds]) -> bool:
    """Whether it runs on none of these inputs, though they are hardly to blame.

    Whole numbers and short lists may be indices or sizes, of which only some are valid. So may free
    sizes. Invalid values do not excuse a crash.
    """
    if not all(size.is_batch for size in free_sizes(model)):
        return False
    is_data = all(is_float(data) and data.ndim > 1 for data in generated[0].values())
    is_data &= not any(map(reads_floats_as_labels, all_nodes(model.graph)))
    file = examiner.runner.scratch.write(model)
    outcomes = (examiner.execute(model, file, f) for f in (*generated, scaled(generated[0], _LOUD)))
    return all(
        isinstance(each, Symptom) and not each.hung and (is_data or each.crashed)
        for each in outcomes
    )


def reads_floats_as_labels(node: ir.Node) -> bool:
    """Whether a node takes floats as categories or indices, so that only some are valid.

    A list of sizes does not count.
    """
    if not is_op(node, "Cast"):
        return node.domain == "ai.onnx.ml"
    x, y = operands(node)[0], node.outputs[0]
    to_index = x.dtype and x.dtype.is_floating_point() and y.dtype and y.dtype.is_integer()
    return bool(to_index) and rank(x) not in (0, 1)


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

        # Some rewrites of the runtime cannot be turned off, and a spacer stops those too. Where
        # no values are compared, it could as well hide an error of the model's own.
        may_hide = setting is None and symptom.stage is not Stage.VALUES
        skip = self.choices.skip | ({KEEP_UNFUSED} if may_hide else set())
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
