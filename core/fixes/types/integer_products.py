"""ConvInteger and MatMulInteger with the types and zero points that their kernels lack."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.sizes import along
from opcheck.core.graph.values import element_count, rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


def _unsigned(draft: Draft, x: ir.Value | None) -> ir.Value:
    if x is None:
        return draft.constant(128, T.UINT8)
    return draft.cast(
        draft.op("Add", draft.cast(x, T.INT32), draft.constant(128, T.INT32)), T.UINT8
    )


@fix(
    ["ConvInteger", "MatMulInteger"],
    Exactness.EXACT,
    examples=[
        "(int8[n,2,4,4] x, int8[3,2,2,2] w, int8 a) => (int32[n,3,5,5] y)"
        "{ y = ConvInteger<pads=[1,1,1,1]>(x, w, a) }",
    ],
)
def shift_to_unsigned(node: ir.Node, draft: Draft) -> Outputs:
    """Add 128 to an int8 operand and to its zero point, which leaves their difference alone."""
    inputs = [optional_input(node, i) for i in range(4)]
    signed = [i for i, value in enumerate(operands(node)[:2]) if value.dtype == T.INT8]
    require(signed, "no operand is int8")
    for i in signed:
        inputs[i], inputs[i + 2] = _unsigned(draft, inputs[i]), _unsigned(draft, inputs[i + 2])
    return draft.like(node, *inputs)


@fix(
    ["ConvInteger", "MatMulInteger"],
    Exactness.EXACT,
    examples=[
        "(uint8[n,2,4,4] x, uint8[4,1,2,2] w, uint8 a, uint8[4] b) => (int32[n,4,5,5] y)"
        "{ y = ConvInteger<pads=[1,1,1,1], group=2>(x, w, a, b) }",
        "(uint8[2,3] x, uint8[3,4] w, uint8[2,1] a, uint8[4] b) => (int32[2,4] y)"
        "{ y = MatMulInteger(x, w, a, b) }",
    ],
)
def subtract_zero_points(node: ir.Node, draft: Draft) -> Outputs:
    """Apply a zero point for each channel or row in int32, outside the integer kernel."""
    x, w = operands(node)[:2]
    x_zero, w_zero = optional_input(node, 2), optional_input(node, 3)
    varying = known(w_zero if node.op_type == "ConvInteger" else x_zero, "a zero point")
    require(element_count(varying) != 1, "it has one zero point")
    if node.op_type == "MatMulInteger":
        x_zero = draft.op("Unsqueeze", varying, axes=[1]) if rank(varying) == 1 else varying
        return [draft.op("MatMul", _centred(draft, x, x_zero), _centred(draft, w, w_zero))]
    # sum(x * (w - z)) = sum(x * w) - z * sum(x)
    shape = fixed_shape(w)
    ones = draft.lazy(lambda: np.ones(shape), shape, element_type(w))
    (whole,), (sums,) = draft.like(node, x, w, x_zero), draft.like(node, x, ones, x_zero)
    zeros = along(draft, draft.cast(varying, T.INT32), 1, len(shape))
    return [draft.op("Sub", whole, draft.op("Mul", sums, zeros))]


def _centred(draft: Draft, x: ir.Value, zero: ir.Value | None) -> ir.Value:
    wide = draft.cast(x, T.INT32)
    return wide if zero is None else draft.op("Sub", wide, draft.cast(zero, T.INT32))
