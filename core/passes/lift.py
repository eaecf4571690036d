"""Lift whole regions to rank 4.

A region is lifted whole, and only if that adds no hand-over. The batch axis never moves. An axis
that is too long is spread over two, so YOLOv8's 8400 anchors become 21x400. That fails where an
operator needs all of it in one place, or a cut shares no factor with it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, is_foldable
from opcheck.core.graph.values import rank, static_shape
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.passes.camera import turns_pixels
from opcheck.core.passes.layout.operators import LIFTERS, RESHAPES
from opcheck.core.passes.layout.views import View, Workbench, fits
from opcheck.core.rewrite.draft import Draft, drafting, fixed_shape
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Attempt, Fix, Outputs, attempts, graph_pass
from opcheck.core.rewrite.passes import PassContext

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_NEED_AXES = ("Add", "Concat", "Div", "MatMul", "Max", "Min", "Mul", "Sub")


@graph_pass(Exactness.ROUNDING)
def lift_to_rank_4(context: PassContext) -> None:
    """A region of another rank, or with too long an axis, is computed on rank-4 tensors.

    Reshapes and Transposes inside it dissolve, and data moves only where an operator needs an
    axis in a certain place. A region is lifted whole, and only if that adds no hand-over. It is
    exact where data only moves; some arithmetic rounds differently in another layout.
    """
    graph = context.editor.model.graph
    pending = _regions(_candidates(graph, context))
    while pending:
        region = pending.pop(0)
        with drafting():
            border = _border(dict.fromkeys(region), context)
            read = tuple(value for node in region for value in node.inputs)
            key = tuple(region), read, *map(tuple, (border.device, border.fallback, border.model))
            if key not in context.tried:
                trial = _RegionDrafts(region, border, context)
                context.tried[key] = trial.failed
                if not trial.failed and trial.gains():
                    trial.commit()
        if failed := context.tried[key]:
            pending += _regions([node for node in region if node not in failed])


def _is_view(node: ir.Node) -> bool:
    return is_op(node, "Transpose", *RESHAPES)


def _tensors(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*operands(node), *node.outputs[:1]) if not is_constant(value)]


def _is_native_view(node: ir.Node, longest: int) -> bool:
    """Whether a view stays at rank 4 and leaves the batch alone."""
    if is_op(node, "Identity"):
        return True
    batch = fixed_shape(operands(node)[0])[:1]
    keeps_first = not is_op(node, "Transpose") or node.attributes.get_ints("perm", [3])[0] == 0
    return keeps_first and all(
        batch and fits(fixed_shape(v), batch[0], longest) for v in _tensors(node)
    )


def _can_be_lifted(node: ir.Node, context: PassContext) -> bool:
    return (
        is_op(node, *LIFTERS)
        and not is_foldable(node)
        and context.may_change(node)
        and all(value.dtype in _FLOATS for value in _tensors(node))
        and all(
            (shape := static_shape(value)) is not None and 0 not in shape
            for value in (*_tensors(node), *node.outputs, *operands(node)[:2])
        )
    )


def _candidates(graph: ir.Graph, context: PassContext) -> list[ir.Node]:
    """The nodes whose layout is wrong, with the views beside them, in the graph's order."""
    liftable = dict.fromkeys(node for node in graph if _can_be_lifted(node, context))
    batches = {(static_shape(v) or (1,))[0] for v in graph.inputs if not is_constant(v)}
    members: set[ir.Node] = set()
    longest = context.traits.max_axis
    for node in liftable:
        shapes = list(map(fixed_shape, _tensors(node)))
        follows = any(source in members for source in node.predecessors())
        if _is_view(node):
            wanted = follows or not _is_native_view(node, longest)
        elif all(shape and fits(shape, shape[0], longest) for shape in shapes):
            # Rows that a reshape moved into the batch can stay where they were instead.
            odd_batch = follows and shapes[0][0] not in batches
            # Between Transposes, an operator may run as it is in the layout that they undo.
            turns = (source for source in node.predecessors() if is_op(source, "Transpose"))
            turned = follows or not all(map(turns_pixels, turns))
            wanted = odd_batch or (
                turned and is_op(node, *_NEED_AXES) and not context.accepts(node)
            )
        else:
            wanted = not context.accepts(node)
        if wanted:
            members.add(node)
    for node in reversed(liftable):
        if _is_view(node) and members.intersection(node.successors()):
            members.add(node)
    return [node for node in liftable if node in members]


