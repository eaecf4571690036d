"""Give float32 to the layers that overflow, in the model that the planner starts from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.graph.marks import Mark, read_marks, write_marks
from opcheck.core.graph.norms import normalization
from opcheck.core.graph.walk import all_nodes
from opcheck.core.loss.dataset import Dataset
from opcheck.core.passes.float_types import keep_in_float32, widen
from opcheck.core.quantize.float16.gauge import Gauge
from opcheck.core.quantize.float16.repair import Overflow, Repair, mark_float32, repair_overflow
from opcheck.core.quantize.stages import Start, Workspace
from opcheck.core.results import BeforeAfter
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step, ancestor
from opcheck.core.rewrite.steps import KEEP_IN_FLOAT32
from opcheck.core.run.overflow import Float16Device, by, with_findings
from opcheck.core.target.several import members_of

_GENERATED = 3


def gauge_of(space: Workspace) -> Gauge:
    data = Dataset(space.original.model, space.samples, _GENERATED)
    device = Float16Device.of(space.target)
    return Gauge(space.runner, data, device, space.original.distrusted, space.progress)


def guard_against_overflow(space: Workspace, editor: Editor) -> Repair:
    """Repair a planned model in place."""
    if kept := set(read_marks(editor.model, Mark.FLOAT32)):  # a fix may have replaced them
        heirs = (n.name for n in all_nodes(editor.model.graph) if kept & {n.name, ancestor(n)})
        write_marks(editor.model, Mark.FLOAT32, heirs)
    return repair_overflow(editor, space.target, gauge_of(space), space.choices.allows)


def with_float32_layers(
    space: Workspace, start: Start, repair: Repair
) -> tuple[Start, list[Overflow]] | None:
    """A new start, and the overflows that it settles. None if no layer needs float32.

    Such layers run elsewhere than the planner assumed, so the model is then planned again.
    """
    marked = [each for each in repair.overflows if each.finding.fix == KEEP_IN_FLOAT32]
    typed, narrows = repair.to_widen, Float16Device.of(space.target).narrows
    if not (marked or typed):
        return None
    editor = Editor(copy_model(start.model))

    def made_from(overflows: Iterable[Overflow]) -> Callable[[ir.Node], bool]:
        names = {ancestor(node) for each in overflows for node in each.nodes}
        for norm in map(normalization, all_nodes(editor.model.graph)):  # which fixes disguise
            if not names.isdisjoint(map(ancestor, norm)):
                names.update(map(ancestor, norm))
        return lambda node: ancestor(node) in names

    if typed and narrows:  # types mean nothing to such a device, and Casts cost
        widen(editor)
    else:
        for each in typed:
            step = Step(KEEP_IN_FLOAT32, Exactness.ROUNDING, ancestor(each.first))
            keep_in_float32(editor, made_from([each]), step)
    mark_float32(editor, filter(made_from(marked), all_nodes(editor.model.graph)))
    if not editor.steps:
        return None
    settled = [
        replace(each, finding=by(KEEP_IN_FLOAT32, each.finding))
        for each in (marked if narrows else (*marked, *typed))
    ]
    steps, is_retyped = (*start.steps, *editor.steps), start.overflowed or bool(typed)
    return replace(start, model=editor.model, steps=steps, overflowed=is_retyped), settled


def with_overflows(
    space: Workspace, reports: Sequence[BeforeAfter], overflows: Iterable[Overflow]
) -> list[BeforeAfter]:
    """Each is a finding before, at the node that it came from, and after unless it is repaired."""
    found = [each for each in overflows if each.has_happened]
    ops = {node.name: node.op_type for node in all_nodes(space.original.model.graph)}
    pairs = []
    for member, pair in zip(members_of(space.target), reports, strict=True):
        own = [each for each in found if member.traits.float16 or each.is_typed]
        sources = {ancestor(each.first): each.finding for each in own}
        before = (replace(f, node=name, op=ops.get(name, f.op)) for name, f in sources.items())
        after = (each.finding for each in own if not each.finding.fix)
        pairs.append(
            BeforeAfter(with_findings(pair.before, before), with_findings(pair.after, after))
        )
    return pairs
