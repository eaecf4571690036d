"""Write out the nodes that the builder is told about, and whose layers it cannot all name.

A pin or a precision would otherwise reach only some of those layers.
"""

from collections.abc import Mapping

import onnx_ir as ir

from opcheck.core.fixes import fixes_for
from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.marks import Mark, read_marks, write_marks
from opcheck.core.graph.walk import is_op
from opcheck.core.graph.work import VIEWS
from opcheck.core.passes.constants import fold_nodes
from opcheck.core.plan.apply import Plan
from opcheck.core.plan.choices import Choices
from opcheck.core.rewrite.cost import Cost
from opcheck.core.rewrite.draft import drafting
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import ancestor
from opcheck.core.rewrite.search import Search, Standing
from opcheck.core.target.protocol import Place, Target, Verdict, judge, objections


def with_named_layers(planned: Plan, target: Target, choices: Choices) -> Plan:
    """The new nodes inherit the pins and the float32 of those that they replace."""
    placement, wide = planned.placement, set(read_marks(planned.model, Mark.FLOAT32))
    needless = placement.pinned_refused - placement.detours
    told = {node.name for node in planned.pins if node not in needless}
    graph = planned.model.graph
    told |= {node.name for node in graph if not wide.isdisjoint((node.name, ancestor(node)))}
    hiding = {n.name for n in graph if n.name in told and target.traits.hides_layers(n)}
    if not hiding:
        return planned
    editor = Editor(copy_model(planned.model))
    search, heirs = _NamedLayers(target, editor.model.opset_imports, choices), dict[str, set[str]]()
    for node in [node for node in editor.model.graph if node.name in hiding]:
        with drafting():
            if found := search.best(node, search.fixes(node), Cost(fails=1)):
                name = node.name or ""
                found.commit(editor)
                made = [new for part in found.walk() for new in part.attempt.draft.nodes]
                heirs[name] = {new.name or "" for new in made if not is_foldable(new)}
                fold_nodes(editor, made)
    if not heirs:
        return planned
    editor.tidy()

    def inherited(names: set[str]) -> set[str]:
        return names.difference(heirs).union(*(heirs[name] for name in names if name in heirs))

    write_marks(editor.model, Mark.FLOAT32, inherited(wide))
    pins = inherited({node.name or "" for node in planned.pins})
    after = judge(editor.model, target, is_trial=True)
    if pins:  # the verdict on a neighbour may have changed, and its place must not
        off = {node.name for node in graph if placement.places[node] is Place.FALLBACK}
        now = (node for node in editor.model.graph if after.places[node] is Place.DEVICE)
        pins.update(node.name or "" for node in now if node.name in off)
    written = Plan(editor.model, (*planned.steps, *editor.steps), after)
    return written.with_pins(node for node in editor.model.graph if node.name in pins)


class _NamedLayers(Search):
    """A replacement need only build, wherever it runs."""

    def __init__(self, target: Target, opsets: Mapping[str, int], choices: Choices) -> None:
        def allows(name: str, exactness: Exactness) -> bool:
            return exactness is not Exactness.APPROXIMATE and choices.allows(name, exactness)

        self._target = target
        super().__init__(opsets, False, fixes_for, allows)

    def standing(self, node: ir.Node) -> Standing:
        fails = any(r.verdict is Verdict.FAILS for r in objections(self._target, node))
        if fails or self._target.traits.hides_layers(node):
            return Standing(Cost(fails=1, nodes=1), "the builder cannot name its layers")
        reshapes = is_op(node, *VIEWS) and not is_foldable(node)  # they merge with their neighbours
        return Standing(Cost(undecided=reshapes, nodes=1))
