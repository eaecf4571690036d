"""The way up from opsets 1 to 6, and Scan's first form."""

import onnx_ir as ir

from opcheck.core.graph.values import rank
from opcheck.core.opset.call import Call, OpsetChange, drop, ints_to_inputs, refuse
from opcheck.core.rewrite.draft import known, require


def _align_second_input(call: Call, axis: int) -> None:
    """Give it trailing axes of size 1, so that it starts at `axis` under NumPy's rules."""
    second = known(call.input(1), "its second input")
    own = known(rank(second), f"the rank of {second.name}")
    if own and (missing := call.rank - axis % call.rank - own) > 0:
        call.inputs[1] = call.draft.op("Unsqueeze", second, axes=list(range(own, own + missing)))


def _broadcast_up(call: Call) -> None:
    axis = call.attributes.pop("axis", None)
    if call.attributes.pop("broadcast", 0) and axis is not None:
        _align_second_input(call, axis)


def _prelu_up(call: Call) -> None:
    """A vector of slopes had one for each channel."""
    if rank(known(call.input(1), "its slope")) == 1 and call.rank > 2:
        _align_second_input(call, 1)


def _test_mode(call: Call) -> None:
    require(call.attributes.pop("is_test", 0), "it is in training mode")


def _whole_power(call: Call) -> None:
    power = call.attributes.get("p", 2)
    require(power == int(power), "its power is not a whole number")
    call.attributes["p"] = int(power)
    call.afterwards.append(lambda y: y)  # 2.0 equals 2, yet the attribute's type has changed


def _pad_up(call: Call) -> None:
    call.attributes["pads"] = call.attributes.pop("paddings", None)


def _concat_up(call: Call) -> None:
    call.attributes.setdefault("axis", 1)


def _cast_up(call: Call) -> None:
    name = str(call.attributes.get("to")).upper()
    require(name in ir.DataType.__members__, f"{name} is not a type")
    call.attributes["to"] = int(ir.DataType[name])


def _selu_up(call: Call) -> None:
    call.attributes.setdefault("alpha", 1.6732)
    call.attributes.setdefault("gamma", 1.0507)


def _upsample_up(call: Call) -> None:
    height, width = (call.attributes.pop(f"{side}_scale", 1.0) for side in ("height", "width"))
    call.attributes["scales"] = [1.0, 1.0, height, width]
    if call.attributes.get("mode") == "bilinear":
        call.attributes["mode"] = "linear"


_BATCHED_SCAN = refuse("Scan has a batch axis at opset 8 and none after it")

CHANGES = (
    OpsetChange(2, "GlobalLpPool LpPool", _whole_power),
    OpsetChange(2, "Pad", _pad_up),
    OpsetChange(4, "Concat", _concat_up),
    OpsetChange(5, "Reshape", ints_to_inputs("shape")),
    OpsetChange(6, "Cast", _cast_up),
    OpsetChange(6, "Selu", _selu_up),
    OpsetChange(6, "Tile", refuse("Tile took other inputs before opset 6")),
    OpsetChange(7, "Add And Div Equal Greater Less Mul Or Pow Sub Xor", _broadcast_up),
    OpsetChange(7, "BatchNormalization Dropout", _test_mode),
    OpsetChange(7, "GRU LSTM RNN", drop("output_sequence")),
    OpsetChange(7, "Gemm", drop("broadcast")),
    OpsetChange(7, "PRelu", _prelu_up),
    OpsetChange(7, "Upsample", _upsample_up),
    OpsetChange(9, "Scan", _BATCHED_SCAN, _BATCHED_SCAN),
)
