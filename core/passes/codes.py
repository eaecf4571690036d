"""Statically quantized models, for a runtime that has only symmetric Q/DQ nodes."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.layers import weights, weights_later
from opcheck.core.fixes.helpers.sizes import broadcast_along
from opcheck.core.fixes.helpers.tensors import transpose
from opcheck.core.fixes.types.bytes import stored_floats
from opcheck.core.fixes.types.quantized_blocks import dequantized, quantized
from opcheck.core.graph.constants import is_constant, uniform_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank
from opcheck.core.graph.walk import all_nodes, is_op, is_used, operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import graph_pass, step_for
from opcheck.core.rewrite.passes import PassContext

_STEP = 2.0**-7  # a power of two keeps sums of codes exact, and this one within float16
_PRODUCTS = ("QGemm", "QLinearConv", "QLinearMatMul")
_OTHERS = (
    *("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "ReduceMean"),
    *("Sigmoid", "Softmax", "Where"),
)


@graph_pass(Exactness.ROUNDING)
def unfuse_quantized(context: PassContext) -> None:
    """A QLinear operator is the float one between DequantizeLinear and QuantizeLinear.

    A product sums whole codes and scales the sum, as the integer kernel does, so that it lands
    on the same level.
    """
    editor, ops = context.editor, (*_PRODUCTS, *(f"QLinear{op}" for op in _OTHERS))
    for node in [node for node in all_nodes(editor.model.graph) if node.op_type in ops]:
        with editor.trial() as draft:
            require(node.domain in ("", "com.microsoft"), "it is another operator of that name")
            require(not context.accepts(node) and context.may_change(node), "it is to stay")
            draft.weaken(Exactness.ROUNDING)
            result = (_product if node.op_type in _PRODUCTS else _in_floats)(node, draft)
            editor.replace(node, draft, [result], step_for(unfuse_quantized.name, node, draft))


@graph_pass(Exactness.EXACT)
def spell_out_quantization(context: PassContext) -> None:
    """Q/DQ nodes that no other fix repairs round and scale in floats, to the same levels."""
    editor = context.editor
    for node in list(all_nodes(editor.model.graph)):
        if not is_op(node, "DequantizeLinear", "QuantizeLinear") or context.accepts(node):
            continue
        with editor.trial() as draft:
            require(context.may_change(node) and is_used(node.outputs[0]), "it is to stay")
            if node.op_type == "QuantizeLinear":
                result = quantized(node, draft)
            elif all(map(is_constant, operands(node))) and not attribute(node, "block_size"):
                result = stored_floats(node, draft)
            else:
                result = dequantized(node, draft)
            stored = result if node.op_type == "QuantizeLinear" else operands(node)[0]
            require(stored.dtype in (T.INT8, T.UINT8, T.INT16, T.UINT16, T.INT32), "of its type")
            if operands(node)[1].dtype != T.FLOAT or attribute(node, "precision", 0) > T.FLOAT:
                draft.weaken(Exactness.ROUNDING)
            step = step_for(spell_out_quantization.name, node, draft)
            editor.replace(node, draft, [result], step)


def _single(draft: Draft, value: ir.Value | None) -> ir.Value | None:
    """Some quantizers store one scale as a list of one."""
    if value is None or element_count(value) != 1 or rank(value) == 0:
        return value
    if is_constant(value):
        return draft.constant(weights(value).reshape(()), element_type(value))
    return draft.reshape(value, [])


def _levels(draft: Draft, codes: ir.Value, zero: ir.Value | None, axis: int) -> ir.Value:
    """The codes less their zero point, times `_STEP`."""
    if zero is not None and (same := uniform_constant(zero)) is not None:
        zero = draft.constant(same, element_type(zero))
    if (zero := _single(draft, zero)) is None or rank(zero) == 0:
        return draft.op("DequantizeLinear", codes, draft.constant(_STEP, T.FLOAT), zero)
    count, offsets = known(rank(codes), "the rank"), draft.cast(zero, T.FLOAT)
    offsets = broadcast_along(draft, offsets, axis % count, count) if rank(zero) == 1 else offsets
    centred = draft.op("Sub", draft.cast(codes, T.FLOAT), offsets)
    return draft.op("Mul", centred, draft.constant(_STEP, T.FLOAT))


def _product(node: ir.Node, draft: Draft) -> ir.Value:
    given = [optional_input(node, index) for index in range(9)]
    x, x_scale, x_zero, w, w_scale, w_zero = given[:6]
    is_gemm, is_conv = node.op_type == "QGemm", node.op_type == "QLinearConv"
    bias, y_scale, y_zero = given[6:] if is_gemm else (given[8], *given[6:8])
    require(element_count(known(x_scale, "a scale")) == 1, "it has a scale for each row")
    settings = {name: a for name, a in node.attributes.items() if name != "alpha"}
    columns = 0 if is_conv or attribute(node, "transB") else -1
    inputs = [
        _levels(draft, known(x, "its input"), x_zero, 0),
        _levels(draft, known(w, "its weight"), w_zero, columns),
    ]
    if bias is not None and is_constant(bias):
        read = weights_later(bias)
        inputs.append(draft.lazy(lambda: read() * _STEP**2, fixed_shape(bias), T.FLOAT))
    elif bias is not None:
        inputs.append(draft.op("Mul", draft.cast(bias, T.FLOAT), draft.constant(_STEP**2, T.FLOAT)))
    op = "Gemm" if is_gemm else node.op_type.removeprefix("QLinear")
    total = draft.op(op, *inputs, **settings)
    scales = [_single(draft, v) for v in (x_scale, w_scale, y_scale) if v is not None]
    gain = _gain(draft, attribute(node, "alpha", 1.0), *filter(None, scales))
    if is_conv and rank(gain):
        gain = broadcast_along(draft, gain, 1, known(rank(total), "the rank"))
    y = draft.op("Mul", total, gain)
    if y_scale is None:
        return y
    return draft.op("QuantizeLinear", y, draft.constant(1, T.FLOAT), _single(draft, y_zero))


def _gain(draft: Draft, alpha: float, *scales: ir.Value) -> ir.Value:
    """alpha * x's scale * w's scale / y's scale, rounded in that order, over `_STEP` squared."""
    if all(map(is_constant, scales)):
        x, w, *y = map(weights, scales)
        gain = np.float32(alpha) * x * w
        return draft.constant((gain / y[0] if y else gain) / _STEP**2, T.FLOAT)
    first, second, *last = (draft.cast(scale, T.FLOAT) for scale in scales)
    first = draft.op("Mul", first, draft.constant(alpha / _STEP**2, T.FLOAT))
    product = draft.op("Mul", first, second)
    return draft.op("Div", product, *last) if last else product


