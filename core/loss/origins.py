"""What the graph says about an output: the layer that ends it, and any selection before it."""

import re
from collections.abc import Collection, Iterator

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.walk import dependencies, is_op, operands, with_inner_nodes
from opcheck.core.graph.work import PRODUCTS

# After these, the least change of a value can add, drop or reorder results.
SELECTING = ("Compress", "NonMaxSuppression", "NonZero", "TopK", "Unique")
_MOVING = (
    *("Cast", "Concat", "DequantizeLinear", "Dropout", "Flatten", "Gather", "Identity"),
    *("GatherElements", "GatherND", "TopK"),
    *("QuantizeLinear", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Transpose"),
    *("Unsqueeze", "Upsample", "ZipMap"),
)
_SHIFTING = ("Add", "BatchNormalization", "Div", "Mul", "Sub")
_FURTHEST = 64  # nodes


def is_named(value: ir.Value, *stems: str) -> bool:
    """Whether a word of its name begins with one of the stems."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", value.name or "")
    return any(word.lower().startswith(stems) for word in words)


def last_ops(output: ir.Value) -> set[str]:
    """The operators that compute it, past those that only move, scale or shift the values."""
    found, values = set(), [output]
    for value in values:
        node = value.producer()
        data = [each for each in operands(node) if not is_constant(each)] if node else []
        if node is None or not data or len(values) > _FURTHEST:
            found.add(node.op_type if node else "")
        elif node.op_type in _MOVING:
            values += data if is_op(node, "Concat") else data[:1]
        elif is_op(node, *_SHIFTING) and len(data) == 1:
            values += data
        else:
            found.add(node.op_type)
    return found


def behind_selections(graph: ir.Graph) -> dict[ir.Node, bool]:
    """The nodes that select by the data's values, or read what was selected.

    Each comes with whether it only post-processes the selection: no layer has computed on it.
    """
    found: dict[ir.Node, bool] = {}
    computed = set[ir.Value]()  # from float data, and not from sizes or token numbers
    for node in graph:
        reads = dependencies(node)
        before = [found[maker] for value in reads if (maker := value.producer()) in found]
        if not is_op(node, "Shape", "Size") and any(
            value in computed or _is_float_data(value) for value in reads
        ):
            computed.update(node.outputs)
        if node.outputs[0] in computed and any(_selections_in(node)):
            found[node] = True
        elif before:
            found[node] = any(before) and node.op_type not in PRODUCTS
    return found


def tail_before(graph: ir.Graph, outputs: Collection[str]) -> set[ir.Node]:
    """The nodes between these outputs and the last layers that come before any selection."""
    behind = behind_selections(graph)
    found: set[ir.Node] = set()
    pending = [value.producer() for value in graph.outputs if value.name in outputs]
    while pending:
        node = pending.pop()
        if node and node not in found and (node in behind or node.op_type not in PRODUCTS):
            found.add(node)
            if node.op_type not in ("Shape", "Size"):
                pending += (v.producer() for v in dependencies(node) if not is_constant(v))
    return found


def _selections_in(node: ir.Node) -> Iterator[bool]:
    return (is_op(each, *SELECTING) for each in with_inner_nodes(node))


def _is_float_data(value: ir.Value) -> bool:
    return bool(value.dtype and value.dtype.is_floating_point()) and not is_constant(value)
