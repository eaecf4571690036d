"""How large a model's integers become, as far as its constants and its samples show.

Nearly every int64 tensor holds sizes or token numbers, so a fault that needs huge values is
reported only on such evidence. It is an estimate, where `value_range` is a proof.
"""

import math
import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant, is_constant, small_constant, uniform_constant
from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, sizes
from opcheck.core.graph.walk import is_op, operands

_Sizes = tuple[int | None, ...] | None

SAMPLED = "opcheck.largest_integers"  # in a graph's `meta`: by input, over the user's samples
ASSUMED = 65535  # for an array of integers of which nothing is known
MOST_SIZES = 4  # so few integers are sizes or switches
_ASSUMED_SIZE, _ASSUMED_FLOAT = 4096, 255
_ASSUMED_KEY = 2.0**41  # milliseconds since 1970
_HEADROOM, _INT32_MAX = 4, 2**31 - 1  # over the samples
_OPEN_END = 2.0**63  # the type's extremes only stand for "no limit"
_DEEPEST, _NOT_WORTH_A_PROOF = 32, 128
_SMALL = re.compile("mask|type_id|segment|len", re.IGNORECASE)
_KEYS = re.compile("hash|stamp|uuid", re.IGNORECASE)
_FROM_THE_FIRST = (
    *("Abs", "Cast", "Ceil", "Clip", "Compress", "Expand", "Flatten", "Floor", "Gather"),
    *("GatherElements", "GatherND", "Identity", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu"),
    *("Reshape", "Round", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_FROM_ANY = ("BitwiseOr", "BitwiseXor", "Concat", "Max", "Min", "Range", "Where")
_ARITHMETIC = (
    *("Add", "BitwiseAnd", "CumSum", "Div", "MatMul", "Mod", "Mul", "Pow", "ReduceL1"),
    *("ReduceSum", "Sub", "Sum"),
)


def magnitude(value: ir.Value, assumes: bool = True) -> float:
    """An estimate of how large a tensor's values become.

    With `assumes`, samples get headroom, and inputs that have none get a size by their kind.
    """
    found: dict[ir.Value, float] = {}

    def of(value: ir.Value, depth: int) -> float:
        if value not in found:
            node = value.producer()
            if is_constant(value):
                found[value] = _of_constant(value)
            elif node is None:
                found[value] = _of_input(value, assumes)
            elif depth > _DEEPEST or not is_op(node, *_FROM_THE_FIRST, *_FROM_ANY, *_ARITHMETIC):
                found[value] = 1.0
            else:
                data = operands(node)[: 1 if node.op_type in _FROM_THE_FIRST else None]
                found[value] = _of_node(node, [of(each, depth + 1) for each in data], assumes)
        return found[value]

    return of(value, 0)


def _of_node(node: ir.Node, given: list[float], assumes: bool) -> float:
    x, y = operands(node)[0], node.outputs[0]
    if is_op(node, "Add", "Sub", "Sum"):
        return sum(given)
    if is_op(node, "MatMul", "Mul"):
        return math.prod(given) * ((sizes(x) or (1,))[-1] or 1 if is_op(node, "MatMul") else 1)
    if is_op(node, "Div"):
        return given[0] / abs(uniform_constant(node.inputs[1]) or 1)
    if is_op(node, "BitwiseAnd", "Mod"):
        return min(given) if is_constant(node.inputs[1]) else given[0]
    if is_op(node, "Pow"):
        exponent = given[1] if is_constant(node.inputs[1]) else 1.0
        with np.errstate(over="ignore"):
            return float(np.float64(given[0]) ** exponent)
    if is_op(node, "CumSum", "ReduceL1", "ReduceSum"):
        return given[0] * _terms(node, assumes)
    if is_op(node, "Min"):  # an upper bound makes nothing larger
        pairs = zip(operands(node), given, strict=True)
        given = [size for each, size in pairs if (uniform_constant(each) or 0) <= 0] or given
    if is_op(node, "Cast", "Clip", "Min") and max(given) > _NOT_WORTH_A_PROOF:
        return min(max(given), max(map(abs, value_range(y))))
    return max(given)


def _of_constant(value: ir.Value) -> float:
    is_table = value.dtype == ir.DataType.INT64 and value.const_value is not None
    data = constant(value) if is_table else small_constant(value)
    if data is None or data.dtype.kind not in "fiu":
        return 1.0
    numbers = np.abs(data.astype(np.float64))
    return float(numbers.max(initial=0, where=numbers < _OPEN_END))


def _of_input(value: ir.Value, assumes: bool) -> float:
    sampled: dict[str, float] = value.graph.meta.get(SAMPLED, {}) if value.graph else {}
    seen, name = sampled.get(value.name or ""), value.name or ""
    if not assumes or _SMALL.search(name):
        return 1.0 if seen is None else seen
    if not (value.dtype and value.dtype.is_integer()):
        return _ASSUMED_FLOAT
    if rows := min(_tables(value), default=0):  # samples lack most tokens
        return max(rows, seen or 0)
    if seen is not None:
        return max(seen, min(seen * _HEADROOM, _INT32_MAX))
    wrapped = (n.outputs[0] for n, index in value.uses() if not index and is_op(n, "Mod"))
    if _KEYS.search(name) or any(any(_tables(each)) for each in wrapped):  # as a hash is
        return _ASSUMED_KEY
    return _ASSUMED_SIZE if (element_count(value) or math.inf) <= MOST_SIZES else ASSUMED


def _tables(value: ir.Value) -> Iterator[int]:
    """The rows of each that it looks up."""
    for node in (node for node, index in value.uses() if index == 1 and is_op(node, "Gather")):
        shape = sizes(operands(node)[0])
        yield (shape and shape[attribute(node, "axis")]) or ASSUMED


def sizes_around_sum(node: ir.Node) -> tuple[_Sizes, _Sizes]:
    """The sizes before and after a sum. A CumSum counts as the sum of its one axis."""
    before = sizes(operands(node)[0])
    if before and is_op(node, "CumSum"):
        return (before[int(uniform_constant(node.inputs[1]) or 0) % len(before)],), ()
    return before, sizes(node.outputs[0])


def _terms(node: ir.Node, assumes: bool) -> float:
    """Of a sum. With `assumes`, a free axis is `ASSUMED` long."""
    before, after = (each or () for each in sizes_around_sum(node))
    is_free = assumes and before.count(None) > after.count(None)
    fixed = math.prod(filter(None, before)) / math.prod(filter(None, after))
    return fixed * (ASSUMED if is_free else 1)
