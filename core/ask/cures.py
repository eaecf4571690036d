"""Rewrite a culprit so that a runtime's fault no longer fires, by means that suit any fault."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from opcheck.core.ask.search import Culprit
from opcheck.core.graph.constants import constant, is_foldable
from opcheck.core.graph.walk import all_nodes, attributes_of, bodies
from opcheck.core.passes.unfusing import SPACERS, computed_inputs, insert_spacer, keep_unfused
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.legalize import Legalizer
from opcheck.core.rewrite.cost import Cost
from opcheck.core.rewrite.draft import drafting, known
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Fix, step_for
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.steps import FOLD_CONSTANTS
from opcheck.core.target.protocol import Target

_MOST_NODES = 24  # of a culprit, the last so many are tried


@dataclass(frozen=True)
class Cure:
    node: ir.Node  # of the whole model
    rewrite: Callable[[Editor, ir.Node], object]
    added_nodes: int = 0  # in the culprit's part

    def apply(self, editor: Editor, node: ir.Node) -> list[Step]:
        """At that node, a copy of it, or one like it. No steps if it does not apply there."""
        done = len(editor.steps)
        self.rewrite(editor, node)
        return editor.steps[done:]


def cures_for(
    culprit: Culprit, target: Target, choices: Choices, is_sound: Callable[[ir.Model], bool]
) -> Iterator[Cure]:
    """The changes after which the runtime gets the culprit's part right, the mildest first."""
    for cure in _candidates(culprit, target, choices):
        editor = Editor(copy_model(culprit.part.model))
        node = next(n for n in all_nodes(editor.model.graph) if n.name == cure.node.name)
        if steps := cure.apply(editor, node):
            editor.tidy()
            if is_sound(editor.model):
                yield replace(cure, added_nodes=sum(step.added_nodes for step in steps))


def _candidates(culprit: Culprit, target: Target, choices: Choices) -> Iterator[Cure]:
    nodes = [node for node in culprit.nodes[::-1][:_MOST_NODES] if not bodies(node)]
    if choices.allows(FOLD_CONSTANTS, Exactness.EXACT):
        yield from (Cure(node, _fold) for node in nodes if is_foldable(node))
    for spacer in SPACERS if choices.allows(keep_unfused.name, Exactness.EXACT) else ():
        for node in nodes:
            inputs = computed_inputs(node)
            for indices in (*([index] for index in inputs), *[inputs] * (len(inputs) > 1)):
                yield Cure(node, partial(insert_spacer, indices=indices, spacer=spacer))
    fixes = Legalizer(target, culprit.part.model.opset_imports, choices.allows).fixes
    pairs = [(fix, node) for node in nodes for fix in fixes(node)]
    for fix, node in sorted(pairs, key=lambda pair: pair[0].exactness.weakness):
        yield Cure(node, partial(_apply_fix, fix, target, choices))


def _fold(editor: Editor, node: ir.Node) -> None:
    with editor.trial() as draft:
        data = (known(constant(value), "its value") for value in node.outputs)
        results = [
            draft.constant(each, v.dtype) for each, v in zip(data, node.outputs, strict=True)
        ]
        editor.replace(node, draft, results, step_for(FOLD_CONSTANTS, node, draft))


@drafting()
def _apply_fix(fix: Fix, target: Target, choices: Choices, editor: Editor, node: ir.Node) -> None:
    legalizer = Legalizer(target, editor.model.opset_imports, choices.allows)
    if (found := legalizer.best(node, [fix], Cost(undecided=1))) and found.cost.is_whole:
        found.commit(editor)


def pattern_of(node: ir.Node) -> tuple[Hashable, ...]:
    """Equal for the nodes at which one layer after another has the same fault."""

    def form(each: ir.Node | None) -> Hashable:
        settings = each and tuple((a.name, str(a.value)[:200]) for a in attributes_of(each))
        return each and (each.op_type, settings, is_foldable(each), each.outputs[0].dtype)

    return form(node), *(value and form(value.producer()) for value in node.inputs)
