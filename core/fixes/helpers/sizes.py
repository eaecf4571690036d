"""Sizes, shapes and indices for fixes that must also serve sizes known only at run time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant
from opcheck.core.graph.values import rank, sizes
from opcheck.core.limits import MAX_TABLE_LENGTH
from opcheck.core.rewrite.draft import Draft, known, require

# A number, or an int64 scalar that the model computes.
Size = int | ir.Value


def size_of(draft: Draft, x: ir.Value, axis: int) -> Size:
    size = known(sizes(x), "the rank")[axis]
    return draft.op("Gather", draft.op("Shape", x), draft.ints(axis)) if size is None else size


def sizes_of(draft: Draft, x: ir.Value, axes: Sequence[int] | None = None) -> list[Size]:
    every = range(known(rank(x), "the rank"))
    return [size_of(draft, x, axis) for axis in (every if axes is None else axes)]


def as_value(draft: Draft, size: Size) -> ir.Value:
    return size if isinstance(size, ir.Value) else draft.ints(size)


@dataclass(frozen=True)
class Arithmetic:
    """Integer arithmetic that adds nodes only where an operand is not a plain number."""

    draft: Draft

    def add(self, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return a if b == 0 else b if a == 0 else self._op("Add", a, b)

    def sub(self, a: Size, b: Size) -> Size:
        return self.add(a, -b) if isinstance(b, int) else self._op("Sub", a, b)

    def mul(self, *factors: Size) -> Size:
        product: Size = 1
        for factor in factors:
            if isinstance(product, int) and isinstance(factor, int):
                product *= factor
            elif factor != 1:
                product = factor if product == 1 else self._op("Mul", product, factor)
        return product

    def div(self, a: Size, b: Size) -> Size:
        """The quotient of two numbers that are not negative, rounded down."""
        if isinstance(a, int) and isinstance(b, int):
            return a // b
        return a if b == 1 else self._op("Div", a, b)

    def least(self, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self._op("Where", self._op("Less", a, b), a, b)

    def most(self, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return self._op("Where", self._op("Less", a, b), b, a)

    def count_to(self, size: Size) -> ir.Value:
        """0, 1, ... size - 1."""
        if isinstance(size, int):
            require(size <= MAX_TABLE_LENGTH, "an axis is too long to tabulate")
            return self.draft.ints(np.arange(size))
        return self._op("Range", 0, size, 1)

    def _op(self, op_type: str, *operands: Size) -> ir.Value:
        return self.draft.op(op_type, *(as_value(self.draft, v) for v in operands))


def shape_from(draft: Draft, *lengths: Size) -> ir.Value:
    if all(isinstance(length, int) for length in lengths):
        return draft.ints(lengths)  # type: ignore[arg-type]
    parts = [
        draft.ints([n]) if isinstance(n, int) else draft.op("Unsqueeze", n, axes=[0])
        for n in lengths
    ]
    return parts[0] if len(parts) == 1 else draft.op("Concat", *parts, axis=0)


def reshaped(draft: Draft, x: ir.Value, *lengths: Size) -> ir.Value:
    numbers = [length for length in lengths if isinstance(length, int)]
    if len(numbers) == len(lengths):
        return draft.reshape(x, numbers)
    keeps_zero = 1 if draft.opset >= 14 and -1 not in numbers else None
    result = draft.op("Reshape", x, shape_from(draft, *lengths), allowzero=keeps_zero)
    result.shape = ir.Shape(n if isinstance(n, int) and n >= 0 else None for n in lengths)
    return result


def broadcast_along(draft: Draft, vector: ir.Value, axis: int, count: int) -> ir.Value:
    """Line a tensor's first axis up with one of `count` axes, for broadcasting."""
    after = count - axis - known(rank(vector), "the rank")
    if after <= 0:
        return vector
    if vector.const_value is not None and vector.producer() is None:
        data = vector.const_value.numpy()
        return draft.constant(data.reshape(*data.shape, *[1] * after), vector.dtype)
    first = rank(vector) or 0
    return draft.op("Unsqueeze", vector, axes=list(range(first, first + after)))


def tabulated(
    draft: Draft, fixed: bool, build: Callable[[Draft], Sequence[ir.Value]]
) -> Sequence[ir.Value]:
    """Tensors that follow from sizes alone: constants if the sizes are fixed, else their nodes."""
    if not fixed:
        return build(draft)
    values = build(Draft({"": 17}))
    return [draft.constant(known(constant(v), "an index table"), v.dtype) for v in values]