def _in_floats(node: ir.Node, draft: Draft) -> ir.Value:
    """Their inputs come in threes, as codes, scale and zero point, and then the result's two."""
    op, given = node.op_type.removeprefix("QLinear"), list(node.inputs)
    inputs = [given.pop(0)] if op == "Where" else []
    given = given[2:] + given[:2] if op == "Concat" else given + [None] * ((2 - len(given)) % 3)
    for at in range(0, len(given) - 2, 3):
        parameters = (_single(draft, value) for value in given[at + 1 : at + 3])
        inputs.append(draft.op("DequantizeLinear", given[at], *parameters))
    settings = {n: a for n, a in node.attributes.items() if n not in ("channels_last", "opset")}
    x = known(inputs[0], "its input")
    if attribute(node, "channels_last"):
        count = known(rank(x), "the rank")
        y = draft.op(op, transpose(draft, x, [0, count - 1, *range(1, count - 1)]), **settings)
        y = transpose(draft, y, [0, *range(2, count), 1])
    elif op == "Softmax":
        y = _softmax(node, draft, x)
    else:
        y = draft.op(op, *inputs, **settings)
    scale, zero = (_single(draft, value) for value in given[-2:])
    zero = zero or draft.constant(0, element_type(node.outputs[0]))
    return draft.op("QuantizeLinear", y, scale, zero)


def _softmax(node: ir.Node, draft: Draft, x: ir.Value) -> ir.Value:
    """Before opset 13 it runs over all the axes from its own on."""
    count = known(rank(x), "the rank")
    axis, is_old = attribute(node, "axis", -1) % count, attribute(node, "opset", 13) < 13
    if axis == count - 1 or is_old == (draft.opset < 13):
        return draft.op("Softmax", x, axis=axis)
    require(is_old, "it is newer than its model")
    rows = draft.op("Softmax", draft.op("Flatten", x, axis=axis), axis=1)
    return draft.op("Reshape", rows, draft.op("Shape", x))
