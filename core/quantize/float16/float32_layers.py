"""Give float32 to the layers that overflow, in the model that the planner starts from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.graph.marks import Mark, read_marks, write_marks
from opcheck.core.graph.norms import normalization
from opcheck.core.graph.walk import all_nodes
from opcheck.core.loss.dataset import Dataset
from opcheck.core.passes.float_types import keep_in_float32, widen
from opcheck.core.quantize.float16.as_built import limit_float16_loss
from opcheck.core.quantize.float16.gauge import Gauge
from opcheck.core.quantize.float16.probes import Probes
from opcheck.core.quantize.float16.repair import (
    Overflow,
    Repair,
    find_overflows,
    mark_float32,
    repair_overflow,
)
from opcheck.core.quantize.stages import Goal, Start, Workspace
from opcheck.core.results import BeforeAfter
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step, ancestor, origin, steps_of
from opcheck.core.rewrite.steps import KEEP_IN_FLOAT32
from opcheck.core.run.overflow import (
    Float16Device,
    is_typed_float16,
    narrow_nodes,
    with_findings,
    with_rounding_fix,
)
from opcheck.core.shapes.bind import fed_inputs
from opcheck.core.target.several import members_of

Wider = tuple[Start, list[Overflow]]  # with the overflows that it settles

_GENERATED = 3  # where integers choose tokens or branches


def gauge_of(space: Workspace, is_generous: bool, tries_loud: bool = True) -> Gauge:
    model, device = space.original.model, Float16Device.of(space.target)
    is_plain = all(value.dtype and value.dtype.is_floating_point() for value in fed_inputs(model))
    count = len(space.texts) + (1 if is_plain else _GENERATED)
    probes = Probes(
        Dataset(model, space.samples, count, leading=space.texts), is_generous, tries_loud
    )
    distrusted, is_plugin = space.original.distrusted, space.target.traits.is_plugin
    return Gauge(space.runner, probes, device, distrusted, space.progress, is_plugin)


def guard_against_overflow(space: Workspace, goal: Goal, start: Start, editor: Editor) -> Repair:
    """Repair a model in place that was planned from `start`."""
    model, target = editor.model, space.target
    if kept := set(read_marks(model, Mark.FLOAT32)):  # a fix may have replaced them
        heirs = (n.name for n in all_nodes(model.graph) if kept & {n.name, ancestor(n)})
        write_marks(model, Mark.FLOAT32, heirs)
    device = Float16Device.of(target)
    if not (narrow := narrow_nodes(model, target)):
        return Repair()
    is_generous = device.narrows and device.has_float32
    gauge = gauge_of(space, is_generous, tries_loud=not (is_generous and goal.is_conversion))
    is_rewritten = any(steps_of(node) for node in narrow if is_typed_float16(node))
    repair = repair_overflow(editor, target, narrow, gauge, space.choices.allows)
    if is_rewritten and not repair.to_widen:
        _add_hidden_overflows(space, start, gauge, repair)
    return repair


def _add_hidden_overflows(space: Workspace, start: Start, gauge: Gauge, repair: Repair) -> None:
    """A fix can take a float16 tensor that overflows inside a node, where no run shows it."""
    typed = set(filter(is_typed_float16, narrow_nodes(start.model, space.target)))
    for each in find_overflows(start.model, space.target, typed, gauge)[0] if typed else ():
        may = space.choices.allows(KEEP_IN_FLOAT32, Exactness.ROUNDING, origin(each.first))
        if each.is_typed and may and not each.finding.why_no_fix:
            repair.to_widen.append(each)


def settle_float16(
    space: Workspace, goal: Goal, start: Start, editor: Editor, repair: Repair, may_plan: bool
) -> tuple[Repair, Wider | None]:
    """Layers in float32 run elsewhere than the planner assumed, so they give it a new start.

    Once overflow needs no more of them, the loss is weighed, which may.
    """
    if may_plan and (wider := _with_float32_layers(space, start, repair)):
        return repair, wider
    still_overflows = any(each.has_happened and not each.finding.fix for each in repair.overflows)
    if (
        goal.in_integers
        or goal.is_conversion
        or not start.judge
        or still_overflows
        or not repair.ran
    ):
        return repair, None
    repair = limit_float16_loss(space, goal, start.judge, editor, repair)
    return repair, _with_float32_layers(space, start, repair) if may_plan else None


def _with_float32_layers(space: Workspace, start: Start, repair: Repair) -> Wider | None:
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
        replace(each, finding=with_rounding_fix(KEEP_IN_FLOAT32, each.finding))
        for each in (marked if narrows else (*marked, *typed))
    ]
    steps, is_retyped = (*start.steps, *editor.steps), start.overflowed or bool(typed)
    return replace(start, model=editor.model, steps=steps, overflowed=is_retyped), settled


def with_overflows(
    space: Workspace, reports: Sequence[BeforeAfter], overflows: Iterable[Overflow]
) -> list[BeforeAfter]:
    """Each is a finding before, at the node that it came from, and after unless it is repaired."""
    found = [each for each in overflows if each.is_reported]
    ops = {node.name: node.op_type for node in all_nodes(space.original.model.graph)}
    pairs = []
    for member, pair in zip(members_of(space.target), reports, strict=True):
        own = [each for each in found if member.traits.float16 or each.is_typed]
        sources = {ancestor(each.first): each.finding for each in own if each.is_inherited}
        before = (replace(f, node=name, op=ops.get(name, f.op)) for name, f in sources.items())
        after = (each.finding for each in own if not each.finding.fix)
        pairs.append(
            BeforeAfter(with_findings(pair.before, before), with_findings(pair.after, after))
        )
    return pairs
