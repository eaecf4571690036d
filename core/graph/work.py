"""The work in a node or a model. It is counted from shapes, and is the same on every target."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, is_foldable, is_stored
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import byte_size, element_count, is_tensor, sizes, static_shape
from opcheck.core.graph.walk import all_nodes, is_op, operands, optional_input

VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

# Each with the position of its weight.
CONVOLUTIONS = {
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "DeformConv", "FusedConv"), 1),
    "QLinearConv": 3,
}
_MATRIX_PRODUCTS = (
    "DynamicQuantizeMatMul FusedGemm FusedMatMul Gemm MatMul MatMulInteger MatMulIntegerToFloat "
    "MatMulNBits QGemm QLinearMatMul"
)
_PASTS = {  # the input that holds an attention's earlier keys
    "Attention": 4,
    "DecoderMaskedMultiHeadAttention": 5,
    "GroupQueryAttention": 3,
    "MultiHeadAttention": 6,
}
_RECURRENT = ("GRU", "LSTM", "RNN")
PRODUCTS = frozenset((*CONVOLUTIONS, *_MATRIX_PRODUCTS.split(), *_RECURRENT, *_PASTS, "Einsum"))
_MOVE_NOTHING = frozenset((*VIEWS, "Identity", "Shape", "Size"))


@dataclass(frozen=True)
class Work:
    macs: int  # the multiply-adds of convolutions and matrix products
    weight_bytes: int
    moved_bytes: int  # computed tensors, once for each node that writes or reads them


def work_of(graph: ir.Graph) -> Work | None:
    """What one run of a graph computes and moves, or None while its sizes are free.

    A body counts once, and a size that depends on data counts as nothing.
    """
    if has_free_inputs(graph):
        return None
    total, moved = 0, 0
    weights: set[ir.Value] = set()
    for node in all_nodes(graph):
        if is_foldable(node):
            continue
        if (count := macs(node)) is None:
            return None
        total += count
        moved += moved_bytes(node)
        if node.op_type not in _MOVE_NOTHING:
            weights.update(_stored(v) for v in operands(node) if is_constant(v))
    return Work(total, sum(byte_size(weight) or 0 for weight in weights), moved)


def stored_weights(model: ir.Model) -> list[ir.Value]:
    """The constants as a file holds them, whatever the sizes of the inputs."""
    listed = [value for graph in model.graphs() for value in graph.initializers.values()]
    return listed + [n.outputs[0] for n in all_nodes(model.graph) if n.op_type == "Constant"]


def has_free_inputs(graph: ir.Graph) -> bool:
    return any(
        is_tensor(v) and not is_constant(v) and static_shape(v) is None for v in graph.inputs
    )


def moved_bytes(node: ir.Node) -> int:
    """Runtimes fuse Q/DQ nodes with the layers beside them."""
    is_free = node.op_type in (*_MOVE_NOTHING, "DequantizeLinear", "QuantizeLinear")
    values = () if is_free else (*operands(node), *node.outputs)
    return sum(byte_size(value) or 0 for value in values if not is_stored(value))


def _stored(weight: ir.Value) -> ir.Value:
    """A quantized weight counts at the size that it has in the file."""
    node = weight.producer()
    return operands(node)[0] if node and node.op_type == "DequantizeLinear" else weight


def total_macs(nodes: Iterable[ir.Node]) -> int:
    products = (node for node in nodes if node.op_type in PRODUCTS and not is_foldable(node))
    return sum(macs(node) or 0 for node in products)


def macs(node: ir.Node) -> int | None:
    """A node's multiply-accumulates, or None if a size that they depend on is not known."""
    if node.op_type not in PRODUCTS:
        return 0
    shapes = [static_shape(value) for value in operands(node)]
    first = shapes[0] if shapes else None
    if first is not None and node.op_type in _PASTS:
        return _attention_macs(node, first)
    if first is None or len(shapes) < 2:
        return None if len(shapes) > 1 else 0
    if node.op_type == "Einsum":
        return _einsum_macs(node, shapes)
    if node.op_type in _RECURRENT:
        weights = [element_count(value) for value in operands(node)[1:3]]
        return None if None in weights else math.prod(first[:2]) * sum(filter(None, weights))
    if (results := element_count(node.outputs[0])) is None:
        return None
    if (position := CONVOLUTIONS.get(node.op_type)) is not None:
        if position >= len(shapes) or (weight := shapes[position]) is None:
            return None
        places = math.prod(first) if node.op_type == "ConvTranspose" else results
        return places * math.prod(weight[1:])
    turned = "transA" in node.attributes and node.attributes["transA"].value and len(first) > 1
    return results * first[-2 if turned else -1] if first else 0


def _attention_macs(node: ir.Node, first: tuple[int, ...]) -> int | None:
    """Each number of the queries, and each of the result, meets one of every key."""
    projects = bool(node.domain) and node.op_type == "Attention"
    second, pasts = optional_input(node, 1), optional_input(node, _PASTS[node.op_type])
    new = static_shape(second) if second and not projects else first
    old = static_shape(pasts) if pasts else (0, 0)
    weights = element_count(second) if second and projects else 0
    if new is None or old is None or weights is None:
        return None
    if (results := element_count(node.outputs[0])) is None or min(len(new), len(old)) < 2:
        return results and 0
    keys = old[-2] + new[2 if len(new) == 4 else 1]
    if grown := next((static_shape(value) for value in node.outputs[1:2] if value.name), None):
        keys = grown[-2:][0]  # a buffer keeps its length
    is_packed = projects or second is None
    queries = results if is_packed else math.prod(first)
    return (queries + results) * keys + math.prod(first[:-1]) * weights


def _einsum_macs(node: ir.Node, shapes: list[tuple[int, ...] | None]) -> int | None:
    """One for each combination of its indices."""
    terms = str(attribute(node, "equation")).replace(" ", "").partition("->")[0].split(",")
    extents: dict[str | int, int] = {}
    for term, shape in zip(terms, shapes, strict=False):
        if shape is None:
            return None
        head, _, rest = term.partition("...")
        unnamed = range(len(shape) - len(head) - len(rest), 0, -1)
        labels: list[str | int] = [*head, *unnamed, *rest]
        for label, size in zip(labels, shape, strict=False):
            extents[label] = max(extents.get(label, 0), size)
    return math.prod(extents.values())


def is_depthwise(node: ir.Node) -> bool:
    """Whether it is a convolution with one filter for each channel."""
    if not is_op(node, "Conv", "ConvTranspose") or (groups := attribute(node, "group", 1)) == 1:
        return False
    return (sizes(operands(node)[1]) or ())[:2] == (groups, 1)
