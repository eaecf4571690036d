"""Say so first when a model as a whole suits the DLA badly."""

import onnx_ir as ir

from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.walk import all_nodes, is_op, operands, produced_by
from opcheck.targets.dla.lowering import is_shuffle
from opcheck.targets.dla.rules.tensors import is_weight

_FUSED_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention", "QAttention")
_PRODUCTS = ("Einsum", "MatMul", "MatMulInteger")
_MAX_STEPS_TO_PRODUCT = 5  # room for a scale, a bias, a mask and casts


def headline(graph: ir.Graph) -> str | None:
    nodes = [node for node in all_nodes(graph) if not is_foldable(node)]
    blocks = sum(map(_is_attention, nodes))
    if not blocks:
        return None
    convolutions = sum(is_op(node, "Conv", "ConvTranspose") for node in nodes)
    cause = f"it cannot run the {blocks} attention block{'s' * (blocks > 1)}"
    if convolutions > 8 * blocks:
        return f"Part of this model suits the DLA badly: {cause}. The convolutions can stay on it."
    return f"This model suits the DLA badly: {cause} of this transformer. Use --target trt."


def attention_part(graph: ir.Graph) -> set[ir.Node]:
    """The attention blocks, and all that joins them up to the nearest convolutional layers."""
    if not (pending := list(filter(_is_attention, graph))):
        return set()
    convolutional: set[ir.Node] = set()
    for node in graph:
        follows = any(source in convolutional for source in node.predecessors())
        keeps_layout = not is_shuffle(node) and node.op_type not in _PRODUCTS
        if is_op(node, "Conv", "ConvTranspose") or (follows and keeps_layout):
            convolutional.add(node)
    part: set[ir.Node] = set()
    while pending:
        node = pending.pop()
        if node not in part and node not in convolutional and not _is_about_shapes(node):
            part.add(node)
            pending += [*node.predecessors(), *node.successors()]
    return part


def _is_about_shapes(node: ir.Node) -> bool:
    return is_foldable(node) or is_op(node, "Shape")


def _is_attention(node: ir.Node) -> bool:
    """A fused attention operator, or a Softmax of the product of two computed tensors."""
    if node.op_type in _FUSED_ATTENTION:
        return True
    if not is_op(node, "Softmax"):
        return False
    frontier = operands(node)
    for _ in range(_MAX_STEPS_TO_PRODUCT):
        products = filter(None, (produced_by(value, *_PRODUCTS) for value in frontier))
        if any(not any(map(is_weight, operands(product)[:2])) for product in products):
            return True
        steps = (produced_by(v, "Add", "Cast", "Div", "Mul", "Reshape", "Where") for v in frontier)
        frontier = [value for step in steps if step for value in operands(step)]
    return False
