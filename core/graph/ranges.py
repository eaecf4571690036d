"""Proven bounds on the numbers in a tensor, by interval arithmetic.

Rounding is monotonic, so rounding an interval's ends as each operator would keeps it sound.
Only a few producers are visited: beyond them, a tensor holds whatever its type can.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, small_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, is_tensor, sizes
from opcheck.core.graph.walk import operands, optional_input, produced_by

Range = tuple[float, float]
Lookup = Callable[[ir.Value], Range]

UNBOUNDED = (-math.inf, math.inf)
_MAX_VISITED = 96
_EXACT_INTEGERS = 2.0**53


def value_range(
    value: ir.Value,
    float16: bool = False,
    known: Callable[[ir.Value], Range | None] = lambda value: None,
) -> Range:
    """Bounds that hold for every input of the model, NaN aside.

    With `float16`, they also hold on a device that computes every float in float16.
    `known` gives the bounds that the caller has proved by other means.
    """
    found: dict[ir.Value, Range] = {}
    visited: set[ir.Value] = set()
    pending = [value]
    while pending:
        current = pending[-1]
        node = current.producer()
        rule = _RULES.get(node.op_type) if node is not None and node.domain == "" else None
        if current in found:
            pending.pop()
        elif proven := known(current):
            found[current] = _stored(proven, current, float16)
        elif is_constant(current):
            found[current] = _stored(_of_constant(current), current, float16)
        elif node is None or rule is None or (current.index() and node.op_type != "Split"):
            found[current] = _stored(UNBOUNDED, current, float16)
        elif current in visited:
            bounds = rule(node, lambda operand: found.get(operand, UNBOUNDED))
            found[current] = _stored(bounds, current, float16)
        else:
            visited.add(current)
            if len(visited) < _MAX_VISITED:
                pending += [v for v in _data(node) if v not in visited]
    return found[value]


def greatest_k(k: ir.Value) -> float:
    """An upper bound of a computed count. Exporters spell the lesser of two with a Where."""
    while (view := produced_by(k, "Cast", "Reshape", "Squeeze", "Unsqueeze")) is not None:
        k = operands(view)[0]
    if (least := produced_by(k, "ReduceMin")) and (both := produced_by(least.inputs[0], "Concat")):
        ends = (value_range(part)[1] for part in operands(both) if element_count(part))
        return min(ends, default=math.inf) if element_count(k) == 1 else math.inf
    where, tests = produced_by(k, "Where"), ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    if where and (test := produced_by(where.inputs[0], *tests)):
        sides = operands(test)[:: 1 if "Less" in test.op_type else -1]
        if sides == operands(where)[1:]:
            return min(value_range(side)[1] for side in sides)
    return value_range(k)[1]


def bounding_constants(value: ir.Value) -> Iterator[ir.Value]:
    """The constants that a value's range may rest on."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        node = current.producer()
        if is_constant(current):
            yield current
        elif node is not None and value_range(current) != _stored(UNBOUNDED, current, False):
            fresh = [operand for operand in _data(node) if operand not in seen]
            seen.update(fresh)
            pending += fresh


def _data(node: ir.Node) -> list[ir.Value]:
    if node.op_type in _FIXED:
        return []
    return operands(node)[:1] if node.op_type in _SELECTING else operands(node)


def _of_constant(value: ir.Value) -> Range:
    data = small_constant(value)
    if data is None or data.size == 0 or data.dtype.kind in "cOSU":
        return UNBOUNDED
    numbers = data.astype(np.float64)
    return _hull([numbers.min(), numbers.max()])


def _stored(bounds: Range, value: ir.Value, float16: bool) -> Range:
    """Bounds on real numbers, once those are rounded to a value's type or wrap around in it."""
    dtype = value.dtype if is_tensor(value) else None
    if dtype == ir.DataType.BOOL:
        return 0.0, 1.0
    if dtype is not None and dtype.is_integer():
        low, high = _extremes(dtype)
        if max(low, -_EXACT_INTEGERS) <= bounds[0] and bounds[1] <= min(high, _EXACT_INTEGERS):
            return float(math.floor(bounds[0])), float(math.ceil(bounds[1]))
        return low, high
    if dtype is None or not dtype.is_floating_point() or dtype.bitwidth < 16 or bounds == UNBOUNDED:
        return UNBOUNDED
    # Runtimes may keep a narrow type's results in float32.
    types = {dtype.numpy(), np.float32 if dtype.bitwidth == 16 else dtype.numpy()}
    with np.errstate(over="ignore"):
        rounded = [np.array(bounds).astype(t) for t in (*types, *[np.float16] * float16)]
    return _hull(end for ends in rounded for end in ends)


@cache
def _extremes(dtype: ir.DataType) -> Range:
    return float(dtype.min), float(dtype.max)


def _hull(numbers: Iterable[float]) -> Range:
    ends = [float(n) for n in numbers]
    return UNBOUNDED if any(map(math.isnan, ends)) else (min(ends), max(ends))


def _first(node: ir.Node, of: Lookup) -> Range:
    return of(operands(node)[0])


