"""Operators that pick, place or pad elements."""

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant, small_constant
from opcheck.core.graph.values import sizes, static_shape
from opcheck.core.opset.call import Adapter, Call, OpsetChange, as_list, ints_to_inputs
from opcheck.core.opset.steps.axes import count_axes_from_front
from opcheck.core.rewrite.draft import Draft, element_type, known, require

INT64 = ir.DataType.INT64


def _slice_down_to_9(call: Call) -> None:
    require(set(as_list(call.take_constant(4, "steps"))) <= {1}, "Slice has no steps before 10")
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        if (numbers := call.take_constant(index, name)) is not None:
            call.attributes[name] = numbers


def _slice_down_to_10(call: Call) -> None:
    if (axes := call.input(3)) is not None and _may_be_negative(axes):
        call.inputs[3] = _from_front(call.draft, axes, call.rank)


def _may_be_negative(indices: ir.Value) -> bool:
    data = small_constant(indices)
    return data is None or bool((data < 0).any())


def _from_front(draft: Draft, indices: ir.Value, size: int | ir.Value) -> ir.Value:
    """Indices with `size` added to the negative ones."""
    dtype, data = element_type(indices), small_constant(indices)
    if data is not None and isinstance(size, int):
        return draft.constant(np.where(data < 0, data + size, data), dtype)
    size = draft.constant(size, dtype) if isinstance(size, int) else draft.cast(size, dtype)
    # Less takes only floats before opset 9, and the sign survives the cast.
    signs = draft.cast(indices, ir.DataType.FLOAT)
    negative = draft.cast(draft.op("Less", signs, draft.scalar(0, signs)), dtype)
    return draft.op("Add", indices, draft.op("Mul", negative, size))


def _indices_from_front(call: Call) -> None:
    """Negative indices are defined from opset 11 on."""
    count_axes_from_front(call)
    indices, draft = known(call.input(1), "its indices"), call.draft
    if _may_be_negative(indices):
        axis = call.attributes.get("axis", 0)
        size = call.size(axis) or draft.op("Gather", draft.op("Shape", call.x), draft.ints(axis))
        call.inputs[1] = _from_front(draft, indices, size)


def _one_hot_down(call: Call) -> None:
    if (axis := call.attributes.get("axis", -1)) < -1:
        call.attributes["axis"] = axis + call.rank + 1
    if _may_be_negative(call.x):
        draft = call.draft
        depth = draft.op("Reshape", draft.cast(known(call.input(1), "depth"), INT64), shape=[])
        indices = _from_front(draft, draft.cast(call.x, INT64), depth)
        # ONNX Runtime would wrap an index that is still negative a second time.
        below = draft.op(
            "Less", draft.cast(indices, ir.DataType.FLOAT), draft.constant(np.float32(0))
        )
        call.inputs[:2] = [draft.op("Where", below, depth, indices), depth]


def _top_k_down_to_9(call: Call) -> None:
    call.attributes["k"] = as_list(call.take_constant(1, "k"))[0]


def _top_k_down_to_10(call: Call) -> None:
    call.attributes.pop("sorted", None)  # any order will do where it is 0
    if call.attributes.get("axis", -1) != -1:
        count_axes_from_front(call)


def _scatter_up(call: Call) -> None:
    call.op_type = "ScatterElements"


def _scatter_down(call: Call) -> None:
    _indices_from_front(call)
    call.op_type = "Scatter"


def _without_reductions(*reductions: str) -> Adapter:
    def adapter(call: Call) -> None:
        reduction = call.attributes.get("reduction")
        require(
            reduction not in reductions, f"opset {call.draft.opset} has no reduction={reduction}"
        )

    return adapter


def _wide_indices(call: Call) -> None:
    indices = known(call.input(1), "its indices")
    if indices.dtype == ir.DataType.INT32:
        call.inputs[1] = call.draft.cast(indices, INT64)


