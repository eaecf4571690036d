"""The forms of QuantizeLinear and DequantizeLinear that opset 21 and later added.

The 8-bit forms for a whole tensor or a channel are left alone: runtimes fuse them into kernels.
"""

import ml_dtypes
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.packing import stored_bytes, unpacked
from opcheck.core.fixes.helpers.sizes import Arithmetic, broadcast_along, size_of
from opcheck.core.fixes.helpers.tensors import axis_of
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.io.weights import is_weight
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


def _as_float(draft: Draft, value: ir.Value) -> ir.Value:
    stored = value.const_value
    if stored is not None and stored.dtype in (T.INT8, T.UINT8) and not is_weight(stored):
        return draft.constant(stored.numpy(), T.FLOAT)
    is_packed = stored is not None and stored.dtype.bitwidth in (2, 4) and is_weight(stored)
    if is_packed and (packed := stored_bytes(draft, value)) is not None:
        draft.notes.append("The weights stay packed, and are decoded at each run, which is slow.")
        return unpacked(draft, packed, element_type(value))
    if stored is None or not stored.dtype.is_floating_point() or stored.dtype.bitwidth >= 8:
        return draft.cast(value, T.FLOAT)
    # Few runtimes can even cast these types, and float16 holds all their values.
    name, growth = stored.dtype.name.lower(), 16 / stored.dtype.bitwidth
    draft.notes.append(f"{name} weights are stored as float16, at {growth:.2g} times their size")
    return draft.cast(draft.lazy(stored.numpy, stored.shape.numpy(), T.FLOAT16), T.FLOAT)


def _spread(node: ir.Node, draft: Draft, parameter: ir.Value) -> ir.Value:
    """A scale or zero point, in a shape that broadcasts to the data."""
    x, parameter = operands(node)[0], _as_float(draft, parameter)
    if element_count(parameter) == 1:
        return draft.reshape(parameter, [])
    count = known(rank(x), "the rank")
    axis = axis_of(node)
    if not (block := attribute(node, "block_size")):
        return broadcast_along(draft, parameter, axis, count)
    places = Arithmetic(draft).count_to(size_of(draft, x, axis))
    return draft.op("Gather", parameter, draft.op("Div", places, draft.ints(block)), axis=axis)


def _require_newer_form(node: ir.Node, stored: T, real: T) -> None:
    plain = stored in (T.INT8, T.UINT8, T.INT32) and real == operands(node)[1].dtype
    plain = plain and attribute(node, "precision", 0) in (0, real)
    require(attribute(node, "block_size") or not plain, "it is in the form that runtimes fuse")


@fix(
    "DequantizeLinear",
    Exactness.ROUNDING,
    examples=[
        at_opset(21) + "(int8[n,7] x, float[n,3] s, int8[n,3] z) => (float[n,7] y)"
        "{ y = DequantizeLinear<block_size=3>(x, s, z) }",
        at_opset(21)
        + "(uint16[2,3,4] x, float[3] s) => (float[2,3,4] y) { y = DequantizeLinear(x, s) }",
    ],
)
def spell_out_dequantize(node: ir.Node, draft: Draft) -> Outputs:
    """DequantizeLinear is (x - zero point) * scale, with each block's pair repeated."""
    _require_newer_form(node, element_type(operands(node)[0]), element_type(node.outputs[0]))
    return [dequantized(node, draft)]


def dequantized(node: ir.Node, draft: Draft) -> ir.Value:
    x, scale = operands(node)[:2]
    dtype = element_type(node.outputs[0])
    y = _as_float(draft, x)
    if (zero := optional_input(node, 2)) is not None:
        y = draft.op("Sub", y, _spread(node, draft, zero))
    return draft.cast(draft.op("Mul", y, _spread(node, draft, scale)), dtype)


@fix(
    "QuantizeLinear",
    Exactness.EXACT,
    examples=[
        at_opset(21)
        + "(float[2,6] x, int8[2,2] z) => (int8[2,6] y) <float[2,2] s = {0.5, 1, 0.25, 2}>"
        "{ y = QuantizeLinear<block_size=3>(x, s, z) }",
        at_opset(23) + "(float[n,6] x) => (int16[n,6] y) <float s = {0.00002}>"
        "{ t = Tanh(x) y = QuantizeLinear<output_dtype=5>(t, s) }",
    ],
)
def spell_out_quantize(node: ir.Node, draft: Draft) -> Outputs:
    """QuantizeLinear to integers is Round(x / scale) + zero point, clipped to the type."""
    _require_newer_form(node, element_type(node.outputs[0]), element_type(operands(node)[0]))
    precision = T(attribute(node, "precision") or element_type(operands(node)[1]))
    require(precision == T.FLOAT, "runtimes round a 16-bit quotient in different ways")
    return [quantized(node, draft)]


def quantized(node: ir.Node, draft: Draft) -> ir.Value:
    x, scale = operands(node)[:2]
    dtype = element_type(node.outputs[0])
    require(dtype.is_integer(), "it quantizes to a float")
    y = draft.op("Div", draft.cast(x, T.FLOAT), _spread(node, draft, scale))
    y = draft.op("Round", y)
    if (zero := optional_input(node, 2)) is not None:
        y = draft.op("Add", y, _spread(node, draft, zero))
    limits = ml_dtypes.iinfo(dtype.numpy())
    return draft.cast(draft.op("Clip", y, min=limits.min, max=limits.max), dtype)
