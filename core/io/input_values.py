"""Values that a model is likely to accept, judged by an input's type, name and readers."""

from __future__ import annotations  # so that numpy.random loads only when it is used

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from opcheck.core.graph.constants import uniform_constant
from opcheck.core.graph.schemas import attribute, schema_of
from opcheck.core.graph.values import sizes, static_shape
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.io.decoders import Lengths, is_mask, role_of, token_count_input

_WORDS = np.array(["the", "quick", "Brown", "fox", "7", ""], dtype=object)
_KEEPS_VALUES = (
    *("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_INDEXED = ("Gather", "GatherElements", "Scatter", "ScatterElements")
# Parameters that are valid at these values whatever the data, by their names in the schemas.
_SAFE_PARAMETERS = {
    **dict.fromkeys(("axis", "starts", "batch_indices", "offsets", "start"), 0),
    **dict.fromkeys(("steps", "repeats", "pads", "delta", "scales", "k"), 1),
    **dict.fromkeys(("depth", "limit", "m", "max_output_boxes_per_class"), 4),
    **dict.fromkeys(("ratio", "iou_threshold"), 0.5),
    "training_mode": 0,
    "ends": 2**31 - 1,
}


@dataclass(frozen=True)
class FeedContext:
    """What the inputs of one run must agree on."""

    lengths: Lengths
    turn: int  # which of its values a switch takes


def plausible_values(
    value: ir.Value, shape: tuple[int, ...], setting: FeedContext, random: np.random.Generator
) -> NDArray[Any]:
    assert value.dtype is not None
    if value.dtype == ir.DataType.STRING:
        return np.asarray(random.choice(_WORDS, shape), dtype=object)
    readers = list(_readers(value))
    data = _as_parameter(readers, shape)
    if data is None and is_mask(value) and not value.dtype.is_floating_point():
        data = _mask(value, shape, setting)
    elif data is None and value.dtype == ir.DataType.BOOL:
        is_on = setting.lengths.past > 0 if "cache" in (value.name or "") else setting.turn % 2 > 0
        data = random.random(shape) < 0.5 if max(shape, default=1) > 1 else is_on
    elif data is None and value.dtype.is_integer():
        data = _integers(value, readers, shape, setting, random)
    elif data is None:
        data = _floats(value, readers, shape, random)
    return np.array(np.broadcast_to(data, shape)).astype(value.dtype.numpy(), copy=False)


def _mask(value: ir.Value, shape: tuple[int, ...], setting: FeedContext) -> ArrayLike:
    """In a batch, the last row is padded by one token."""
    if len(shape) == 1 and any(role_of(*use) for use in value.uses()):
        return setting.lengths.past + setting.lengths.new  # where each row ends
    mask = np.ones(shape, np.int8)
    if len(shape) == 2 and min(shape) > 1:
        mask[-1, -1] = 0
    return mask


def _readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that read these values, however they have been rearranged, nearest first."""
    pending = deque([value])
    while pending:
        for node, index in pending.popleft().uses():
            if index == 0 and is_op(node, *_KEEPS_VALUES):
                pending.extend(node.outputs)
            else:
                yield node, index


def _role(node: ir.Node, index: int) -> str:
    schema = schema_of(node)
    return schema.inputs[index].name.lower() if schema and index < len(schema.inputs) else ""


def _as_parameter(readers: list[tuple[ir.Node, int]], shape: tuple[int, ...]) -> ArrayLike | None:
    """A value for an input that an operator takes as its axes, sizes or the like."""
    for node, index in readers if len(shape) <= 1 else ():
        role, count = _role(node, index), shape[0] if shape else 1
        if role in ("shape", "sizes") or is_op(node, "ConstantOfShape"):
            for example in (node.outputs[0], operands(node)[0]):
                wanted = static_shape(example)
                if wanted is not None and len(wanted) == count:
                    return np.reshape(wanted, shape)
            return np.reshape([1] * (count - 1) + [-1 if is_op(node, "Reshape") else 1], shape)
        if role == "axes":
            return np.arange(count).reshape(shape)
        if role == "split" and is_op(node, "Split") and (total := _axis_size(node)) and count:
            return np.reshape([len(part) for part in np.array_split(range(total), count)], shape)
        if role == "count" and is_op(node, "Unpack"):
            return _unpacked_count(node)
        if role in _SAFE_PARAMETERS and not is_op(node, "Attention"):
            return _SAFE_PARAMETERS[role]
    return None


def _unpacked_count(node: ir.Node) -> int:
    """The declared count, else as many items as the words hold."""
    declared, dtype = _axis_size(node, node.outputs[0]), operands(node)[0].dtype
    if declared is not None or dtype is None:
        return declared or 0
    return (_axis_size(node) or 0) * dtype.bitwidth // max(int(attribute(node, "bits", 1)), 1)


def _axis_size(node: ir.Node, value: ir.Value | None = None) -> int | None:
    """The size of a value, by default the first input, along the node's axis."""
    shape, axis = sizes(value or operands(node)[0]), attribute(node, "axis", 0)
    return shape[axis] if shape and -len(shape) <= axis < len(shape) else None


def index_limit(node: ir.Node, index: int) -> int | None:
    """How many values are valid for an input that a node uses as an index."""
    role, shape = _role(node, index), sizes(operands(node)[0]) or ()
    if role == "indices" and is_op(node, *_INDEXED):
        return _axis_size(node) or 1
    if node.op_type == "GatherBlockQuantized" and index == 1:
        return shape[attribute(node, "gather_axis", 0)] if shape else 1
    if role == "indices" and is_op(node, "GatherND", "ScatterND"):
        return min((size or 1 for size in shape), default=1)
    if role == "group_indices":
        return (sizes(operands(node)[1]) or (1,))[0] or 1
    if role == "write_indices":
        return 1
    if is_op(node, "Pack") and index == 0:
        return int(attribute(node, "radix") or 2 ** attribute(node, "bits", 1))
    if role in ("labels", "target") and len(shape) > 1:
        return shape[1] or 1
    return None


def _integers(
    value: ir.Value,
    readers: list[tuple[ir.Node, int]],
    shape: tuple[int, ...],
    setting: FeedContext,
    random: np.random.Generator,
) -> ArrayLike:
    assert value.dtype is not None
    name, largest = (value.name or "").lower(), int(value.dtype.max)
    roles = [(node, role) for node, index in readers if (role := role_of(node, index))]
    for node, role in roles:
        if (count := token_count_input(node, role, setting.lengths)) is not None:
            return count
    if shape and any(role == "positions" for _, role in roles):
        return setting.lengths.past + np.arange(shape[-1])
    if len(shape) <= 1 and "len" in name:
        return min(setting.lengths.new, largest)
    limits = [limit for reader in readers if (limit := index_limit(*reader))]
    if "position" in name and shape:
        return (setting.lengths.past + np.arange(shape[-1])) % min(limits, default=largest)
    if limits:
        return random.integers(0, min(*limits, largest + 1), shape)
    if "type_id" in name or "segment" in name:
        return 0
    cases = [uniform_constant(n.inputs[1 - i]) for n, i in readers if is_op(n, "Equal")]
    known = list(dict.fromkeys(case for case in cases if case is not None))
    if known and all(size == 1 for size in shape):  # a switch, such as a sampling rate
        options = [*known, known[0] // 2 or known[0] + 1]
        return options[setting.turn % len(options)]
    for node, index in readers:
        if index == 1 and is_op(node, "Div", "Mod", "Pow", "BitShift"):
            return random.integers(1, min(4, largest + 1), shape)
    if value.dtype.bitwidth <= 8:
        return random.integers(int(value.dtype.min), largest + 1, shape, np.int16)
    return random.integers(0, 10, shape, np.int8)


def _floats(
    value: ir.Value,
    readers: list[tuple[ir.Node, int]],
    shape: tuple[int, ...],
    random: np.random.Generator,
) -> ArrayLike:
    if "mask" in (value.name or "").lower():
        return 1.0
    unit = random.random(shape, np.float64 if value.dtype == ir.DataType.DOUBLE else np.float32)
    if any(is_op(node, "Acosh") for node, _ in readers):
        return unit + 1
    is_setting = len(shape) <= 1 and any(w in (value.name or "") for w in ("scale", "speed"))
    if is_setting or any(_needs_positive(*reader) for reader in readers):
        return unit + 0.5
    return unit * 2 - 1


def _needs_positive(node: ir.Node, index: int) -> bool:
    role = _role(node, index)
    return (
        is_op(node, "Log", "Sqrt", "Reciprocal", "ReduceLogSum")
        or (is_op(node, "Div", "Mod") and index == 1)
        or (is_op(node, "Pow") and index == 0 and (uniform_constant(node.inputs[1]) or 0.5) % 1 > 0)
        or role.endswith(("_scale", "var"))
    )