def _scatter_nd_down(call: Call) -> None:
    _without_reductions("mean")(call)
    _wide_indices(call)
    indices, draft = known(call.input(1), "its indices"), call.draft
    if (shape := sizes(indices)) and shape[-1] == 0:
        # An empty tuple addresses the whole tensor: row 0 of a new first axis.
        pads = [0] * (2 * len(shape) - 1) + [1]
        call.inputs[:2] = [
            draft.op("Unsqueeze", call.x, axes=[0]),
            draft.op("Pad", indices, pads=pads),
        ]
        call.afterwards.append(lambda y: draft.op("Squeeze", y, axes=[0]))


def _pad_up(call: Call) -> None:
    ints_to_inputs("pads")(call)
    if value := call.attributes.pop("value", 0):
        call.set_input(2, call.draft.scalar(value, call.x))


def _pad_down_to_10(call: Call) -> None:
    call.attributes["pads"] = call.take_constant(1, "pads")
    if value := next(iter(as_list(call.take_constant(2, "value"))), 0):
        call.attributes["value"] = as_float_attribute(value)


def as_float_attribute(number: float) -> float:
    with np.errstate(over="ignore"):
        require(
            not abs(float(np.float32(number)) - number) > 0, f"{number} is not a float32 number"
        )
    return float(number)


def pad_every_axis(call: Call) -> None:
    """Spread the pads of the listed axes over all axes."""
    axes, pads, draft = call.input(3), known(call.input(1), "pads"), call.draft
    if axes is None:
        return
    rank, listed, amounts = call.rank, constant(axes), constant(pads)
    call.set_input(3, None)
    if listed is None:
        begins = _from_front(draft, draft.cast(axes, INT64), rank)
        places = draft.op("Concat", begins, draft.op("Add", begins, draft.ints(rank)), axis=0)
        call.inputs[1] = draft.op("ScatterElements", draft.ints([0] * 2 * rank), places, pads)
        return
    # Each place reads its own amount, or a zero put after them.
    picks = np.full(2 * rank, 2 * len(listed))
    picks[np.concatenate([listed % rank, listed % rank + rank])] = np.arange(2 * len(listed))
    if amounts is not None:
        call.inputs[1] = draft.ints(np.append(amounts, 0)[picks])
    else:
        padded = draft.op("Concat", pads, draft.ints([0]), axis=0)
        call.inputs[1] = draft.op("Gather", padded, draft.ints(picks))


def _pad_down_to_18(call: Call) -> None:
    require(call.attributes.get("mode") != "wrap", "Pad has no mode=wrap before opset 19")


def _if_down(call: Call) -> None:
    then, otherwise = (call.attributes[name].outputs for name in ("then_branch", "else_branch"))
    for a, b in zip(then, otherwise, strict=False):
        same = static_shape(a) is not None and static_shape(a) == static_shape(b)
        require(same, "before opset 11 both branches must give the same shapes")


CHANGES = (
    OpsetChange(10, "Slice", ints_to_inputs("starts", "ends", "axes"), _slice_down_to_9),
    OpsetChange(10, "TopK", ints_to_inputs("k"), _top_k_down_to_9),
    OpsetChange(11, "Gather", down=_indices_from_front),
    OpsetChange(11, "If", down=_if_down),
    # Going up changes nothing: ONNX Runtime wraps negative indices at opset 9 too.
    OpsetChange(11, "OneHot", down=_one_hot_down),
    OpsetChange(11, "Pad", _pad_up, _pad_down_to_10),
    OpsetChange(11, "Scatter", up=_scatter_up),
    OpsetChange(11, "ScatterElements", down=_scatter_down),
    OpsetChange(11, "Slice", down=_slice_down_to_10),
    OpsetChange(11, "TopK", down=_top_k_down_to_10),
    OpsetChange(18, "Pad", down=pad_every_axis),
    OpsetChange(18, "ScatterElements ScatterND", down=_without_reductions("max", "min")),
    OpsetChange(19, "Pad", down=_pad_down_to_18),
    OpsetChange(29, "GatherND", down=_wide_indices),
    OpsetChange(29, "ScatterElements", down=_without_reductions("mean")),
    OpsetChange(29, "ScatterND", down=_scatter_nd_down),
)
