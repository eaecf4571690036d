"""Element-wise arithmetic, casts, quantization and constants."""

import math

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant, small_constant
from opcheck.core.graph.values import element_count, rank, static_shape
from opcheck.core.graph.walk import operands
from opcheck.core.opset.call import Call, OpsetChange, as_list, drop
from opcheck.core.opset.steps.indexing import as_float_attribute
from opcheck.core.rewrite.draft import element_type, known, require
from opcheck.core.rewrite.exactness import Exactness

_NO_INFINITY = (ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2FNUZ)


def _same_shapes(call: Call) -> None:
    shapes = {static_shape(value) for value in operands(call.node)}
    same = len(call.inputs) == 1 or (len(shapes) == 1 and None not in shapes)
    require(same, f"{call.op_type} does not broadcast before opset 8")


def _clip_up(call: Call) -> None:
    for index, name, sign in ((1, "min", -1), (2, "max", 1)):
        bound = call.attributes.pop(name, None)
        if bound is None and call.x.dtype == ir.DataType.DOUBLE:
            bound = sign * float(np.finfo(np.float32).max)
        if bound is not None:
            with np.errstate(over="ignore"):
                call.set_input(index, call.draft.scalar(bound, call.x))


def _clip_down(call: Call) -> None:
    for index, name, sign in ((1, "min", -1), (2, "max", 1)):
        if bound := as_list(call.take_constant(index, name)):
            call.attributes[name] = as_float_attribute(bound[0])
        elif call.x.dtype == ir.DataType.DOUBLE:
            call.attributes[name] = sign * math.inf


def _constant_down(call: Call) -> None:
    if "value" not in call.attributes:
        output = call.node.outputs[0]
        data = known(constant(output), "its value")
        call.become("Constant", value=ir.tensor(data, output.dtype))


def _saturates_without_infinity(call: Call) -> bool:
    """Opset 24 turns an infinity into the largest number of these types; before, into NaN."""
    return call.node.outputs[0].dtype in _NO_INFINITY and call.attributes.get("saturate", 1)


def _cast_up(call: Call) -> None:
    require(not _saturates_without_infinity(call), "opset 24 changed what it makes of infinity")


def _cast_down(call: Call) -> None:
    call.attributes.pop("round_mode", None)  # only for float8e8m0, which the types check refuses
    if _saturates_without_infinity(call):
        draft, dtype = call.draft, element_type(call.node.outputs[0])
        largest = float(ml_dtypes.finfo(dtype.numpy()).max)
        wide = call.x.dtype == ir.DataType.DOUBLE
        x = call.x if wide else draft.cast(call.x, ir.DataType.FLOAT)
        call.inputs[0] = draft.op("Clip", x, min=-largest, max=largest)


def _per_tensor(call: Call) -> None:
    scale = known(call.input(1), "its scale")
    require(element_count(scale) == 1, "a scale for each channel needs opset 13")
    call.attributes.pop("axis", None)
    for index, value in enumerate(call.inputs[1:], 1):
        if value is not None and rank(value):
            call.inputs[index] = call.draft.reshape(value, [])


def _quantize_down_to_20(call: Call) -> None:
    """Before `output_dtype`, the zero point's type chose the result's."""
    dtype = ir.DataType(call.attributes.pop("output_dtype", 0) or ir.DataType.UINT8)
    if call.input(2) is None and dtype != ir.DataType.UINT8:
        shape = known(static_shape(known(call.input(1), "its scale")), "the scale's shape")
        call.set_input(2, call.draft.constant(np.zeros(shape), dtype))


def _scale_decides(name: str) -> OpsetChange:
    def down(call: Call) -> None:
        if call.attributes.get(name) == known(call.input(1), "its scale").dtype:
            del call.attributes[name]

    return OpsetChange(
        23, "QuantizeLinear" if name == "precision" else "DequantizeLinear", down=down
    )


def _mod_down(call: Call) -> None:
    floored = not call.attributes.get("fmod") and element_type(call.x).is_floating_point()
    require(not floored, "Mod with fmod=0 takes only integers before opset 28")


def _shift_down(call: Call) -> None:
    """Opset 28 gives 0 for a shift by the whole width or more, which was undefined."""
    dtype, amounts, draft = element_type(call.x), known(call.input(1), "the shift"), call.draft
    require(not dtype.is_signed(), "BitShift takes no signed type before opset 28")
    data = small_constant(amounts)
    if data is None or (data >= dtype.bitwidth).any():
        wide = draft.cast(amounts, ir.DataType.FLOAT)
        inside = draft.cast(draft.op("Less", wide, draft.scalar(dtype.bitwidth, wide)), dtype)
        call.afterwards.append(lambda y: draft.op("Mul", y, inside))


def _hamming_up(call: Call) -> None:
    call.attributes.update(alpha=25 / 46, beta=21 / 46)
    call.draft.weaken(Exactness.ROUNDING)


def _hamming_down(call: Call) -> None:
    given = call.attributes.pop("alpha", 0.54), call.attributes.pop("beta", 0.46)
    same = np.array_equal(*np.array([given, (25 / 46, 21 / 46)], np.float32))
    require(same, "before opset 29 its coefficients are 25/46 and 21/46")
    call.draft.weaken(Exactness.ROUNDING)


CHANGES = (
    OpsetChange(8, "Max Mean Min Sum", down=_same_shapes),
    OpsetChange(11, "Clip", _clip_up, _clip_down),
    OpsetChange(12, "Constant", down=_constant_down),
    OpsetChange(13, "DequantizeLinear QuantizeLinear", down=_per_tensor),
    # `saturate` is only for 8-bit floats, and `stash_type` for 16-bit ones: the types decide.
    OpsetChange(19, "Cast CastLike QuantizeLinear", down=drop("saturate")),
    OpsetChange(21, "QuantizeLinear", down=_quantize_down_to_20),
    _scale_decides("output_dtype"),
    _scale_decides("precision"),
    OpsetChange(24, "Cast CastLike", _cast_up, _cast_down),
    OpsetChange(27, "Range", down=drop("stash_type")),
    OpsetChange(28, "BitShift", down=_shift_down),
    OpsetChange(28, "Mod", down=_mod_down),
    OpsetChange(29, "HammingWindow", _hamming_up, _hamming_down),
)
