"""Axes that became inputs, learnt to be negative, or changed their meaning."""

import onnx_ir as ir

from opcheck.core.graph.constants import constant
from opcheck.core.graph.values import element_count, sizes, static_shape
from opcheck.core.opset.call import Call, OpsetChange, as_list, ints_to_attributes, ints_to_inputs
from opcheck.core.rewrite.draft import require

_REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSumSquare"
)
_SOFTMAXES = "Hardmax LogSoftmax Softmax"


def count_axes_from_front(call: Call) -> None:
    if call.attributes.get("axis", 0) < 0:
        call.attributes["axis"] += call.rank
    axes = as_list(call.attributes.get("axes"))
    if any(axis < 0 for axis in axes):
        rank = call.rank + (len(axes) if call.op_type == "Unsqueeze" else 0)
        call.attributes["axes"] = sorted(axis % rank for axis in axes)


def _reduction_up(call: Call) -> None:
    if axes := call.attributes.pop("axes", None):
        call.set_input(1, call.draft.ints(axes))


def _reduction_down(call: Call) -> None:
    given = call.input(1)
    if given is not None and element_count(given) == 0:
        call.set_input(1, None)
    axes = as_list(call.take_constant(1, "axes"))
    keep_all = call.attributes.pop("noop_with_empty_axes", 0)
    if axes:
        call.attributes["axes"] = axes
    elif keep_all and call.op_type == "ReduceSumSquare":
        call.become("Mul", call.x, call.x)
    elif keep_all:
        alone = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}
        call.become(alone.get(call.op_type, "Identity"), call.x)


def _squeeze_down(call: Call) -> None:
    given = call.input(1)
    require(given is None or element_count(given) != 0, "runtimes differ on an empty list of axes")
    ints_to_attributes("axes")(call)


def _is_last_long_axis(call: Call, axis: int) -> bool:
    """Whether flattening from this axis on leaves just this axis."""
    return axis == -1 or all(call.size(a) == 1 for a in range(axis % call.rank + 1, call.rank))


def _softmax_up(call: Call) -> None:
    """Until opset 12 it works on all axes from `axis` on, taken as one."""
    axis, x, draft = call.attributes.get("axis", 1), call.x, call.draft
    if _is_last_long_axis(call, axis):
        call.attributes["axis"] = axis
        return
    shape = static_shape(x)
    call.inputs[0] = draft.op("Flatten", x, axis=axis)
    call.attributes["axis"] = 1
    if shape is not None and 0 not in shape:
        call.afterwards.append(lambda y: draft.reshape(y, shape))
    else:
        literal = 1 if draft.opset >= 14 else None
        call.afterwards.append(
            lambda y: draft.op("Reshape", y, draft.op("Shape", x), allowzero=literal)
        )


def _softmax_down(call: Call) -> None:
    axis, draft = call.attributes.get("axis", -1), call.draft
    if _is_last_long_axis(call, axis):
        call.attributes["axis"] = axis
        return
    perm = list(range(call.rank))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    call.inputs[0] = draft.op("Transpose", call.x, perm=perm)
    call.attributes["axis"] = len(perm) - 1
    call.afterwards.append(lambda y: draft.op("Transpose", y, perm=perm))


def _split_up(call: Call) -> None:
    if call.input(1) is None:
        call.attributes["num_outputs"] = call.output_count


def _split_down(call: Call) -> None:
    """`num_outputs` lets the last part be smaller; earlier opsets need the sizes for that."""
    count = call.attributes.pop("num_outputs", None)
    if count is None or call.input(1) is not None:
        return
    axis, draft = call.attributes.get("axis", 0), call.draft
    size = call.size(axis)
    if size is None:
        length = draft.op("Gather", draft.op("Shape", call.x), draft.ints([axis % call.rank]))
        part = draft.op("Div", draft.op("Add", length, draft.ints(count - 1)), draft.ints(count))
        last = draft.op("Sub", length, draft.op("Mul", part, draft.ints(count - 1)))
        call.set_input(1, draft.op("Concat", *[part] * (count - 1), last, axis=0))
    elif size % count:
        each = -(-size // count)
        call.set_input(1, draft.ints([max(0, min(each, size - i * each)) for i in range(count)]))


def _shape_down(call: Call) -> None:
    start, end = call.attributes.pop("start", 0), call.attributes.pop("end", None)
    if start or end is not None:
        ends = [2**31 - 1 if end is None else end]
        call.afterwards.append(lambda y: call.draft.op("Slice", y, starts=[start], ends=ends))


def _reshape_down(call: Call) -> None:
    """`allowzero` matters only where the new shape holds a zero."""
    if not call.attributes.pop("allowzero", 0):
        return
    wanted = constant(call.input(1))
    if wanted is not None:
        copied = all(call.size(a) == 0 for a, size in enumerate(wanted) if size == 0)
        require(copied, "before opset 14 a size of 0 means 'as in the input'")
    else:
        never_empty = _is_never_empty(call.x) or _is_never_empty(call.node.outputs[0])
        require(never_empty, "before opset 14 a size of 0 means 'as in the input'")


def _is_never_empty(value: ir.Value) -> bool:
    shape = sizes(value)
    return shape is not None and all(shape)


def _scan_down(call: Call) -> None:
    axes = (
        *call.attributes.get("scan_input_axes", ()),
        *call.attributes.get("scan_output_axes", ()),
    )
    require(all(axis >= 0 for axis in axes), "Scan takes no negative axis before opset 11")


def _dft_up(call: Call) -> None:
    call.set_input(2, call.draft.ints(call.attributes.pop("axis", 1)))


def _dft_down(call: Call) -> None:
    axis = call.take_constant(2, "axis")
    axis = -2 if axis is None else as_list(axis)[0]
    call.attributes["axis"] = axis if axis >= 0 else axis + call.rank


CHANGES = (
    OpsetChange(
        11,
        f"ArgMax ArgMin Compress Concat Flatten Split Squeeze Unsqueeze ReduceSum {_REDUCTIONS} "
        f"{_SOFTMAXES}",
        down=count_axes_from_front,
    ),
    OpsetChange(11, "Scan", down=_scan_down),
    OpsetChange(13, "ReduceSum", _reduction_up, _reduction_down),
    OpsetChange(13, "Squeeze", _reduction_up, _squeeze_down),
    OpsetChange(13, "Unsqueeze", ints_to_inputs("axes"), _squeeze_down),
    OpsetChange(13, "Split", ints_to_inputs("split"), ints_to_attributes("split")),
    OpsetChange(13, _SOFTMAXES, _softmax_up, _softmax_down),
    OpsetChange(14, "Reshape", down=_reshape_down),
    OpsetChange(15, "Shape", down=_shape_down),
    OpsetChange(18, _REDUCTIONS, _reduction_up, _reduction_down),
    OpsetChange(18, "Split", _split_up, _split_down),
    OpsetChange(20, "DFT", _dft_up, _dft_down),
)
