"""Prove from a model's weights and norms that a tensor stays within float16, whatever the input.

This adds rules that read whole weights to those of `value_range`, so it is asked only about the
tensors that come near the end of the range.
"""

import math

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant, is_constant
from opcheck.core.graph.emptiness import reduced_axes
from opcheck.core.graph.norms import normalization
from opcheck.core.graph.ranges import UNBOUNDED, Range, value_range
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, sizes
from opcheck.core.graph.walk import is_op, operands, optional_input, produced_by
from opcheck.core.run.tensors import Array

_ROUNDING = 1 + 2.0**-8
_MOST_LAYERS = 8  # each loosens the bound, so more prove nothing

# A vector no longer than the root of its size, times a gain and plus a shift for each element.
Normed = tuple[Array, Array]


class Bounds:
    def __init__(self) -> None:
        self._found: dict[ir.Value, Range | None] = {}
        self._depth = 0

    def peak(self, value: ir.Value) -> float:
        """No input makes a larger magnitude. Infinite where that cannot be shown."""
        return max(map(abs, value_range(value, float16=True, known=self._known)))

    def _known(self, value: ir.Value) -> Range | None:
        if value not in self._found:
            if self._depth >= _MOST_LAYERS:
                return UNBOUNDED
            self._depth += 1
            size = self._by_rule(value)
            self._depth -= 1
            self._found[value] = None if size is None else (-size * _ROUNDING, size * _ROUNDING)
        return self._found[value]

    def _by_rule(self, value: ir.Value) -> float | None:
        node = value.producer()
        if node is None or is_constant(value) or value.index():
            return None
        if normed := _normed(value):
            gain, shift = normed
            return float((np.abs(gain) * math.sqrt(len(gain)) + np.abs(shift)).max())
        if is_op(node, "Gather") and (table := constant(node.inputs[0])) is not None:
            return float(max(-table.min(initial=0), table.max(initial=0)))
        if is_op(node, "ReduceSum") and (results := element_count(value)):
            terms = element_count(operands(node)[0]) or math.inf
            return max(self.peak(operands(node)[0]), 1) * terms / results
        return self._of_product(node) if is_op(node, "Conv", "Gemm", "MatMul") else None

    def _of_product(self, node: ir.Node) -> float:
        x, weight, bias = operands(node)[0], operands(node)[1], optional_input(node, 2)
        normed = None if is_op(node, "Conv") or attribute(node, "transA") else _normed(x)
        size = 0.0 if normed else self.peak(x)
        if math.isinf(size) or (data := constant(weight)) is None or data.ndim < 2:
            return math.inf
        if is_op(node, "Conv") or attribute(node, "transB"):
            data = data.reshape(len(data), -1).T
        data = data.astype(np.float32, copy=False)  # a column for each result
        if normed:
            gain, shift = normed
            lengths = np.linalg.norm(data * gain[:, None], axis=-2)
            sums = lengths * math.sqrt(len(gain)) + np.abs(shift @ data)
        else:
            sums = size * np.abs(data).sum(-2)
        alpha, beta = (abs(float(attribute(node, name, 1.0))) for name in ("alpha", "beta"))
        return float(sums.max(initial=0)) * alpha + (0 if bias is None else self.peak(bias) * beta)


def _normed(value: ir.Value) -> Normed | None:
    """If each row along the last axis is a normalized vector, scaled and shifted."""
    node, shape = value.producer(), sizes(value)
    if node is None or not shape or not (width := shape[-1]):
        return None

    def row(given: ir.Value | None) -> Array | None:
        data = np.zeros(1) if given is None else constant(given)
        if data is None or data.shape not in ((), (1,), (width,)):
            return None
        return np.broadcast_to(data, width).astype(np.float32)

    if is_op(node, "LayerNormalization", "RMSNormalization"):
        gain, shift = row(node.inputs[1]), row(optional_input(node, 2))
        is_last = attribute(node, "axis") in (-1, len(shape) - 1)
        return (gain, shift) if is_last and gain is not None and shift is not None else None
    if is_op(node, "Div") and _divides_by_its_norm(node):
        return np.ones(width, np.float32), np.zeros(width, np.float32)
    for data, other in (operands(node), operands(node)[::-1]) if is_op(node, "Add", "Mul") else ():
        if (by := row(other)) is not None and sizes(data) == shape and (inner := _normed(data)):
            gain, shift = inner
            return (gain * by, shift * by) if is_op(node, "Mul") else (gain, shift + by)
    return None


def _divides_by_its_norm(division: ir.Node) -> bool:
    """As in x / Sqrt(ReduceMean(x * x) + epsilon), with the mean along the last axis."""
    x, divisor = operands(division)
    parts = normalization(root) if (root := produced_by(divisor, "Sqrt")) else []
    if not (root and parts):
        return False
    square, mean, add = parts[parts.index(root) - 3 : parts.index(root)]
    other = operands(square)[1]
    is_square = other is x if is_op(square, "Mul") else value_range(other) == (2, 2)
    epsilon = operands(add)[add.inputs[0] is mean.outputs[0]]
    is_by_row = reduced_axes(mean) == [len(sizes(x) or ()) - 1] and attribute(mean, "keepdims")
    return bool(square.inputs[0] is x and is_square and is_by_row and value_range(epsilon)[0] >= 0)