def _monotonic(function: Callable[[float], float]) -> Callable[[ir.Node, Lookup], Range]:
    return lambda node, of: _hull(map(function, _first(node, of)))


def _corners(function: Callable[[float, float], float]) -> Callable[[ir.Node, Lookup], Range]:
    """For an operator that is monotonic in each of its inputs."""

    def rule(node: ir.Node, of: Lookup) -> Range:
        bounds, *others = map(of, operands(node))
        for other in others:
            bounds = _hull(function(a, b) for a in bounds for b in other)
        return bounds

    return rule


def _product(a: float, b: float) -> float:
    return a * b if a and b else 0.0  # 0 * inf is NaN, which bounds leave aside


def _multiply(node: ir.Node, of: Lookup) -> Range:
    low, high = _corners(_product)(node, of)
    return (max(low, 0.0), high) if node.inputs[0] is node.inputs[1] else (low, high)


def _divide(node: ir.Node, of: Lookup) -> Range:
    low, high = of(operands(node)[1])
    return UNBOUNDED if low <= 0 <= high else _corners(lambda a, b: a / b)(node, of)


def _absolute(node: ir.Node, of: Lookup) -> Range:
    low, high = _first(node, of)
    return max(low, -high, 0.0), max(-low, high)


def _clip(node: ir.Node, of: Lookup) -> Range:
    low, high = _first(node, of)
    for position, name, pick, default in ((1, "min", max, -math.inf), (2, "max", min, math.inf)):
        given = optional_input(node, position)
        limit = (attribute(node, name, default),) * 2 if given is None else of(given)
        low, high = pick(low, limit[0]), pick(high, limit[1])
    return low, high


def _any_of(first: int) -> Callable[[ir.Node, Lookup], Range]:
    return lambda node, of: _hull(end for value in operands(node)[first:] for end in of(value))


def _average(node: ir.Node, of: Lookup) -> Range:
    """Padding can pull an average towards zero, and its many roundings push it outwards."""
    return _hull((0.0, *(end * (1 + 2.0**-6) for end in _first(node, of))))


def _maximum(node: ir.Node, of: Lookup) -> Range:
    """The maximum of nothing is the type's extreme."""
    return _first(node, of) if element_count(operands(node)[0]) else UNBOUNDED


def _pad(node: ir.Node, of: Lookup) -> Range:
    given = optional_input(node, 2)
    fill = (attribute(node, "value", 0.0),) if given is None else of(given)
    return _hull((*_first(node, of), *fill))


def _leaky(node: ir.Node, of: Lookup) -> Range:
    """Its slope is rounded too, so the negative side gets some room."""
    low, high = _first(node, of)
    slope = attribute(node, "alpha") * (1 + 2.0**-6)
    return _hull((0.0, _product(min(low, 0.0), slope), max(high, 0.0)))


def _index(node: ir.Node, of: Lookup) -> Range:
    shape, axis = sizes(operands(node)[0]) or (), attribute(node, "axis", 0)
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return (0.0, size - 1.0) if size else (0.0, _EXACT_INTEGERS)


def _resize(node: ir.Node, of: Lookup) -> Range:
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return UNBOUNDED
    modes = {"nearest": _first(node, of), "linear": _average(node, of)}
    return modes.get(attribute(node, "mode"), UNBOUNDED)


_FIXED = {
    **dict.fromkeys(("HardSigmoid", "Hardmax", "Sigmoid", "Softmax"), (0.0, 1.0)),
    **dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"), (-1.0, 1.0)),
    **dict.fromkeys(("Exp", "Softplus", "Sqrt"), (0.0, math.inf)),
    **dict.fromkeys(("NonZero", "Shape", "Size"), (0.0, _EXACT_INTEGERS)),
    "HardSwish": (-0.376, math.inf),
}
# Each of their results is an element of their first input.
_SELECTING = (
    *("Compress", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK"),
    *("Transpose", "Unsqueeze"),
)
_RULES: dict[str, Callable[[ir.Node, Lookup], Range]] = {
    **dict.fromkeys(_FIXED, lambda node, of: _FIXED[node.op_type]),
    **dict.fromkeys(_SELECTING, _first),
    **dict.fromkeys(("ArgMax", "ArgMin"), _index),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "ReduceMean"), _average),
    **dict.fromkeys(("Cast", "CastLike"), _first),
    **dict.fromkeys(("GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"), _maximum),
    "Abs": _absolute,
    "Add": _corners(lambda a, b: a + b),
    "Ceil": _monotonic(np.ceil),
    "Clip": _clip,
    "Concat": _any_of(0),
    "Div": _divide,
    "Floor": _monotonic(np.floor),
    "LeakyRelu": _leaky,
    "Max": _corners(max),
    "Min": _corners(min),
    "Mul": _multiply,
    "Neg": _monotonic(lambda end: -end),
    "Pad": _pad,
    "Relu": _monotonic(lambda end: max(end, 0.0)),
    "Resize": _resize,
    "Round": _monotonic(np.rint),
    "Sub": _corners(lambda a, b: a - b),
    "Where": _any_of(1),
}
