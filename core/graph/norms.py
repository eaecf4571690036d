"""Normalizations that are written out, as exporters do below opset 17."""

import onnx_ir as ir

from opcheck.core.graph.constants import uniform_constant
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import is_op, only_consumer, operands, produced_by


def normalization(root: ir.Node) -> list[ir.Node]:
    """The nodes of the one that this Sqrt belongs to, if any."""
    add = produced_by(operands(root)[0], "Add") if is_op(root, "Sqrt") else None
    means = (produced_by(value, "ReduceMean") for value in (add.inputs if add else ()))
    mean = next(filter(None, means), None)
    if not (add and mean and (square := produced_by(mean.inputs[0], "Mul", "Pow"))):
        return []
    shift = produced_by(square.inputs[0], "Sub")
    centre = shift and produced_by(shift.inputs[1], "ReduceMean")
    return list(filter(None, (centre, shift, square, mean, add, root, *root.successors())))


def is_square(node: ir.Node) -> bool:
    return is_op(node, "Pow", "ReduceL2", "ReduceSumSquare") or (
        is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
    )


def mixed_layer_norm(square: ir.Node) -> tuple[ir.DataType, ir.DataType] | None:
    """The types of the input and the scale, if this Pow is in a layer norm where they differ.

    An optimizer that fuses the norm swallows the Casts around it, and so mixes those types.
    """
    if not is_op(square, "Pow") or uniform_constant(square.inputs[1]) != 2:
        return None
    shift = produced_by(_before_a_cast(operands(square)[0]), "Sub")
    centre = shift and produced_by(shift.inputs[1], "ReduceMean")
    if not (shift and centre and (x := operands(shift)[0]) is centre.inputs[0]):
        return None
    node, chain = square, list[ir.Node]()
    while len(chain) < 7 and (reader := only_consumer(node.outputs[0])):
        chain.append(node := reader)
    del chain[4 : 5 if chain[4:] and is_op(chain[4], "Cast") else 4]
    if [each.op_type for each in chain[:6]] != ["ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"]:
        return None
    if not all(1 in map(rank, operands(each)) for each in chain[4:6]):
        return None
    if all(is_op(reader, "Sub") or reader is centre for reader in x.consumers()):
        x = x if x.is_graph_output() else _before_a_cast(x)
    given, scale = x.dtype, chain[4].outputs[0].dtype
    return (given, scale) if given and scale and given != scale else None


def _before_a_cast(value: ir.Value) -> ir.Value:
    cast = produced_by(value, "Cast")
    return operands(cast)[0] if cast else value
