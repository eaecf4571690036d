"""Make a pass of a rewrite of one node, so that no target is offered it as a repair."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from opcheck.core.graph.constants import is_foldable, uniform_constant
from opcheck.core.graph.values import element_count
from opcheck.core.graph.walk import all_nodes, is_op, is_used, operands, produced_by
from opcheck.core.passes.listed_weights import may_be_overridden
from opcheck.core.passes.quantized import has_expanded_weights
from opcheck.core.rewrite.draft import drafting, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Attempt, Fix, Rewrite, attempts, fix
from opcheck.core.rewrite.passes import PassContext


def tuning(
    ops: str | Sequence[str], exactness: Exactness, examples: Sequence[str]
) -> Callable[[Rewrite], Fix]:
    """Declare a fix that only `--faster` applies, for a target that names it in its traits."""

    def declare(rewrite: Rewrite) -> Fix:
        local = fix(ops, exactness, examples)(rewrite)
        return replace(local, run=partial(_apply, local))

    return declare


def _apply(local: Fix, context: PassContext) -> None:
    editor = context.editor
    for node in reversed([n for n in all_nodes(editor.model.graph) if is_op(n, *local.ops)]):
        if is_foldable(node) or not context.may_change(node) or _is_quantized(node):
            continue
        if not any(map(is_used, node.outputs)):
            continue
        with drafting():
            for way in attempts(local, node, editor.model.opset_imports, False):
                gone = _freed(node, way)
                read = (value for old in gone for value in operands(old))
                if may_be_overridden(editor.model, read) or any(map(has_expanded_weights, gone)):
                    continue
                if all(map(context.accepts, (node, *way.draft.nodes))):
                    feeders = node.predecessors()
                    step = replace(way.step, added_nodes=len(way.draft.nodes) - len(gone))
                    editor.replace(node, way.draft, way.outputs, step)
                    editor.remove_unused(feeders)
                    break


def _freed(node: ir.Node, way: Attempt) -> set[ir.Node]:
    """The nodes that no longer run once this one is replaced."""
    gone, pending = {node}, operands(node)
    while pending:
        value = pending.pop()
        feeder, is_kept = value.producer(), value.is_graph_output() or value in way.outputs
        if feeder and not (is_kept or is_foldable(feeder)) and gone.issuperset(value.consumers()):
            gone.add(feeder)
            pending += operands(feeder)
    return gone


def _is_quantized(node: ir.Node) -> bool:
    """The runtime matches such a node, as it stands, with an integer kernel."""
    return any(produced_by(value, "DequantizeLinear") for value in operands(node))


def float32(value: ir.Value) -> ir.Value:
    require(value.dtype == ir.DataType.FLOAT, "it is not float32")
    return value


def number_in(value: ir.Value) -> float | None:
    return uniform_constant(value) if element_count(value) == 1 else None
