"""Products with a constant matrix, as convolutions."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.fixes.helpers.layers import conv, filled_shape, floating, times, weights_later
from opcheck.core.fixes.helpers.tensors import transpose
from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import static_shape
from opcheck.core.graph.walk import operands, optional_input, produced_by
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

Matrix = Callable[[], NDArray[np.float64]]


@fix(
    "Gemm",
    Exactness.ROUNDING,
    examples=[
        "(float[1,2] x) => (float[1,3] y) <float[3,2] w = {1,2,3,-4,5,6}, float[3] b = {1,2,3}>"
        "{ y = Gemm<transB=1>(x, w, b) }",
        "(float[2,4] x) => (float[4,3] y) <float[2,3] w = {1,2,3,-4,5,6}, float b = {1}>"
        "{ y = Gemm<transA=1, alpha=0.5, beta=2.0>(x, w, b) }",
        "(float[4,2] x, float[4,1] c) => (float[4,3] y) <float[2,3] w = {1,2,3,-4,5,6}>"
        "{ y = Gemm<beta=2.0>(x, w, c) }",
        "(float[2,2,1,3] x) => (float[2,1] y) <float[6,1] w = {1,2,3,-4,5,6}>"
        "{ f = Flatten(x) y = Gemm(f, w) }",
    ],
)
def gemm_to_conv(node: ir.Node, draft: Draft) -> Outputs:
    """A Gemm with constant weights is a Conv, with the rows as the batch.

    After a Flatten, the kernel covers the whole image and the Flatten is not needed.
    """
    x, w = operands(node)[:2]
    require(is_constant(w), "its weights are computed at run time")
    alpha, beta, flipped = (attribute(node, name) for name in ("alpha", "beta", "transB"))
    x = transpose(draft, floating(x), [1, 0] if attribute(node, "transA") else [0, 1])
    require(len(filled_shape(x)) == len(filled_shape(w)) == 2, "they are not matrices")
    rows, columns = fixed_shape(x)[0], fixed_shape(w)[0 if flipped else 1]
    require(fixed_shape(x)[1] == fixed_shape(w)[1 if flipped else 0], "the shapes do not fit")
    addend = optional_input(node, 2) if beta else None
    bias = None
    if addend is not None and is_constant(addend) and math.prod(fixed_shape(addend)[:-1]) == 1:
        require(math.prod(fixed_shape(addend)) in (1, columns), "the shapes do not fit")
        row, addend = weights_later(addend), None
        bias = draft.lazy(
            lambda: np.broadcast_to(beta * row().ravel(), columns),
            [columns],
            element_type(x),
        )
    read = weights_later(w)
    y = _rows(draft, x, lambda: alpha * (read() if flipped else read().T), columns, bias)
    if addend is not None:
        addend = draft.reshape(addend, [*(1, 1, *fixed_shape(addend))[-2:], 1, 1])
        y = draft.op("Add", y, times(draft, addend, beta))
    return [draft.reshape(y, [rows, columns])]


@fix(
    "MatMul",
    Exactness.ROUNDING,
    examples=[
        "(float[4,2] x) => (float[4,3] y) <float[2,3] w = {1,2,3,-4,5,6}> { y = MatMul(x, w) }",
        "(float[2,4,2] x) => (float[2,4,3] y) <float[2,3] w = {1,2,3,-4,5,6}> { y = MatMul(x, w) }",
        "(float[1,3,4,2] x) => (float[1,3,4,3] y) <float[1,2,3] w = {1,2,3,-4,5,6}>"
        "{ y = MatMul(x, w) }",
        "(float[2,4,3] x) => (float[2,4] y) <float[3] w = {1,2,-3}> { y = MatMul(x, w) }",
        "(float[2] x) => (float[3] y) <float[2,3] w = {1,2,3,-4,5,6}> { y = MatMul(x, w) }",
        "(float[2,3,5] x) => (float[2,2,5] y) <float[2,3] w = {1,2,3,-4,5,6}> { y = MatMul(w, x) }",
        "(float[1,4,3,5] x) => (float[1,4,2,5] y) <float[2,3] w = {1,2,3,-4,5,6}>"
        "{ y = MatMul(w, x) }",
    ],
)
def matmul_to_conv(node: ir.Node, draft: Draft) -> Outputs:
    """A MatMul with one constant matrix is a 1x1 Conv over the axis that it sums."""
    left, right = operands(node)
    on_right = is_constant(right)
    x, w = (left, right) if on_right else (right, left)
    require(is_constant(w), "both operands are computed at run time")
    shape, matrix_shape = filled_shape(floating(x)), filled_shape(w)
    require(math.prod(matrix_shape[:-2]) == 1, "the constant is a stack of matrices")
    depth = shape[-1 if on_right or len(shape) == 1 else -2]
    summed = matrix_shape[-2 if on_right and len(matrix_shape) > 1 else -1]
    require(depth == summed, "the shapes do not fit")
    count, read = math.prod(matrix_shape) // depth, weights_later(w)

    def matrix() -> NDArray[np.float64]:
        return read().reshape(depth, count).T if on_right else read()

    batch = shape[0] if len(shape) > (1 if on_right else 2) else 1
    if on_right and math.prod(shape) == batch * depth:
        y = _rows(draft, x, matrix, count, None)
    elif on_right:
        x = draft.reshape(x, [batch, math.prod(shape[1:-2]), shape[-2], depth])
        y = conv(draft, transpose(draft, x, [0, 3, 1, 2]), matrix, (count, depth, 1, 1))
        y = transpose(draft, y, [0, 2, 3, 1])
    else:
        stack, width = math.prod(shape[1:-2]), shape[-1] if len(shape) > 1 else 1
        perm = [0, 2, 1, 3] if stack > 1 else [0, 1, 2, 3]
        view = [batch, stack, depth, width] if stack > 1 else [batch, depth, 1, width]
        x = transpose(draft, draft.reshape(x, view), perm)
        y = transpose(draft, conv(draft, x, matrix, (count, depth, 1, 1)), perm)
    return [draft.reshape(y, fixed_shape(node.outputs[0]))]


def _rows(draft: Draft, x: ir.Value, matrix: Matrix, count: int, bias: ir.Value | None) -> ir.Value:
    """Each row of x times a matrix of `count` rows, as [rows, count, 1, 1]."""
    *leading, depth = fixed_shape(x)
    rows = math.prod(leading)
    source = x
    while (view := produced_by(source, "Flatten", "Reshape", "Squeeze", "Identity")) is not None:
        source = operands(view)[0]
    shape = static_shape(source) or ()
    if not (len(shape) == 4 and shape[0] == rows and draft.choose([True, False])):
        source = draft.reshape(x, [rows, depth, 1, 1])
    return conv(draft, source, matrix, (count, *fixed_shape(source)[1:]), bias)
