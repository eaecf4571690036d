"""Where integer kernels are quicker than floats, by prices that a benchmark has measured.

No time is taken here, so the same model always gets the same answer.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, sizes, static_shape
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.graph.work import is_depthwise
from opcheck.core.io.samples import spread_over
from opcheck.core.loss.judge import Judge
from opcheck.core.plan.cut import Link, cheapest_fallback
from opcheck.core.quantize.engine import activations, layers_of
from opcheck.core.quantize.simulation import Simulation
from opcheck.core.quantize.statistics import Observed
from opcheck.core.run.runner import Subject
from opcheck.core.target.protocol import Place
from opcheck.core.target.scheme import VIEWS, KernelPrices, Scheme

Sizes = Callable[[ir.Value], int]

_MARGIN = 1.15  # a smaller gain lies within the error of the prices
# Shares of the float time: as planned, and once the layers that lose too much are back in floats.
_WORTH_IT, _STILL_WORTH_IT = 0.7, 0.8
_NO_LOSS = 0.92  # on every processor, with room for the error of the prices
_LANES = 16  # the quick kernels need channels in multiples of this
_SAMPLES_FOR_SIZES = 2
# What one value of a result costs goes by these kinds. Fused or free operators have none.
_KINDS = {
    "AveragePool": "pool",
    "BatchNormalization": "hard sigmoid",
    "Concat": "concat",
    "HardSigmoid": "hard sigmoid",
    "LeakyRelu": "leaky",
    "MaxPool": "pool",
    "Resize": "resize",
    "Sigmoid": "sigmoid",
    "Slice": "copy",
    "Split": "copy",
    "Transpose": "copy",
}


class TimeEstimator:
    """The estimated time of a model, with some of its layers in integers."""

    def __init__(self, model: ir.Model, scheme: Scheme, size: Sizes) -> None:
        self._layers, self._scheme, self._size = layers_of(model), scheme, size
        self._tensors = list(activations(model))

    def in_floats(self, possible: Collection[ir.Node]) -> set[ir.Node]:
        """The layers that are best left in floats. Only the `possible` ones have a choice."""
        plans = (self._quickest(prices, possible) for prices in self._scheme.prices)
        narrow = next((plan for plan in plans if self._gains(plan, _WORTH_IT)), set())
        return self._layers.keys() - narrow

    def still_gains(self, narrow: Collection[ir.Node]) -> bool:
        return self._gains(narrow, _STILL_WORTH_IT)

    def _gains(self, narrow: Collection[ir.Node], most: float) -> bool:
        """Whether some processor takes at most that share of the float time, and none loses."""
        after, before = self.amounts(narrow), self.amounts(())
        shares = [_time(each, after) / max(_time(each, before), 1) for each in self._scheme.prices]
        return min(shares) <= most and max(shares) <= _NO_LOSS

    def _quickest(self, prices: KernelPrices, possible: Collection[ir.Node]) -> set[ir.Node]:
        surcharges = {}
        for node in (node for node in self._layers if node in possible):
            terms = self._terms(node)
            extra = _MARGIN * _cost(prices.integers, terms) - _cost(prices.floats, terms)
            surcharges[node] = round(extra)
        price = _MARGIN * (prices.integers["edge"] + prices.floats["edge"])
        links: list[Link[ir.Node]] = [
            (list(self._ends(value, surcharges)), round(price * self._size(value)))
            for value in self._tensors
        ]
        return surcharges.keys() - cheapest_fallback(surcharges, links)

    def amounts(self, narrow: Collection[ir.Node]) -> tuple[Counter[str], Counter[str]]:
        """The work of each kind: in floats, and in integers."""
        floats, integers, narrow = Counter(run=1), Counter[str](), set(narrow)
        for node in self._layers:
            (integers if node in narrow else floats).update(self._terms(node))
        for value in self._tensors:
            ends, size = set(self._ends(value, narrow)), self._size(value)
            is_edge = value.is_graph_output() or value.producer() is None
            changes = Place.FALLBACK in ends and len(ends) > 1
            integers.update(edge=size * changes, layer=changes)
            floats["edge"] += size * (changes != is_edge)  # floats leave their blocks of channels
        return floats, integers

    def _ends(self, value: ir.Value, narrow: Collection[ir.Node]) -> Iterator[ir.Node | Place]:
        maker = value.producer()
        gives_codes = maker in narrow and maker and maker.op_type not in self._scheme.float_results
        yield maker if maker and gives_codes else Place.FALLBACK
        for node in (node for node in value.consumers() if node in self._layers):
            yield node if node in narrow else Place.FALLBACK
        if value.is_graph_output():
            yield Place.FALLBACK

    def _terms(self, node: ir.Node) -> dict[str, int]:
        values = sum(map(self._size, node.outputs))
        if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
            return _of_product(node, values, self._size)
        if is_op(node, "GlobalAveragePool", "ReduceMean"):
            return {"mean": self._size(operands(node)[0]), "layer": 1}
        if is_op(node, "HardSwish"):
            return {"hard sigmoid": values, "multiply": values, "layer": 2}
        if is_op(node, "Add", "Div", "Mul", "Sub"):
            kind = _of_arithmetic(node, values, self._size)
        elif is_op(node, "Clip", "Relu", *VIEWS - _KINDS.keys()):
            kind = None
        else:
            kind = _KINDS.get(node.op_type, "other")
        return {kind: values, "layer": 1} if kind else {}


def sizes_in(judge: Judge, subject: Subject) -> Sizes:
    """Where a size is free, as large as a few samples make it. Raises RunFailed."""
    free = {v.name or "" for v in activations(subject.model) if element_count(v) is None}
    if not free:
        return lambda value: element_count(value) or 0
    indices = spread_over(judge.data.distinct, _SAMPLES_FOR_SIZES)
    seen = Simulation(judge, subject).survey(indices, "Finding sizes", Observed.SIZES, free).tensors
    found = {name: each.size for name, each in seen.items()}
    return lambda value: element_count(value) or found.get(value.name or "", 0)


def _time(prices: KernelPrices, amounts: tuple[Counter[str], Counter[str]]) -> float:
    return sum(map(_cost, (prices.floats, prices.integers), amounts))


def _cost(prices: dict[str, float], terms: dict[str, int]) -> float:
    """A kind that was not measured on this processor is left to the others to price."""
    return sum(prices.get(kind, 0) * amount for kind, amount in terms.items())


def _of_arithmetic(node: ir.Node, values: int, size: Sizes) -> str | None:
    """A constant factor folds into a scale, and a constant term is what a HardSigmoid becomes."""
    is_sum = is_op(node, "Add", "Sub")
    if any(is_constant(value) and element_count(value) == 1 for value in operands(node)):
        return "hard sigmoid" if is_sum else None
    if any(size(value) < values for value in operands(node)):
        return "broadcast"
    return "add" if is_sum else "multiply"


def _of_product(node: ir.Node, values: int, size: Sizes) -> dict[str, int]:
    shape = static_shape(operands(node)[1]) or (1, 1)
    weights = math.prod(shape)
    if not is_op(node, "Conv"):
        is_turned = is_op(node, "Gemm") and attribute(node, "transB")
        outputs = shape[1 if is_op(node, "ConvTranspose") else 0 if is_turned else -1]
        return {"matrix": values * weights // max(outputs, 1), "weight": weights, "layer": 1}
    taps = math.prod(shape[1:])
    if is_depthwise(node):
        kind = "odd depthwise" if shape[0] % _LANES else "depthwise"
        return {kind: values * taps, "depthwise result": values, "layer": 1}
    if (groups := attribute(node, "group")) > 1:
        kind = "grouped"
    elif shape[1] % 4:
        kind = "thin"
    else:
        kind = "pointwise" if taps == shape[1] else "dense"
    read, filters = size(operands(node)[0]), shape[0] // groups
    inside = shape[1] * _taps_inside(node, shape[2:])
    windows = values // max(filters, 1)
    return {
        kind: values * inside,
        "outside": values * (taps - inside),
        "idle lanes": windows * taps * (-filters % _LANES),
        "window": windows,
        "window rows": windows * (taps // max(shape[1] * shape[-1], 1)) * (taps > shape[1]),
        "group taps": windows * (taps // max(shape[1], 1)) * (groups > 1),
        "read": read,
        "result": values,
        "weight": shape[0] * inside,
        "layer": 1,
    }


def _taps_inside(conv: ir.Node, kernel: Sequence[int]) -> int:
    """Floats skip the taps that fall outside a small map, and integers do not."""
    sides = (sizes(operands(conv)[0]) or ())[2:] or [None] * len(kernel)
    steps = attribute(conv, "dilations", None) or [1] * len(kernel)
    return math.prod(
        min(taps, math.ceil(side / step)) if side else taps
        for taps, side, step in zip(kernel, sides, steps, strict=False)
    )
