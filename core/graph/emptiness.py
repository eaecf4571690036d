"""Which axes are empty, cannot be, or may turn out so because the data decides their size."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from opcheck.core.graph.constants import NotConstant, argument
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank, sizes
from opcheck.core.graph.walk import BROADCASTING, is_op, operands, produced_by

Axis = tuple[ir.Value, int]

# The axis of each operator's first output that holds what it selected.
_SELECTORS = {"NonZero": 1, "NonMaxSuppression": 0}
_SHAPED_BY_FIRST_INPUT = frozenset(
    [
        "Cast",
        "CastLike",
        "Clip",
        "CumSum",
        "LayerNormalization",
        "Pad",
        "ScatterElements",
        "ScatterND",
        "Slice",
        "Split",
        "TopK",
        "Trilu",
    ]
)
_LONGEST_SHAPE = 8
_SELECTOR = "opcheck.emptied_by"


def stated_axes(node: ir.Node) -> list[int] | None:
    """A reduction's axes as the model spells them. None if they are computed at run time."""
    try:
        axes = argument(node, "axis" if node.op_type.startswith("Arg") else "axes", [])
    except NotConstant:
        return None
    return [axes] if isinstance(axes, int) else list(axes)


def reduced_axes(node: ir.Node) -> list[int] | None:
    """The axes that a reduction folds. None if they or the rank are not known."""
    axes, count = stated_axes(node), rank(operands(node)[0])
    if axes == [] and attribute(node, "noop_with_empty_axes"):
        return []
    if axes is None or count is None:
        return None
    return sorted({axis % count for axis in axes or range(count)}) if count else []


def possibly_reduced_axes(node: ir.Node) -> list[int]:
    """The axes that a Reduce operator folds, or all that it might."""
    axes = reduced_axes(node)
    return list(range(rank(operands(node)[0]) or 0)) if axes is None else axes


def reduces_something(node: ir.Node) -> bool:
    """Whether no axis that a Reduce operator folds can be empty."""
    x = operands(node)[0]
    return x.shape is not None and all(
        is_never_empty(x, axis) for axis in possibly_reduced_axes(node)
    )


def is_never_empty(value: ir.Value, axis: int) -> bool:
    while (size := _size(value, axis)) is None:
        node = value.producer()
        if node is not None and is_op(node, "Concat") and _axis_of(node, value) == axis:
            return any(_size(part, axis) for part in operands(node))
        if node is not None and is_op(node, "Pad") and (pads := _pads(node, axis)) != (0, 0):
            return pads is not None and min(pads) >= 0
        if node is None or not is_op(node, "Cast", "Pad", "Not", "Neg", "BitwiseXor"):
            return False
        value = operands(node)[0]
    return size > 0


def empty_axis(x: ir.Value, axes: Iterable[int] | None = None) -> str | None:
    """One of the axes, by default of all, that is empty or that the data can empty, in words."""
    for axis in range(rank(x) or 0) if axes is None else axes:
        if _size(x, axis) == 0:
            return f"axis {axis} is empty"
        if selector := emptied_by(x, axis):
            return f"axis {axis} is empty when {selector} finds nothing"
    return None


def emptied_by(value: ir.Value, axis: int) -> str | None:
    """The operator that selects what an axis holds, and so may leave it empty.

    A size that comes from the model's inputs is the caller's to choose, and is not followed.
    """
    pending, seen = [(value, axis)], set[Axis]()
    found: str | None = None
    while pending and not found:
        source, index = item = pending.pop()
        node = source.producer()
        if item in seen or node is None or _size(source, index) is not None:
            continue
        seen.add(item)
        if (key := f"{_SELECTOR}.{index}") in source.meta:
            found = source.meta[key]
        elif node.domain == "" and _selected_axis(node, source) == index:
            found = node.op_type
        elif not is_never_empty(source, index):
            pending.extend(_sources(node, source, index))
    # Remembered, or a graph with many reductions would be walked once for each.
    for source, index in [(value, axis)] if found else seen:
        source.meta[f"{_SELECTOR}.{index}"] = found
    return found


def _size(value: ir.Value, axis: int) -> int | None:
    shape = sizes(value)
    return shape[axis] if shape and 0 <= axis < len(shape) else None


def _axis_of(node: ir.Node, value: ir.Value) -> int:
    return int(attribute(node, "axis", 0)) % (rank(value) or 1)


def _pads(node: ir.Node, axis: int) -> tuple[int, int] | None:
    count = rank(node.outputs[0]) or 1
    try:
        pads, axes = argument(node, "pads", []), argument(node, "axes") or range(count)
    except NotConstant:
        return None
    ends = zip(pads, pads[len(pads) // 2 :], strict=False)
    return dict(zip((a % count for a in axes), ends, strict=False)).get(axis, (0, 0))


def _selected_axis(node: ir.Node, value: ir.Value) -> int | None:
    return _axis_of(node, value) if node.op_type == "Compress" else _SELECTORS.get(node.op_type)


def _sources(node: ir.Node, value: ir.Value, axis: int) -> Iterator[Axis]:
    """The axes of a node's inputs whose emptiness would carry over to one axis of an output."""
    inputs, count = operands(node), rank(value) or 0
    if not inputs:
        return
    first, op = inputs[0], node.op_type if node.domain == "" else ""
    if op in BROADCASTING:
        aligned = ((v, axis - count + (rank(v) or count)) for v in inputs)
        yield from ((v, a) for v, a in aligned if a >= 0)
    elif op == "Transpose" and count:
        yield first, (attribute(node, "perm") or range(count)[::-1])[axis]
    elif op == "Gather" and len(inputs) == 2 and (depth := rank(inputs[1])) is not None:
        start = _axis_of(node, first)
        if start <= axis < start + depth:
            yield inputs[1], axis - start
        else:
            yield first, axis if axis < start else axis - depth + 1
    elif op == "GatherND" and len(inputs) == 2 and (depth := rank(inputs[1])) is not None:
        yield (inputs[1], axis) if axis < depth - 1 else (first, axis - count + (rank(first) or 0))
    elif op == "Concat":
        yield from ((part, axis) for part in inputs)
    elif op == "MatMul" and all((rank(v) or 0) > 1 for v in inputs):
        sides = inputs if axis < count - 2 else [inputs[axis == count - 1]]
        yield from ((v, axis - count + (rank(v) or 0)) for v in sides)
    elif op.startswith("Reduce") and (axes := reduced_axes(node)) is not None:
        kept = [a for a in range(rank(first) or 0) if a not in axes or attribute(node, "keepdims")]
        yield from ((first, a) for a in kept[axis : axis + 1])
    elif op in _SHAPED_BY_FIRST_INPUT or (len(inputs) == 1 and rank(first) == count != 0):
        yield from [(first, axis)] if op != "Flatten" else _all_axes(first)
    else:
        for source in inputs:
            yield from _all_axes(source)
            yield from _measured_axes(source)


def _all_axes(value: ir.Value) -> Iterator[Axis]:
    return ((value, axis) for axis in range(rank(value) or 2))


def _measured_axes(shape: ir.Value) -> Iterator[Axis]:
    """The axes whose sizes a small integer tensor was computed from."""
    pending, seen = [shape], set()
    while pending:
        value = pending.pop()
        node = value.producer()
        small = value.dtype == ir.DataType.INT64 and (element_count(value) or 99) <= _LONGEST_SHAPE
        if node is None or not small or value in seen:
            continue
        seen.add(value)
        if produced_by(value, "Shape", "Size"):
            yield from _all_axes(operands(node)[0])
        else:
            pending.extend(operands(node))
