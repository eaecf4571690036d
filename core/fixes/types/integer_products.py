"""The operators of dynamic quantization, where their kernels or some of their forms are lacking."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.sizes import broadcast_along
from opcheck.core.fixes.helpers.tensors import fixed_size
from opcheck.core.graph.values import element_count, rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_LAST_CODE, _BASE = 255, 16
_WHOLE_FLOATS = 2**24  # float32 holds every integer up to here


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
    zeros = broadcast_along(draft, draft.cast(varying, T.INT32), 1, len(shape))
    return [draft.op("Sub", whole, draft.op("Mul", sums, zeros))]


def _centred(draft: Draft, x: ir.Value, zero: ir.Value | None, dtype: T = T.INT32) -> ir.Value:
    wide = draft.cast(x, dtype)
    return wide if zero is None else draft.op("Sub", wide, draft.cast(zero, dtype))


@fix(
    ["ConvInteger", "MatMulInteger"],
    Exactness.EXACT,
    slow=True,
    examples=[
        "(uint8[n,2,4,4] x, uint8[3,2,2,2] w, uint8 a) => (int32[n,3,5,5] y)"
        "{ y = ConvInteger<pads=[1,1,1,1]>(x, w, a) }",
        "(uint8[2,3000] x, uint8[3000,4] w, uint8 a, uint8[4] b) => (int32[2,4] y)"
        "{ y = MatMulInteger(x, w, a, b) }",
    ],
)
def multiply_codes_as_floats(node: ir.Node, draft: Draft) -> Outputs:
    """An integer product is a float one. A long sum goes digit by digit, so that it stays exact."""
    is_conv, (x, w) = node.op_type == "ConvInteger", operands(node)[:2]
    count = known(rank(w), "the rank")
    depth = math.prod(fixed_shape(w)[1:]) if is_conv else fixed_size(w, max(count - 2, 0))
    x_zero, w_zero = optional_input(node, 2), optional_input(node, 3)
    if x_zero is not None and not is_conv and rank(x_zero) == 1 and element_count(x_zero) != 1:
        x_zero = draft.op("Unsqueeze", draft.cast(x_zero, T.FLOAT), axes=[1])
    if w_zero is not None and is_conv and rank(w_zero):
        w_zero = broadcast_along(draft, draft.cast(w_zero, T.FLOAT), 0, count)
    x, w = _centred(draft, x, x_zero, T.FLOAT), _centred(draft, w, w_zero, T.FLOAT)

    def product(digits: ir.Value) -> ir.Value:
        op = node.op_type.removesuffix("Integer")
        return draft.cast(draft.op(op, x, digits, **node.attributes), T.INT32)

    if depth * _LAST_CODE**2 <= _WHOLE_FLOATS:
        return [product(w)]
    require(depth * _LAST_CODE * _BASE <= _WHOLE_FLOATS, "its sums are too long for float32")
    high = draft.op("Floor", draft.op("Mul", w, draft.scalar(1 / _BASE, w)))
    low = draft.op("Sub", w, draft.op("Mul", high, draft.scalar(_BASE, w)))
    upper = draft.op("Mul", product(high), draft.constant(_BASE, T.INT32))
    return [draft.op("Add", upper, product(low))]


@fix(
    "DynamicQuantizeLinear",
    Exactness.ROUNDING,
    examples=[
        "(float[n,6] f) => (uint8[n,6] y, float s, uint8 z) <float a = {-2}, float b = {5.96875}>"
        "{ x = Clip(f, a, b) y, s, z = DynamicQuantizeLinear(x) }"
    ],
)
def spell_out_dynamic_quantize(node: ir.Node, draft: Draft) -> Outputs:
    """DynamicQuantizeLinear spreads 256 levels over its input's range, which includes zero."""
    x = operands(node)[0]
    step, least = dynamic_grid(draft, x)
    zero = draft.op("Clip", draft.op("Neg", least), min=0, max=_LAST_CODE)
    codes = draft.op("Add", draft.op("Round", draft.op("Div", x, step)), zero)
    held = draft.op("Clip", codes, min=0, max=_LAST_CODE)
    return [draft.cast(held, T.UINT8), step, draft.cast(zero, T.UINT8)]


def dynamic_grid(draft: Draft, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """DynamicQuantizeLinear's step, and its lowest level in steps."""
    zero = draft.scalar(0, x)
    low = draft.op("Min", draft.op("ReduceMin", x, keepdims=0), zero)
    high = draft.op("Max", draft.op("ReduceMax", x, keepdims=0), zero)
    step = draft.op("Div", draft.op("Sub", high, low), draft.scalar(_LAST_CODE, x))
    step = draft.op("Where", draft.op("Greater", step, zero), step, draft.scalar(1, x))
    return step, draft.op("Round", draft.op("Div", low, step))
