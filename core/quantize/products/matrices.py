"""Find a model's stored matrices, each once, with the nodes that read them in any body."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant, is_constant, is_foldable
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import byte_size, element_count, rank, static_shape
from opcheck.core.graph.walk import all_nodes, is_op, moves_before, operands, produced_by
from opcheck.core.limits import SMALL_BYTES
from opcheck.core.run.tensors import Array

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_SHORTEST_ROW = 16  # of a table; in a shorter one, the scale would take much of what is saved
_LARGEST = 6e4  # a larger number is no weight, but masks something
_UNEVEN = 8  # times the usual size of a feature, which leaves the others 5 bits
# The inputs that take a learned tensor whole. A table of positions is added, or sliced first.
_READ_WHOLE = {
    **dict.fromkeys(("Add", "Einsum", "Gemm", "MatMul"), (0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose"), (1,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2)),
    "Slice": (0,),
}


@dataclass(eq=False)
class Matrix:
    """Weights in rows: one for each result of a product, or for each entry of a table."""

    source: ir.Value
    is_turned: bool  # the rows are the source's columns
    shape: tuple[int, int]
    products: list[ir.Node] = field(default_factory=list)
    lookups: list[ir.Node] = field(default_factory=list)
    others: list[tuple[ir.Node, int]] = field(default_factory=list)  # with the input's position

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def readers(self) -> list[ir.Node]:
        return [*self.products, *self.lookups, *(node for node, _ in self.others)]

    def rows(self) -> Array:
        """They are read anew each time, so that only one matrix is ever in memory."""
        data = constant(self.source)
        assert data is not None
        return data.T if self.is_turned else data.reshape(self.shape)


def is_mostly_products(model: ir.Model) -> bool:
    """Whether they outweigh its convolutions. Those on one row, as a classifier's, do little."""
    nodes = list(all_nodes(model.graph))
    convolutions = _weights([node for node in nodes if is_op(node, "Conv", "ConvTranspose")])
    products = [
        n for n in nodes if _is_product(n) and (not convolutions or rank(operands(n)[0]) != 2)
    ]
    return _weights(products) > convolutions


def matrices_of(model: ir.Model) -> list[Matrix]:
    """In execution order. A table that is stored again for a product, even turned, is one."""
    found: dict[tuple[ir.Value, bool, bool], Matrix] = {}

    def matrix(value: ir.Value, is_turned: bool, shape: tuple[int, ...], whole: bool) -> Matrix:
        made = Matrix(value, is_turned, (shape[0], math.prod(shape[1:])))
        return found.setdefault((value, is_turned, whole), made)

    def two_axes(value: ir.Value, is_turned: bool) -> Matrix:
        shape = (static_shape(value) or ())[:: -1 if is_turned else 1]
        while node := produced_by(value, "Identity", "Transpose"):
            is_turned ^= is_op(node, "Transpose") and list(attribute(node, "perm", ())) != [0, 1]
            value = operands(node)[0]
        return matrix(value, is_turned, shape, False)

    for node in (node for node in all_nodes(model.graph) if not is_foldable(node)):
        if _is_product(node):
            two_axes(operands(node)[1], not attribute(node, "transB", 0)).products.append(node)
        elif _is_lookup(node):
            two_axes(operands(node)[0], False).lookups.append(node)
        else:
            for position, value, shape in _read_whole(node):
                matrix(value, False, shape, True).others.append((node, position))
    return _merged(list(found.values()))


def _merged(matrices: list[Matrix]) -> list[Matrix]:
    """Without repeats, and without those that hold no plain weights."""
    kept, alike = [], dict[object, Matrix]()
    for matrix in matrices:
        if (data := constant(matrix.source)) is None:
            continue
        if not (data.min() > -_LARGEST and data.max() < _LARGEST):
            continue
        rows = data.T if matrix.is_turned else data.reshape(matrix.shape)
        key = matrix if matrix.others else (rows[0].tobytes(), rows[:, 0].tobytes())
        first = alike.setdefault(key, matrix)
        if first is not matrix and np.array_equal(first.rows(), rows):
            first.products += matrix.products
            first.lookups += matrix.lookups
        else:
            kept.append(matrix)
    return kept


def _stored_shape(value: ir.Value | None) -> tuple[int, ...]:
    """Empty unless it is a constant of floats."""
    is_weight = value is not None and is_constant(value) and value.dtype in _FLOATS
    shape = (value and is_weight and static_shape(value)) or ()
    return shape if all(shape) else ()


def _is_product(node: ir.Node) -> bool:
    """A tensor times a stored matrix, and perhaps something to add."""
    if not is_op(node, "Gemm", "MatMul") or is_constant(node.inputs[0]):
        return False
    factors = attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)
    return factors == (1, 1, 0) and len(_stored_shape(node.inputs[1])) == 2


def _is_lookup(node: ir.Node) -> bool:
    if not is_op(node, "Gather") or attribute(node, "axis", 0) not in (0, -2):
        return False
    shape = _stored_shape(table := node.inputs[0])
    return len(shape) == 2 and shape[1] >= _SHORTEST_ROW and _is_large(table)


def _read_whole(node: ir.Node) -> Iterator[tuple[int, ir.Value, tuple[int, int]]]:
    for position in () if node.domain else _READ_WHOLE.get(node.op_type, ()):
        value = node.inputs[position]
        if value is not None and len(shape := _stored_shape(value)) > 1 and _is_large(value):
            size = math.prod(shape)
            length = size // shape[0] if is_op(node, "Conv", "ConvTranspose") else shape[-1]
            if length >= _SHORTEST_ROW:
                yield position, value, (size // length, length)


def _is_large(value: ir.Value | None) -> bool:
    return value is not None and (byte_size(value) or 0) > SMALL_BYTES


def _weights(nodes: list[ir.Node]) -> int:
    return sum(element_count(operands(node)[1]) or 0 for node in nodes)


def reads_raw_features(matrix: Matrix) -> bool:
    """Whether it takes an input whose features, by its weights, differ in scale or lie far from 0.

    Generated inputs do neither, and one grid of 8 bits cannot hold such features.
    """
    first = [
        node for node in matrix.products if moves_before(operands(node)[0])[-1].is_graph_input()
    ]
    if not first:
        return False
    weights = matrix.rows().astype(np.float32)
    gains, spreads = (np.linalg.norm(weights, axis=axis) for axis in (0, 1))
    added = (n for node in first for n in (node, *node.successors()) if is_op(n, "Add", "Gemm"))
    biases = (
        constant(v) for n in added for v in operands(n)[2 * is_op(n, "Gemm") :] if is_constant(v)
    )
    shift = max((np.median(np.abs(bias)) for bias in biases if bias is not None), default=0)
    least = gains[gains > 0].min(initial=np.inf)
    return bool(np.median(gains) > _UNEVEN * least or shift > _UNEVEN * np.median(spreads))
