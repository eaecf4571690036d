"""A node's neighbours as ONNX Runtime's optimizer sees them, once idle nodes are gone."""

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, is_foldable
from opcheck.core.graph.walk import is_op, only_consumer, operands


def _is_idle(node: ir.Node | None) -> bool:
    if node is None or not is_op(node, "Cast", "Dropout", "Identity"):
        return False
    return operands(node)[0].dtype == node.outputs[0].dtype


def source(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes a value while the model runs, if it is one of those operators."""
    node = value.producer() if value is not None else None
    while node is not None and _is_idle(node):
        node = operands(node)[0].producer()
    return node if node and is_op(node, *op_types) and not is_foldable(node) else None


def partner(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """As `source`, if nothing else reads its result, so that a fusion may remove it."""
    node = source(value, *op_types)
    if node is None or value is None:
        return None
    # A draft is read by no node of the graph, and stands in for the one that reads its inputs.
    return node if all(only_consumer(each) for each in (value, node.outputs[0])) else None


def stored_operand(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """Of a node with two operands, one that is computed and one that is constant."""
    given = operands(node)
    if len(given) != 2 or is_constant(given[0]) == is_constant(given[1]):
        return None
    return (given[1], given[0]) if is_constant(given[0]) else (given[0], given[1])
