"""Convolutions that another tool quantized in a form which ONNX Runtime runs slower than floats."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.layers import weights
from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, static_shape
from opcheck.core.graph.walk import is_op, only_consumer, operands, optional_input, produced_by
from opcheck.core.passes.quantized import expand_weights, spread_parameters
from opcheck.core.rewrite.draft import Draft, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import graph_pass, step_for
from opcheck.core.rewrite.passes import PassContext

_FEW = 4  # with more filters in a group, the rounding around a float kernel costs what it gains


@graph_pass(Exactness.ROUNDING)
def convolve_in_floats(context: PassContext) -> None:
    """A quantized convolution that has no quick integer kernel gets the float one.

    Its weights stay in 8 bits, in a form that the runtime expands once as it loads. Its input is
    still rounded to the same levels, so the answers stay those of the quantized model.
    """
    editor = context.editor
    centred: dict[tuple[ir.Value | None, ...], ir.Value] = {}
    for node in filter(context.may_change, slow_convolutions(editor.model)):
        with editor.trial() as draft:
            x, *stored = operands(node)
            if is_op(node, "ConvInteger"):
                last = known(only_consumer(node.outputs[0]), "its reader")
                require(
                    is_op(last, "Cast") and last.outputs[0].dtype == T.FLOAT, "it ends in int32"
                )
                key = x, optional_input(node, 2)
                one = draft.constant(1, T.FLOAT)
                x = centred.get(key) or draft.op("DequantizeLinear", x, one, key[1])
                result = draft.op("Conv", x, _centred_weights(draft, node), **node.attributes)
                centred[key] = x
            else:
                last, (result,) = node, draft.like(node, x, *(_weights(draft, v) for v in stored))
            draft.weaken(Exactness.ROUNDING)
            editor.replace(last, draft, [result], step_for(convolve_in_floats.name, node, draft))


def slow_convolutions(model: ir.Model) -> list[ir.Node]:
    """Those that the float kernel runs quicker."""
    return [n for n in model.graph if has_narrow_groups(n, _FEW) or _expands_on_every_run(n)]


def has_narrow_groups(node: ir.Node, filters: int) -> bool:
    """Whether it is a ConvInteger, which takes one product for each group, with fewer filters."""
    shape = static_shape(operands(node)[1]) if is_op(node, "ConvInteger") else None
    return bool(shape and (groups := attribute(node, "group")) > 1 and shape[0] < filters * groups)


def _centred_weights(draft: Draft, node: ir.Node) -> ir.Value:
    """Whole numbers, so that the sums are those of the integers."""
    codes, zero = operands(node)[1], optional_input(node, 3)
    along = -1, *[1] * (len(fixed_shape(codes)) - 1)
    offset = np.zeros(()) if zero is None else weights(zero).reshape(along)
    return expand_weights(draft, codes, np.ones(()), offset)


def _weights(draft: Draft, value: ir.Value) -> ir.Value:
    if (node := produced_by(value, "DequantizeLinear")) is None:
        return value
    codes = operands(node)[0]
    return expand_weights(draft, codes, *spread_parameters(node, fixed_shape(codes)))


def _expands_on_every_run(node: ir.Node) -> bool:
    """QLinearConv needs one scale for the input, and a result that is rounded at once."""
    if not (is_op(node, "Conv", "ConvTranspose") and node.outputs[0].dtype == T.FLOAT):
        return False
    source, kernel = (produced_by(value, "DequantizeLinear") for value in operands(node)[:2])
    if kernel is None or not is_constant(kernel.inputs[0]):
        return False
    reader = only_consumer(node.outputs[0])
    if reader and is_op(reader, "Clip", "Relu"):
        reader = only_consumer(reader.outputs[0])
    has_one_scale = source is not None and element_count(operands(source)[1]) == 1
    return not (has_one_scale and is_op(reader, "QuantizeLinear"))
