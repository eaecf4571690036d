"""Give another model's tensors the original's names, where it was written with other ones."""

from collections import defaultdict

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import dependencies
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.verify.flat_graph import Edge, FlatGraph
from opcheck.core.verify.matching import Matching


def aligned(original: ir.Model, other: ir.Model) -> ir.Model:
    """The other model, or a renamed copy. A match is a guess, which the comparison then tests."""
    forms = {node.outputs[0].name: _form(node) for node in original.graph if _data(node)}
    inner = [n for n in other.graph if _data(n) and not n.outputs[0].is_graph_output()]
    kept = sum(forms.get(node.outputs[0].name) == _form(node) for node in inner)
    if 4 * kept >= len(inner):
        return other
    copy = copy_model(other)
    twins = _twins(original, copy)
    for number, value in enumerate(value for node in copy.graph for value in node.outputs):
        if value.name and not value.is_graph_output():
            twin = twins.get(value)
            value.name = twin.name if twin and not twin.is_graph_output() else f"other:{number}"
    return copy


def _twins(old: ir.Model, new: ir.Model) -> dict[ir.Value, ir.Value]:
    """Tensors are twins if paired nodes read them at the same place, whatever made them."""
    matching = Matching(FlatGraph(old, {}), FlatGraph(new, {}))
    read = (pair for vertices in matching.pairs() for pair in matching.operands(*vertices))
    edges = [(a.value, b.value) for a, b in read if isinstance(a, Edge) and isinstance(b, Edge)]
    counterparts: dict[ir.Value, set[ir.Value]] = defaultdict(set)
    for was, now in edges:
        counterparts[was].add(now)
    # A tensor that the other model holds in two forms has no twin: a value that is fed in place of
    # one form would not reach the readers of the other.
    return {
        now: was
        for was, (now, *others) in counterparts.items()
        if not others and was.producer() and was.graph is old.graph
        if (was.dtype, sizes(was)) == (now.dtype, sizes(now))
    }


def _data(node: ir.Node) -> list[ir.Value]:
    return [value for value in dependencies(node) if not is_constant(value)]


def _form(node: ir.Node) -> object:
    return [(value.dtype, sizes(value)) for value in node.outputs]
