"""Pooling, normalization, matrix products, dropout and attention."""

import onnx_ir as ir

from opcheck.core.graph.constants import constant
from opcheck.core.graph.geometry import last_window_attributes, slides
from opcheck.core.graph.values import rank, sizes
from opcheck.core.graph.walk import is_used
from opcheck.core.opset.call import Call, OpsetChange, as_list, refuse
from opcheck.core.rewrite.draft import known, require
from opcheck.core.rewrite.exactness import Exactness


def _undilated(call: Call) -> None:
    if set(call.attributes.get("dilations", ())) <= {1}:
        call.attributes.pop("dilations", None)


def _max_pool_down_to_7(call: Call) -> None:
    call.attributes.pop("storage_order", None)
    call.output_count = 1


def _pool_up(call: Call) -> None:
    late = any(slide.starts_late for slide in slides(call.node) or ())
    require(not late, "its last window starts in the padding")


def _pool_down(call: Call) -> None:
    """Before opset 22, `ceil_mode` keeps a last window that starts in the padding."""
    axes = slides(call.node) or []
    if any(slide.starts_late for slide in axes):
        changes = last_window_attributes(call.node, axes)
        require(changes, "more padding would count")
        call.attributes.update({name: value or 0 for name, value in changes.items()})


def _average_pool_down(call: Call) -> None:
    """ONNX Runtime has another kernel before opset 19, which differs at the edges."""
    _undilated(call)
    for slide in slides(call.node) or ():
        require(not slide.same or slide.least_shortfall >= 0, "SAME may pad by less than nothing")
        counted = call.attributes.get("count_include_pad")
        require(not (counted and slide.too_short), "its window is longer than its axis")


def _batch_norm_inference(call: Call) -> None:
    """The outputs that training adds changed their number and meaning at opset 14."""
    training = call.attributes.pop("training_mode", 0) or any(v.name for v in call.node.outputs[1:])
    require(not training, "it is in training mode")
    call.output_count = 1


def _batch_norm_spatial(call: Call) -> None:
    require(call.attributes.pop("spatial", 1), "it has statistics for each position")


def _group_norm_up(call: Call) -> None:
    """Opset 18 has a scale and a bias for each group, opset 21 for each channel."""
    groups, draft = call.attributes.get("num_groups", 1), call.draft
    channels = known(call.size(1), "the number of channels")
    for index in (1, 2):
        value = known(call.input(index), "its scale and bias")
        # Some exporters wrote the later form at opset 18 already.
        if sizes(value) != (channels,):
            picks = [channel // (channels // groups) for channel in range(channels)]
            call.inputs[index] = draft.op("Gather", value, draft.ints(picks))
    if call.x.dtype == ir.DataType.DOUBLE:
        call.attributes["stash_type"] = int(ir.DataType.DOUBLE)
    draft.weaken(Exactness.ROUNDING)


def _variance_up(call: Call) -> None:
    call.draft.weaken(Exactness.ROUNDING)


def _gemm_down_to_10(call: Call) -> None:
    if call.input(2) is None:
        call.set_input(2, call.draft.constant([0], call.x.dtype))


def _gemm_down_to_28(call: Call) -> None:
    require(rank(call.x) == 2, "Gemm takes only matrices before opset 29")
    if call.attributes.get("beta") == 0:  # not even a NaN in it counts
        call.set_input(2, None)


def _dropout_mask(call: Call) -> None:
    require(not any(map(is_used, call.node.outputs[1:])), "its mask changed type at opset 10")
    call.output_count = 1


def _dropout_up(call: Call) -> None:
    if (ratio := call.attributes.pop("ratio", None)) is not None:
        call.set_input(1, call.draft.constant(ratio, ir.DataType.FLOAT))


def _dropout_down(call: Call) -> None:
    require(not any(as_list(call.take_constant(2, "training_mode"))), "it is in training mode")
    require(not any(map(is_used, call.node.outputs[1:])), "its mask is undefined before opset 12")
    ratio = constant(call.input(1))
    call.become("Dropout", call.x, **({} if ratio is None else {"ratio": ratio.item()}))


def _attention_down(call: Call) -> None:
    """From opset 24 on, a mask that is shorter than the keys is padded."""
    mask, keys, past = call.input(3), call.input(1), call.input(4)
    if mask is None:
        return
    shapes = [known(v.shape, f"the shape of {v.name}") for v in (mask, keys, past) if v is not None]
    require(all(len(shape) >= 1 + (i > 0) for i, shape in enumerate(shapes)), "a rank is too low")
    covered, lengths = shapes[0][-1], [shape[-2] for shape in shapes[1:]]
    if all(isinstance(length, int) for length in lengths):
        whole = covered == sum(length for length in lengths if isinstance(length, int))
    else:
        named = isinstance(covered, ir.SymbolicDim) and covered.value is not None
        whole = named and lengths == [covered]
    require(whole, "its mask may be shorter than its keys, which needs opset 24")


CHANGES = (
    OpsetChange(8, "MaxPool", down=_max_pool_down_to_7),
    OpsetChange(9, "BatchNormalization", up=_batch_norm_spatial),
    OpsetChange(10, "Dropout", _dropout_mask, _dropout_mask),
    OpsetChange(10, "MaxPool", down=_undilated),
    OpsetChange(11, "Gemm", down=_gemm_down_to_10),
    OpsetChange(12, "Dropout", _dropout_up, _dropout_down),
    OpsetChange(14, "BatchNormalization", _batch_norm_inference, _batch_norm_inference),
    OpsetChange(18, "LpPool", down=_undilated),
    OpsetChange(19, "AveragePool", down=_average_pool_down),
    OpsetChange(21, "GroupNormalization", _group_norm_up, refuse("its earlier form is withdrawn")),
    OpsetChange(22, "AveragePool LpPool MaxPool", _pool_up, _pool_down),
    OpsetChange(24, "Attention", down=_attention_down),
    OpsetChange(29, "Gemm", down=_gemm_down_to_28),
    OpsetChange(
        29,
        "MeanVarianceNormalization",
        _variance_up,
        refuse("before opset 29 its variance cancels badly and its epsilon is fixed"),
    ),
)
