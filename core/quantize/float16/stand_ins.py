"""Inner tensors that stand in for outputs which the inputs do not bring out.

A detector finds nothing in noise, so its outputs cannot show what float16 does to it. Its last
layers' results are judged in their place, and all that follows those stays in float32.
"""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from opcheck.core.graph.cut import cut_at, tensors_before
from opcheck.core.graph.walk import operands, with_inner_nodes
from opcheck.core.graph.work import PRODUCTS
from opcheck.core.loss.origins import behind_selections
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.run.extract import cone


def suppressed_outputs(graph: ir.Graph) -> list[str]:
    """The outputs that non-maximum suppression has chosen, with no layer after any selection."""
    behind, found = behind_selections(graph), []
    for name in (value.name or "" for value in graph.outputs):
        nodes = (node for node in _leading_to(graph, [name]) if node in behind)
        ops = {inner.op_type for node in nodes for inner in with_inner_nodes(node)}
        found += [name] * ("NonMaxSuppression" in ops and ops.isdisjoint(PRODUCTS))
    return found


def post_processing(graph: ir.Graph, outputs: Collection[str]) -> set[ir.Node]:
    """The nodes that select these outputs' rows, or only pass on what was selected."""
    behind = behind_selections(graph)
    return {node for node in _leading_to(graph, outputs) if behind.get(node)}


def ends_before(graph: ir.Graph, tail: Iterable[ir.Node]) -> list[ir.Value]:
    """The float tensors that enter the tail, and the outputs that do not pass through it."""
    values = tensors_before(graph, tail)
    return [value for value in values if value.dtype and value.dtype.is_floating_point()]


def ended_at(model: ir.Model, ends: Sequence[ir.Value]) -> ir.Model:
    """A copy that gives those tensors of a related model, under the names that they have there."""
    copy = copy_model(model)
    named = {value.name: value for node in copy.graph for value in node.outputs}
    nodes = {node.name: node for node in copy.graph}

    def twin(end: ir.Value) -> ir.Value:
        """A conversion renames a tensor, but not the nodes that write and read it."""
        if end.name in named:
            return named[end.name]
        if (writer := end.producer()) and writer.name in nodes:
            return nodes[writer.name].outputs[end.index() or 0]
        reader, index = next(use for use in end.uses() if use.node.name in nodes)
        return operands(nodes[reader.name])[index]

    twins = {end.name: twin(end) for end in ends}
    for name, value in twins.items():
        if value.name != name:
            twins[name] = ir.Value(name=name, type=value.type, shape=value.shape)
            copy.graph.append(ir.Node("", "Identity", [value], outputs=[twins[name]]))
    cut_at(copy.graph, list(twins.values()), keep_inputs=True)
    return copy


def _leading_to(graph: ir.Graph, outputs: Collection[str]) -> tuple[ir.Node, ...]:
    return cone([value for value in graph.outputs if value.name in outputs], lambda _: False).nodes
