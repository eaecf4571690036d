"""A node's neighbours as ONNX Runtime's optimizer sees them, once idle nodes are gone."""

from collections.abc import Collection

import onnx_ir as ir

from opcheck.core.graph.constants import constant, is_constant, is_foldable
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import is_op, operands

_MOVERS = "MaxPool", "Reshape", "Squeeze", "Unsqueeze"


def _is_idle(node: ir.Node, wanted: Collection[str]) -> bool:
    """A Reshape that changes nothing stays, unless a Transpose takes it in."""
    if is_op(node, "Reshape") and "Transpose" in wanted:
        return sizes(operands(node)[0]) == sizes(node.outputs[0])
    is_plain = is_op(node, "Cast", "Dropout", "Identity")
    return is_plain and operands(node)[0].dtype == node.outputs[0].dtype


def source(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes a value while the model runs, if it is one of those operators."""
    node = value.producer() if value is not None else None
    while node is not None and _is_idle(node, op_types):
        node = operands(node)[0].producer()
    return node if node and is_op(node, *op_types) and not is_foldable(node) else None


def partner(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """As `source`, if nothing else reads its result, so that a fusion may remove it."""
    node = source(value, *op_types)
    if node is None or value is None:
        return None
    return None if _is_shared(value) or _is_shared(node.outputs[0]) else node


def is_folded_reshape(value: ir.Value) -> bool:
    """Whether a value is a constant reshaped to sizes of which just one is computed.

    The optimizer makes that size -1, and then the result constant.
    """
    reshape = source(value, "Reshape")
    if reshape is None or not is_constant(reshape.inputs[0]):
        return False
    concat = partner(reshape.inputs[1], "Concat")
    pieces = operands(concat) if concat else []
    free = [piece for piece in pieces if (data := constant(piece)) is None or -1 in data]
    return len(free) == 1 and sizes(free[0]) == (1,)


def mover(value: ir.Value | None) -> ir.Node | None:
    """The source of a value, if it only moves data, so that Q/DQ nodes are copied past it."""
    return source(value, *_MOVERS) or source(value, "Transpose")


def dequantizer(value: ir.Value | None) -> ir.Node | None:
    """The DequantizeLinear before a value, or before the nodes that have moved it."""
    while node := mover(value):
        value = node.inputs[0]
    return source(value, "DequantizeLinear")


def _is_shared(value: ir.Value) -> bool:
    """A draft does not count, since it stands in for a reader or comes before one."""
    return value.is_graph_output() or sum(n.graph is not None for n in value.consumers()) > 1


def times_read(value: ir.Value) -> int:
    """Each place in a node counts. The readers of an idle node count in its place."""
    readers = (node for node, _ in value.uses() if node.graph is not None)
    return sum(times_read(node.outputs[0]) if _is_idle(node, ()) else 1 for node in readers)


def stored_operand(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """A node's computed operand and its constant one, or None unless it has one of each."""
    given = operands(node)
    if len(given) != 2 or is_constant(given[0]) == is_constant(given[1]):
        return None
    return (given[1], given[0]) if is_constant(given[0]) else (given[0], given[1])