def _regions(nodes: Sequence[ir.Node]) -> list[list[ir.Node]]:
    """The connected groups of some nodes, each in their order."""
    group_of: dict[ir.Node, ir.Node | None] = dict.fromkeys(nodes)
    groups: dict[ir.Node | None, list[ir.Node]] = {}
    for first in nodes:
        reached = [first]
        while reached:
            node = reached.pop()
            if node in group_of and group_of[node] is None:
                group_of[node] = first
                reached += [*node.predecessors(), *node.successors()]
        groups.setdefault(group_of[first], []).append(first)
    return list(groups.values())


@dataclass(frozen=True)
class _Border:
    """The tensors that enter and leave a region, by what is on their other side."""

    device: list[ir.Value]
    fallback: list[ir.Value]
    model: list[ir.Value]


def _border(region: Collection[ir.Node], context: PassContext) -> _Border:
    border = _Border([], [], [])
    read = (value for node in region for value in operands(node) if not is_constant(value))
    made = (value for node in region for value in node.outputs)
    for value in dict.fromkeys((*read, *made)):
        source = value.producer()
        others: Iterable[ir.Node] = [source] if source else []
        if source in region:
            others = (n for n in value.consumers() if n not in region and n.graph is not None)
        runs = {rank(value) == 4 and context.can_legalize(other) for other in others}
        border.device.extend([value] * (True in runs))
        border.fallback.extend([value] * (False in runs))
        border.model.extend([value] * (source is None or value.is_graph_output()))
    return border


def _batch(border: _Border, largest: int) -> int:
    """The batch of the layers around a region, which the region has to keep."""
    for value in (*border.device, *border.model, *border.fallback):
        shape = fixed_shape(value)
        if len(shape) > 1 and shape[0] <= largest:
            return shape[0]
    return 1


def _all_work(attempt: Attempt, passes: Callable[[ir.Node], bool]) -> bool:
    """Views are native as they are made, and their neighbours are a later pass's concern."""
    return all(passes(node) for node in attempt.draft.nodes if not _is_view(node))


class _RegionDrafts:
    """Drafts for every node of a region, to be committed together or not at all."""

    def __init__(self, region: Sequence[ir.Node], border: _Border, context: PassContext) -> None:
        self.region, self.context = dict.fromkeys(region), context
        self.border = border
        self.batch = _batch(self.border, context.traits.max_batch)
        self.longest = context.traits.max_axis
        self.leaving = {*self.border.device, *self.border.fallback, *self.border.model}
        self.held: dict[ir.Value, list[View]] = {}
        self.lifted: dict[ir.Node, Attempt] = {}
        for node in region:
            self._lift(node)
        self.failed = self.region.keys() - self.lifted.keys()

    def _lift(self, node: ir.Node) -> None:
        benches: dict[Draft, Workbench] = {}

        def rewrite(node: ir.Node, draft: Draft) -> Outputs:
            bench = benches[draft] = Workbench(draft, self.batch, self.longest, self.held)
            for output, view in zip(node.outputs, LIFTERS[node.op_type](node, bench), strict=False):
                bench.hold(output, view)
            return [bench.plain(v) if v in self.leaving else None for v in node.outputs]

        fix = Fix(lift_to_rank_4.name, "", rewrite=rewrite)
        editor, tried = self.context.editor, []
        for attempt in attempts(fix, node, editor.model.opset_imports, editor.float16):
            tried.append(attempt)
            if _all_work(attempt, self.context.accepts):
                best: Attempt | None = attempt
                break
        else:  # searching for fixes costs far more than trying another layout
            best = next((a for a in tried[:2] if _all_work(a, self.context.can_legalize)), None)
        if best is not None:
            self.lifted[node] = best
            for value, views in benches[best.draft].made.items():
                self.held.setdefault(value, []).extend(views)

    def gains(self) -> bool:
        new = [node for attempt in self.lifted.values() for node in attempt.draft.nodes]
        before = [n for n in self.region if _is_view(n) and not _is_native_view(n, self.longest)]
        after = [n for n in new if _is_view(n) and not _is_native_view(n, self.longest)]
        works = not all(_is_view(node) or self.context.accepts(node) for node in self.region)
        moves = any(is_op(node, "Transpose") for node in before) and not self.border.fallback
        # A border tensor whose batch differs still needs a reshape on the fallback.
        joined = [value for value in self.border.device if fixed_shape(value)[0] == self.batch]
        if len(self.border.fallback) + len(self.border.device) > 2 * len(joined):
            return False
        return works or moves or len(after) < len(before)

    def commit(self) -> None:
        editor = self.context.editor
        # Last first, so that only outside readers are left when a node is replaced.
        for node, attempt in reversed(self.lifted.items()):
            editor.replace(node, attempt.draft, attempt.outputs, attempt.step)
