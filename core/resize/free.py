"""Rewrite a model so that it computes the sizes that it had stored.

The graph is walked once, beside a copy at the old sizes. The result works at the old sizes too,
where it can be held against the original, and fixing its sizes again gives the resized model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.constants import NotConstant, is_constant
from opcheck.core.graph.dims import Size, dims_of
from opcheck.core.graph.values import shape_text
from opcheck.core.graph.walk import all_nodes, dependencies, operands
from opcheck.core.passes.listed_weights import freeze_weights
from opcheck.core.resize.audit import Audit, Proof
from opcheck.core.resize.axes import Axis, AxisRole, NoBatch, Root, Unproven, before_batch, leaves
from opcheck.core.resize.nodes import rewritten
from opcheck.core.resize.tracker import Tracker
from opcheck.core.rewrite.draft import Decline, drafting, known
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.steps import RESIZE, RESIZE_BY_ASSUMPTION
from opcheck.core.shapes.analyse import Places, analyse_node, at_sizes, with_sizes
from opcheck.core.shapes.batches import may_be_length, runs_along
from opcheck.core.shapes.contradictions import shape_fault
from opcheck.core.shapes.declared import DECLARED


@dataclass(frozen=True)
class Freed:
    model: ir.Model
    roots: Sequence[Root]
    steps: Sequence[Step]
    added: frozenset[str | None]  # the names of the new nodes
    rewritten: Sequence[str]  # the tensors that rewritten nodes give
    # For each tensor that has the batch on some axis: the number of elements outside that.
    outside_batch: Mapping[str, int]


def free_model(model: ir.Model, roots: Sequence[Root], settled: Places, approximate: bool) -> Freed:
    """`settled` gives numbers to other free sizes. Declines with the node that is in the way."""
    old = at_sizes(model, {**settled, **{p: root.old for root in roots for p in root.places}})
    work = with_sizes(model, {**settled, **{p: root.new for root in roots for p in root.places}})
    made = (value for node in old.graph for value in node.outputs)
    by_name = {v.name: v for v in (*old.graph.inputs, *old.graph.initializers.values(), *made)}
    track, editor = Tracker(work, by_name, roots), Editor(work)
    before, changed = {node.name for node in work.graph}, list[str]()
    doubts: list[tuple[ir.Node | None, str]] = []
    for node, twin in list(zip(work.graph, old.graph, strict=True)):
        try:
            changed += _carry_over(editor, track, node, twin)
        except (Decline, NotConstant) as why:
            _check_roles(work.graph, track)
            raise Decline(f"{_place(twin)}{why}") from None
        doubts += [(twin, text) for text in track.assumed]
        track.assumed.clear()
    _check_roles(work.graph, track)
    if any(root.is_extent for root in roots):
        audit = Audit(track, old.graph, now := _used_tensors(work.graph))
        doubts += audit.doubts()
        changed += [_follow_size(editor, track, proof, now) for proof in audit.proofs]
    _record_or_refuse_assumptions(editor, list(dict.fromkeys(doubts)), approximate)
    editor.tidy()
    freeze_weights(model, editor)
    batch = next(
        (a for r, a in track.origins.items() if r.baked and r.role is AxisRole.BATCH), None
    )
    values = [*work.graph.inputs, *(value for node in work.graph for value in node.outputs)]
    outside = {v.name or "": before_batch(track.of(v), batch) for v in values} if batch else {}
    return Freed(
        _declared_anew(work, track),
        roots,
        editor.steps,
        frozenset(node.name for node in work.graph) - before,
        changed,
        {name: count for name, count in outside.items() if count},
    )


def _carry_over(editor: Editor, track: Tracker, node: ir.Node, twin: ir.Node) -> list[str]:
    """Rewrite a node if it needs that, and follow it. Gives the tensors that it changed."""
    name, opsets, is_sound = node.name or "", editor.model.opset_imports, not shape_fault(twin)
    with drafting():
        draft = editor.draft()
        outputs = rewritten(track, draft, node) if is_sound else None
        if outputs is not None:
            editor.replace(node, draft, outputs)
    if outputs is None:
        analyse_node(node, opsets)
        if is_sound and (fault := shape_fault(node)):
            weights = (v for v in operands(node) if is_constant(v) and len(dims_of(v) or ()) > 1)
            held = next(
                (f"'{v.name}' ({shape_text(v)}) is for the old size: " for v in weights), ""
            )
            raise Decline(held + fault)
    else:
        editor.steps.append(Step(RESIZE, Exactness.EXACT, name))
        draft.nodes[-1].name = name
    for each in [node] if outputs is None else draft.nodes:
        if outputs is None or any(value.name in track.old for value in each.outputs):
            track.follow(each)
        elif not track.after_layers.isdisjoint(each.inputs):
            track.after_layers.update(each.outputs)
    return [] if outputs is None else [value.name for value in twin.outputs if value.name]


def _place(node: ir.Node | None) -> str:
    return (
        f"at {node.name} ({node.op_type}, which gives '{node.outputs[0].name}'), " if node else ""
    )


def _check_roles(graph: ir.Graph, track: Tracker) -> None:
    for root, axis in track.origins.items():

        def has_it(value: ir.Value, axis: Axis = axis) -> list[bool]:
            return [axis in leaves([own]) for own in track.of(value)]

        is_open = root.baked and root.role is AxisRole.BATCH and root.old > 1
        if is_open and may_be_length(root.name, root.places, graph) and runs_along(graph, has_it):
            raise NoBatch(root)


def _used_tensors(graph: ir.Graph) -> dict[str | None, ir.Value]:
    used = {*graph.inputs, *graph.outputs}
    for node in reversed(graph):
        if not used.isdisjoint(node.outputs):
            used.update(dependencies(node), node.outputs)
    return {value.name: value for value in used if value.name}


def _follow_size(
    editor: Editor, track: Tracker, proof: Proof, now: Mapping[str | None, ir.Value]
) -> str:
    """Compute a count that was stored. Gives the tensor that this changes."""
    name, stored = proof.node.outputs[0].name or "", operands(proof.node)[proof.position]
    node = known(now[name].producer() if name in now else None, f"the node that gives '{name}'")
    note = f"At {proof.node.name}, {proof.count.old:g} is {proof.count}, and now follows the size."
    track.forget_sizes()
    with drafting():
        count = proof.count.computed(track, draft := editor.draft(), stored)
        editor.insert(node, draft, Step(RESIZE, Exactness.EXACT, node.name or "", notes=(note,)))
        node.replace_input_with(proof.position, count)
    return name


def _record_or_refuse_assumptions(
    editor: Editor, doubts: Sequence[tuple[ir.Node | None, str]], approximate: bool
) -> None:
    if doubts and not approximate:
        more = f" It is the first of {len(doubts)} such places" if doubts[1:] else ""
        raise Unproven(_place(doubts[0][0]) + doubts[0][1] + "." * bool(more) + more)
    for node, text in doubts:
        note = f"At {node.name}, {text}." if node else f"{text[0].upper()}{text[1:]}."
        name = (node and node.name) or ""
        editor.steps.append(Step(RESIZE_BY_ASSUMPTION, Exactness.APPROXIMATE, name, notes=(note,)))


def _declared_anew(work: ir.Model, track: Tracker) -> ir.Model:
    """With free sizes in its inputs and outputs, and no stored shape between them."""
    for value in (value for node in all_nodes(work.graph) for value in node.outputs):
        if not value.is_graph_output() and value.graph is work.graph and _is_inferred(value):
            value.meta.pop(DECLARED, None)
        elif value.graph is not work.graph and (dims := dims_of(value)) and DECLARED in value.meta:
            value.meta[DECLARED] = ir.Shape([None] * len(dims))
    names = {axis: root.name for root, axis in track.origins.items() if root.baked}
    freed = at_sizes(work, {place: root.name for root in track.roots for place in root.places})
    for value, twin in zip(work.graph.outputs, freed.graph.outputs, strict=True):
        if (dims := dims_of(twin)) is None or twin.is_graph_input():
            continue
        was = dims_of(ir.Value(shape=value.meta.get(DECLARED))) or ()
        axes = (*track.of(value), *[None] * len(dims))
        declared: list[Size] = [
            size if isinstance(size, int) else names.get(axis) if axis else None
            for size, axis in zip(dims, axes, strict=False)
        ]
        for index, own in enumerate(was if len(was) == len(dims) else ()):
            declared[index] = declared[index] or (own if isinstance(own, str) else declared[index])
        twin.meta[DECLARED] = ir.Shape(declared)
    return freed


def _is_inferred(value: ir.Value) -> bool:
    """A custom operator's output keeps its declared type."""
    if value.shape is None and DECLARED in value.meta:
        value.meta[DECLARED] = None
    return value.shape is not None
