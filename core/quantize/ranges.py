"""The error that each possible range would cause in a tensor, where its readers see it."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, uniform_constant
from opcheck.core.graph.ranges import Range
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.passes.quantized import INT8_MAX
from opcheck.core.quantize.statistics import Statistics
from opcheck.core.run.tensors import Array

# Shares of the largest magnitude that was seen, down to 1/64.
_SHARES = 2.0 ** -(np.arange(49) / 8)
# What is cut off is all on one side, and in the strongest features; rounding errors cancel.
_CLIPPING_WEIGHT = 8.0

_Curve = Callable[[Array], list[Array]]
_POINTWISE: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Clip": np.clip,
    "Div": np.divide,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


class Errors:
    """The error of rounding one tensor, as a share of its mean square.

    It is taken after the tensor's activation, if it has one.
    """

    def __init__(self, value: ir.Value, seen: Statistics, floor: float) -> None:
        """Its readers cannot tell values below `floor` apart."""
        self.low, self.high, self.peak = max(seen.low, floor), seen.high, seen.peak
        self._values, self._shares = seen.histogram()
        self._values = self._values.clip(floor)
        self._curve = _curve(value)

    def at(self, lows: Array, highs: Array) -> Array:
        low, high, x = lows[:, None], highs[:, None], self._values[None]
        inside, noise = np.clip(x, low, high), (high - low) / (2 * INT8_MAX) / 12**0.5
        step = np.minimum(noise, np.abs(x))  # a small value only becomes 0
        total = np.zeros(len(lows))
        with np.errstate(all="ignore"):
            curves = map(self._curve, (x, inside, inside + step, inside - step))
            for exact, cut, above, below in zip(*curves, strict=True):
                error = _CLIPPING_WEIGHT * (cut - exact) ** 2
                error += ((above - cut) ** 2 + (below - cut) ** 2) / 2
                size = (exact**2 * self._shares).sum()
                total += np.nan_to_num((error * self._shares).sum(1) / max(size, 1e-30))
        return total


def best_reach(members: Sequence[Errors]) -> float:
    """The one range for tensors that share a scale."""
    reaches = max(member.peak for member in members) * _SHARES
    return float(reaches[np.argmin(sum(member.at(-reaches, reaches) for member in members))])


def best_range(members: Sequence[Errors]) -> Range:
    """The same, where the two ends are free. Each is chosen in turn."""
    whole = min(member.low for member in members), max(member.high for member in members)
    ends = np.array(whole)
    for side in (0, 1, 0) if whole[0] else (1,):
        options = np.repeat(ends[:, None], len(_SHARES), axis=1)
        options[side] = whole[side] * _SHARES
        ends = options[:, np.argmin(sum(member.at(*options) for member in members))]
    return float(ends[0]), float(ends[1])


def _curve(value: ir.Value) -> _Curve:
    """The values that follow from this tensor alone, element by element, and that others read."""
    nodes: list[ir.Node] = []
    made = [value]
    for source in made:
        for node in source.consumers():
            known = all(v in made or _scalar(v) is not None for v in operands(node))
            if known and node not in nodes and is_op(node, *_POINTWISE):
                nodes.append(node)
                made.append(node.outputs[0])
    ends = [v for v in made if v.is_graph_output() or any(n not in nodes for n in v.consumers())]

    def curve(x: Array) -> list[Array]:
        data: dict[ir.Value | None, Array] = {value: x}
        for node in nodes:
            inputs = [data[v] if v in data else _scalar(v) for v in node.inputs]
            if is_op(node, "Clip"):
                bounds = zip((*inputs, None, None)[1:3], ("min", "max"), (-1, 1), strict=True)
                inputs[1:] = (
                    attribute(node, name, sign * np.inf) if given is None else given
                    for given, name, sign in bounds
                )
            data[node.outputs[0]] = _POINTWISE[node.op_type](*inputs)
        return [data[end] for end in ends or [value]]

    return curve if all(len(node.inputs) <= 2 or is_op(node, "Clip") for node in nodes) else _same


def _same(x: Array) -> list[Array]:
    return [x]


def _scalar(value: ir.Value | None) -> float | None:
    return uniform_constant(value) if is_constant(value) else None
