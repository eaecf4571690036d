"""Choose the nodes that stay in float32, and convert the others to float16."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.graph.constants import is_constant, is_foldable
from opcheck.core.graph.marks import Mark, read_marks, write_marks
from opcheck.core.graph.schemas import schema_of
from opcheck.core.graph.walk import all_nodes, operands, with_inner_nodes
from opcheck.core.graph.work import PRODUCTS, total_macs
from opcheck.core.loss.judge import Judge
from opcheck.core.loss.origins import tail_before
from opcheck.core.passes.float_types import convert_to_float16, retyped_inputs
from opcheck.core.passes.listed_weights import freeze_weights
from opcheck.core.quantize.aims import Aims
from opcheck.core.quantize.float16.float32_layers import gauge_of
from opcheck.core.quantize.float16.fragile import fragile_nodes, near_nodes
from opcheck.core.quantize.float16.reading import Reading
from opcheck.core.quantize.float16.rescale import rescale, shift_for
from opcheck.core.quantize.float16.rounded import STRICTNESS, RoundedModel, weight_bytes
from opcheck.core.quantize.float16.stand_ins import (
    ended_at,
    ends_before,
    post_processing,
    suppressed_outputs,
)
from opcheck.core.quantize.float16.wide_numbers import long_means, long_numbers, unbounded
from opcheck.core.quantize.kept import kept_nodes
from opcheck.core.quantize.search import SearchResult, search
from opcheck.core.quantize.simulation import Simulation
from opcheck.core.quantize.stages import Goal, Narrowed, StandIns, Workspace
from opcheck.core.results import MixedPrecision
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import origin
from opcheck.core.rewrite.steps import RESCALE
from opcheck.core.run.arithmetic import FLOAT16_EPS
from opcheck.core.run.overflow import Float16Device
from opcheck.core.target.protocol import Target
from opcheck.core.target.protocol import judge as place

_LARGEST_GUESSED_SHIFT = 4  # halvings; with more, a quiet input would lose its digits
_ROUNDS_WITH_THE_TARGET = 4
_NOTHING = "No node was converted: none is in float32 and can do with float16."


def to_float16(space: Workspace, goal: Goal, judge: Judge, source: Editor) -> Narrowed:
    """Raises RunFailed."""
    model, seen = source.model, _gauged(space, source)
    able = [n for n in all_nodes(model.graph) if retyped_inputs(n, T.FLOAT, T.FLOAT16) is not None]
    safe = set(able) - _wide_whatever_the_samples(space, goal, source, seen)
    narrow, stand_ins = _searched(space, goal, judge, model, set(safe))
    learnt = (safe - narrow).union(near_nodes(able, seen))
    _spare_casts(able, narrow)
    for node in reversed(able):  # a float32 layer gets its computed weights unrounded
        if is_foldable(node) and not narrow.issuperset(node.successors()):
            narrow.discard(node)
    converted = _converted(source, narrow)
    if len(converted.steps) == len(source.steps):
        return Narrowed(source, notes=(_NOTHING,))
    layers = [node for node in able if not is_foldable(node)]
    if (
        space.samples and not goal.in_integers
    ):  # a later patch may lack the samples that showed this
        names = (node.name for node in layers if node in learnt and node not in narrow)
        write_marks(converted.model, Mark.FLOAT32, (*read_marks(model, Mark.FLOAT32), *names))
    precision = MixedPrecision(
        "float16",
        tuple(node.name or "" for node in layers if node not in narrow),
        len(layers),
        total_macs(narrow) / work if (work := total_macs(all_nodes(model.graph))) else None,
        len(judge.data.distinct) if space.samples else 0,
    )
    return Narrowed(converted, precision, eps=FLOAT16_EPS, stand_ins=stand_ins)


def _gauged(space: Workspace, source: Editor) -> Reading:
    """A product that only a loud guess takes a little too far is computed smaller, in place.

    Its weights can then be float16, and the scalings around it float32.
    """
    if space.target.traits.standalone:  # no float32 node would run
        return Reading()
    model, has_float32 = source.model, Float16Device.of(space.target).has_float32
    seen = (gauge := gauge_of(space, has_float32)).read(model, ())
    loud = {probe.where for probe in gauge.probes.loud()} if seen.peaks and has_float32 else ()
    products = [
        node.name
        for node in model.graph
        if node.op_type in PRODUCTS and (peak := seen.peak(node.outputs[0].name)).where in loud
        if weight_bytes(node) and 0 < shift_for(peak.reach) <= _LARGEST_GUESSED_SHIFT
        if space.choices.allows(RESCALE, Exactness.ROUNDING, origin(node))
    ]
    changed = [rescale(source, [name], seen) for name in products]
    return gauge.read(model, ()) if any(changed) else seen


def _wide_whatever_the_samples(
    space: Workspace, goal: Goal, source: Editor, seen: Reading
) -> set[ir.Node]:
    model = source.model
    marked = set(read_marks(model, Mark.FLOAT32))
    kept = kept_nodes(space.original.model, model, goal.keep_fp32, "--keep-fp32")
    kept |= {node for node in all_nodes(model.graph) if node.name in marked}
    if Float16Device.of(space.target).has_float32:
        kept.update(long_means(model.graph), unbounded(model.graph, bool(space.samples)))
        kept.update(*long_numbers(model.graph))
    wide = {inner for node in kept for inner in with_inner_nodes(node)}
    # With no fallback a float32 node does not run. The checks of overflow and loss still follow.
    if not space.target.traits.standalone:
        wide |= fragile_nodes(model.graph, seen)
    wide |= _without_kernel(source, space.target, wide)
    # Only its own runtime knows which types an operator outside the standard takes.
    if unlisted := {node for node in all_nodes(model.graph) if schema_of(node) is None} - wide:
        wide |= unlisted & _without_kernel(source, space.installed, wide)
    return wide


def _searched(
    space: Workspace, goal: Goal, judge: Judge, model: ir.Model, narrow: set[ir.Node]
) -> tuple[set[ir.Node], StandIns | None]:
    """The nodes that can do with float16, by the outputs or else by tensors that stand in."""
    runnable, has_float32 = space.runnable(model), not space.target.traits.standalone

    def without(nodes: Iterable[ir.Node]) -> set[ir.Node]:
        names = {inner.name for node in nodes for inner in with_inner_nodes(node)}
        return {node for node in narrow if not (has_float32 and node.name in names)}

    def searching(by: Judge, model: ir.Model) -> SearchResult[ir.Node]:
        names = {node.name for node in narrow}
        nodes = {node for node in all_nodes(model.graph) if node.name in names}
        places = [
            node  # one with bodies is one place
            for node in model.graph
            if not is_foldable(node) and not nodes.isdisjoint(with_inner_nodes(node))
        ]
        aims = Aims(goal.max_loss, (STRICTNESS, STRICTNESS))
        return search(RoundedModel(by, Simulation(by, space.subject(model)), places).problem(aims))

    silent = judge.uncompared()
    if silent and space.samples:  # the judge refuses these samples
        return narrow, None
    if not space.samples:  # which boxes survive in noise is chance, unless they can be matched
        silent += sorted({*suppressed_outputs(runnable.graph)} - {*silent, *judge.terms.reordered})
    narrow = without(post_processing(runnable.graph, judge.terms.reordered))
    if not silent:
        if not has_float32:
            return narrow, None
        found = searching(judge, runnable)
        if not (silent := judge.uncompared(found.losses)):
            return without(found.wide), None
    narrow = without(tail := tail_before(runnable.graph, silent))
    ends = ends_before(runnable.graph, tail)
    cut = ended_at(runnable, ends)
    inner = Judge(space.runner, space.subject(cut), judge.data, space.progress, inner=True)
    wide = searching(inner, cut).wide if has_float32 and ends else []
    return without(wide), StandIns(tuple(silent), ends, inner)


def _converted(source: Editor, nodes: Iterable[ir.Node]) -> Editor:
    editor, names = source.fork(), {node.name for node in nodes}
    convert_to_float16(editor, lambda node: node.name in names)
    freeze_weights(source.model, editor)
    return editor


def _without_kernel(source: Editor, target: Target, wide: set[ir.Node]) -> set[ir.Node]:
    """The nodes against which the target has more to say once they are in float16."""

    def objections(model: ir.Model) -> set[tuple[str | None, str]]:
        reasons = place(model, target, is_trial=True).reasons
        return {(node.name, reason.verdict) for node in reasons for reason in reasons[node]}

    nodes, before = list(all_nodes(source.model.graph)), objections(source.model)
    found: set[ir.Node] = set()
    for _ in range(_ROUNDS_WITH_THE_TARGET):
        tried = _converted(source, set(nodes) - wide - found).model
        names = {name for name, _ in objections(tried) - before}
        if not (new := {node for node in nodes if node.name in names} - wide - found):
            break
        found |= new
    return found


def _spare_casts(able: Sequence[ir.Node], narrow: set[ir.Node]) -> None:
    """Nodes with no weights join their float32 neighbours wherever that saves a Cast."""

    def tensors(nodes: Iterable[ir.Node]) -> set[ir.Value]:
        values = (value for node in nodes for value in (*operands(node), *node.outputs))
        return {value for value in values if value.dtype == T.FLOAT and not is_constant(value)}

    def ends(value: ir.Value) -> list[ir.Node | None]:
        return [value.producer(), *value.consumers(), *[None] * value.is_graph_output()]

    def saves(group: set[ir.Node]) -> bool:
        sides = [ends(value) for value in tensors(group)]
        before = sum(len({end in narrow for end in side}) for side in sides)
        after = sum(len({end in narrow and end not in group for end in side}) for side in sides)
        beside_wide = any(end and end not in narrow for side in sides for end in side)
        return after < before and beside_wide

    free = [n for n in able if n in narrow and n.op_type not in PRODUCTS and not weight_bytes(n)]
    unplaced = set(free)
    for start in (node for node in free if node in unplaced):
        island = [start]
        unplaced.remove(start)
        for node in island:
            beside = {end for value in tensors([node]) for end in ends(value) if end} & unplaced
            unplaced -= beside
            island += beside
        for group in (set(island), *({node} for node in free if node in island)):
            if group <= narrow and saves(group):
                narrow -= group
