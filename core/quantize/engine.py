"""A model in INT8 under a scheme: what is fused, what shares a scale, what stays wide.

A layer is in INT8 if every tensor that its kernel needs in integers has a scale.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnx_ir as ir

from opcheck.core.fixes.arithmetic.rounding import round_by_folding
from opcheck.core.graph.constants import constant, is_constant, is_foldable, uniform_constant
from opcheck.core.graph.marks import Mark, marked_nodes
from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import byte_size, element_count, rank, sizes, static_shape
from opcheck.core.graph.walk import bodies, dependencies, is_op, only_consumer, operands
from opcheck.core.graph.work import PRODUCTS, is_depthwise, macs
from opcheck.core.limits import MAX_FOLDED_BYTES
from opcheck.core.passes.quantized import INT8_MAX, Grid, Scales
from opcheck.core.quantize.ranges import Errors, best_range, best_reach
from opcheck.core.quantize.simulator import Rounding
from opcheck.core.quantize.statistics import Statistics, Survey
from opcheck.core.quantize.weights import Weights
from opcheck.core.rewrite.provenance import steps_of
from opcheck.core.target.scheme import VIEWS, WEIGHTED, Scheme

_PASSING = (*VIEWS, "AveragePool", "Concat", "MaxPool", "Pad", "Resize")
_ON_CONSTANTS = ("Add", "Concat", "Div", "Max", "Min", "Mul", "PRelu", "Sub")
_HEADROOM = 1.25  # over what the samples reach; 16 bits can afford it
_VERY_DIFFERENT = 16.0  # under one scale, the smaller input of a Concat would keep three bits

# Tensors that hold the same values, or that a fused activation joins. The last gives the scale.
Unit = tuple[ir.Value, ...]
Layers = dict[ir.Node, list[ir.Value]]


@dataclass(frozen=True, eq=False)
class Choice:
    """What is rounded to 8 bits, and the layers that thereby compute in them."""

    rounding: Rounding
    layers: Sequence[ir.Node]
    wide: Rounding = field(default_factory=Rounding)  # these two, for a target with no floats
    in_16_bits: Sequence[ir.Node] = ()


def activations(model: ir.Model) -> Iterator[ir.Value]:
    """The floating-point tensors of the main graph that depend on the inputs."""
    for value in (*model.graph.inputs, *(v for node in model.graph for v in node.outputs)):
        if value.name and value.dtype and value.dtype.is_floating_point():
            yield from () if is_constant(value) else (value,)


class Int8Engine:
    def __init__(
        self,
        model: ir.Model,
        survey: Survey,
        given: Scales,
        scheme: Scheme,
        refused: Collection[ir.Node] = (),
    ) -> None:
        """`given` are the scales that Q/DQ nodes had. `refused` nodes have no integer form."""
        self.given, self.scheme, self._seen = given, scheme, (seen := survey.tensors)
        self._in_float32 = set(marked_nodes(model, Mark.FLOAT32))
        self.every_layer = layers_of(model)
        needs = (
            (node, needs_scales(node, values, scheme)) for node, values in self.every_layer.items()
        )
        self.layers = {node: values for node, values in needs if values and node not in refused}
        self._gates = set() if scheme.wide_gates else set(_gates(self.layers))
        self.layers = {node: self.layers[node] for node in self._worth_it(self.layers)}
        needed = {value for values in self.layers.values() for value in values}
        tensors = [v for v in activations(model) if v.name in seen]
        tensors = [value for value in tensors if value in needed or not scheme.nodes]
        self._peaks = {value: seen[value.name or ""].peak for value in tensors}
        self._errors = cache(lambda v: Errors(v, seen[v.name or ""], self._floor(v)))
        self._grids: dict[tuple[Unit, ...], Grid] = {}
        self._weights = {n: how for n in self.layers if (how := weights_of(n, scheme, seen))}
        for node, how in self._weights.items():
            if windows := survey.windows.get(_key(node)):
                self._weights[node] = how.fitted(np.asarray(constant(node.inputs[1])), windows)
        self.units = _units(tensors)
        self.unit_of = {value: unit for unit in self.units for value in unit}
        self._unseen = {n for n, values in self.layers.items() if set(values) - set(self._peaks)}

    def never_int8(self) -> list[Unit]:
        """The steps of a Round, and a Concat of very different ranges with what passes it on."""
        found = dict.fromkeys(value for value in self._peaks if _is_inside_round(value))
        mixed: set[ir.Value] = set()
        for node in self.layers:
            passes_on = is_op(node, *_PASSING)
            if passes_on and (not mixed.isdisjoint(node.inputs) or self._mixes_ranges(node)):
                mixed.add(node.outputs[0])
                found[node.outputs[0]] = None
        return self.units_of(found)

    def never_wide(self) -> set[Unit]:
        return set(self.units_of(value for node in self._gates for value in self.layers[node]))

    def units_of(self, values: Iterable[ir.Value]) -> list[Unit]:
        return list(dict.fromkeys(self.unit_of[v] for v in values if v in self.unit_of))

    def units_to_widen(self, nodes: Iterable[ir.Node]) -> list[Unit]:
        """Those without which these layers are wide: their results, else what they read."""
        needs = ((node, self.layers.get(node, [])) for node in nodes)
        return self.units_of(
            v for node, values in needs for v in [*filter(values.count, node.outputs)] or values
        )

    def wide_layers(self, wide: Iterable[Unit]) -> set[ir.Node]:
        values = [value for unit in wide for value in unit]
        beside = ((n, v) for v in values for n in (v.producer(), *v.consumers()) if n)
        found = self._unseen | {node for node, v in beside if v in self.layers.get(node, ())}
        return self.layers.keys() - self._worth_it([n for n in self.layers if n not in found])

    def grids(self, wide: Collection[Unit]) -> dict[str, Grid]:
        """For every tensor but those of `wide`. Q/DQ nodes go only where a layer needs them."""
        wide, in_floats, scheme = set(wide), self.wide_layers(wide), self.scheme
        groups: dict[Unit, tuple[Unit, ...]] = {u: (u,) for u in self.units if u not in wide}
        for node, touched in self.layers.items():
            tied = touched[:-1] if scheme.ties_addends and is_op(node, "Add", "Sub", "Sum") else []
            if is_op(node, *scheme.sharing) and node not in in_floats:
                tied = touched
            members = (unit for unit in self.units_of(tied) if unit in groups)
            merged = tuple(dict.fromkeys(unit for each in members for unit in groups[each]))
            groups.update(dict.fromkeys(merged, merged))
        needed = {v for node in self.layers.keys() - in_floats for v in self.layers[node]}
        of_group: dict[tuple[Unit, ...], Grid] = {}
        for unit, group in groups.items():
            maker = unit[0].producer()
            is_narrow = maker in self.layers and maker not in in_floats
            if maker and is_narrow and (factor := rescaling(maker, scheme)):
                source = groups[self.unit_of[self.layers[maker][0]]]
                of_group[group] = of_group.get(source, self._grid(source)).times(factor)
        return {
            value.name or "": of_group.get(group) or self._grid(group)
            for unit, group in groups.items()
            for value in unit
            if value in needed or not scheme.nodes
        }

    def rounding(self, wide: Collection[Unit], with_float16: bool = False) -> Rounding:
        """Beside the error of INT8, that of FP16 shows only where it overflows."""
        in_floats = self.wide_layers(wide)
        weights = {_key(node): how for node, how in self._weights.items() if node not in in_floats}
        rounded = in_floats - self._in_float32 if with_float16 else set()
        return Rounding(self.grids(wide), weights, _in_float16(rounded))

    def int8_layers(self, wide: Collection[Unit]) -> list[ir.Node]:
        in_floats = self.wide_layers(wide)
        return [node for node in self.layers if node not in in_floats]

    def choice(self, wide: Collection[Unit]) -> Choice:
        rounding, layers = self.rounding(wide, not self.scheme.nodes), self.int8_layers(wide)
        if self.scheme.wide != "uint16":
            return Choice(rounding, layers)
        others = [node for node in self.every_layer if node not in set(layers) and not bodies(node)]
        grids: dict[str, Grid] = {}
        for node in others:
            names = [
                value.name or "" for value in self.every_layer[node] if value.name in self._seen
            ]
            for name in (name for name in names if name not in grids):
                low, high = (
                    _HEADROOM * end for end in (self._seen[name].low, self._seen[name].high)
                )
                shared = grids.get(names[0]) if is_op(node, *self.scheme.sharing) else None
                grids[name] = shared or Grid.spanning(low, high, levels=2**16 - 1)
        weights = {_key(n): how for n in others if (how := weights_of(n, self.scheme, self._seen))}
        return Choice(rounding, layers, Rounding(grids, weights), others)

    def size(self, value: ir.Value) -> int:
        """Where that is free, as large as the samples made it."""
        seen = self._seen.get(value.name or "")
        return element_count(value) or (seen.size if seen else 0)

    def macs(self, nodes: Iterable[ir.Node]) -> int:
        def of(node: ir.Node) -> int:
            if (known := macs(node)) is not None or (how := self._weights.get(node)) is None:
                return known or 0
            shape = static_shape(operands(node)[1]) or (1, 1)
            return self.size(node.outputs[0]) * math.prod(shape) // max(shape[how.axis or 0], 1)

        return sum(of(node) for node in nodes if node.op_type in PRODUCTS)

    def only(self, rounding: Rounding, units: Sequence[Unit]) -> Rounding:
        """The rounding of these tensors, and of the weights of the layers that end with them."""
        values = {value for unit in units for value in unit}
        names = {value.name for value in values}
        nodes = {_key(node) for node in self._weights if self.layers[node][-1] in values}
        return Rounding(
            {name: grid for name, grid in rounding.grids.items() if name in names},
            {name: how for name, how in rounding.weights.items() if name in nodes},
        )

    def _worth_it(self, nodes: Collection[ir.Node]) -> list[ir.Node]:
        """Without weights, a layer is in integers only to stay so between two that have them."""
        if self.scheme.kernels is None or self.scheme.scales_skips:
            return list(nodes)
        after: set[ir.Node | None] = set()
        before: set[ir.Node | None] = set()
        anchors = {node for node in nodes if node.op_type in WEIGHTED} | self._gates
        for node in nodes:
            if node in anchors or any(v.producer() in after for v in operands(node)):
                after.add(node)
        for node in reversed(list(nodes)):
            is_read = node in anchors or not before.isdisjoint(node.successors())
            if node in after and is_read:
                before.add(node)
        return [node for node in nodes if node in before]

    def _grid(self, group: tuple[Unit, ...]) -> Grid:
        if group not in self._grids:
            trained = [self._trained(unit) for unit in group]
            measured = [unit[-1] for unit, reach in zip(group, trained, strict=True) if not reach]
            errors = [self._errors(value) for value in measured]
            least = max(*trained, *map(_reach_of_scores, measured), 0.0)
            if self.scheme.symmetric:
                reach = max(best_reach(errors) if errors else 0.0, least)
                found = Grid.symmetric((reach if 1e-30 < reach < math.inf else 1.0) / INT8_MAX)
            else:
                low, high = best_range(errors)
                found = Grid.spanning(low, max(high, least))
            self._grids[group] = found
        return self._grids[group]

    def _floor(self, value: ir.Value) -> float:
        """Below this, a Relu cuts off the sum that the tensor goes into, whatever is added."""
        add = only_consumer(value)
        after = only_consumer(add.outputs[0]) if add and is_op(add, "Add") else None
        if add is None or after is None or not is_fused(after) or self.scheme.ties_addends:
            return -math.inf
        others = [self._seen.get(v.name or "") for v in operands(add) if v is not value]
        return -others[0].high if others and others[0] else -math.inf

    def _trained(self, unit: Unit) -> float:
        scales = (self.given.get(value.name or "") for value in reversed(unit))
        return next(filter(None, scales), 0.0) * INT8_MAX

    def _mixes_ranges(self, node: ir.Node) -> bool:
        inputs = operands(node) if is_op(node, "Concat") else ()
        peaks = [peak for value in inputs if (peak := self._peaks.get(value))]
        return bool(peaks) and max(peaks) > _VERY_DIFFERENT * min(peaks)


def rounding_by(model: ir.Model, cached: Mapping[str, float]) -> Rounding:
    """That of the engine which a calibration cache makes of a model."""
    layers, wide = layers_of(model), set(marked_nodes(model, Mark.FLOAT16))
    names = (value.name or "" for value in activations(model))
    grids = {name: Grid.symmetric(cached[name]) for name in names if cached.get(name)}
    wide |= {node for node, values in layers.items() if any(v.name not in grids for v in values)}
    in_float32 = set(marked_nodes(model, Mark.FLOAT32))
    narrow = layers.keys() - wide - in_float32
    weights = {_key(node): how for node in narrow if (how := weights_of(node, Scheme(), {}))}
    return Rounding(grids, weights, _in_float16(wide - in_float32))


def layers_of(model: ir.Model) -> Layers:
    """Each with the float tensors that it reads or writes."""
    floats = set(activations(model))
    return {
        node: touched
        for node in model.graph
        if not is_foldable(node) and not is_op(node, "Shape", "Size")
        if (touched := [v for v in (*dependencies(node), *node.outputs) if v in floats])
    }


def weights_of(node: ir.Node, scheme: Scheme, seen: Mapping[str, Statistics]) -> Weights | None:
    """The constant that a layer has to round, or None if it has none."""
    if is_op(node, *WEIGHTED) and is_constant(weight := node.inputs[1]) and weight:
        if (rank(weight) or 0) < 2:
            return None
        axes = {"Conv": 0, "ConvTranspose": 1, "Gemm": 1 - attribute(node, "transB", 0)}
        read = seen.get(operands(node)[0].name or "") if is_op(node, "Conv") else None
        # A depthwise kernel multiplies in 16 bits, and adds in 32.
        return Weights(
            axes.get(node.op_type, -1),
            sums_pairs=scheme.sums_pairs and not is_depthwise(node),
            means=read.channel_means if read and scheme.nodes else None,
        )
    if scheme.integer_constants and is_op(node, *_ON_CONSTANTS) and not rescaling(node, scheme):
        return next((Weights(None, i) for i, v in enumerate(node.inputs) if is_constant(v)), None)
    return None


def rescaling(node: ir.Node | None, scheme: Scheme) -> float | None:
    """The factor of a node that leaves the codes as they are, and changes only their scale."""
    if node is None or not (scheme.rereads_codes and is_op(node, "Div", "Mul")):
        return None
    x, factor = operands(node)[:: -1 if is_op(node, "Mul") and is_constant(node.inputs[0]) else 1]
    number, reader = uniform_constant(factor), only_consumer(node.outputs[0])
    if not (number and 0 < number < math.inf) or sizes(x) != sizes(node.outputs[0]):
        return None
    if reader is not None and is_fused(reader):
        return None
    return number if is_op(node, "Mul") else 1 / number


def needs_scales(node: ir.Node, touched: list[ir.Value], scheme: Scheme) -> list[ir.Value]:
    """The tensors that must have a scale. None, if the node has no form in integers."""
    if not scheme.nodes:
        return touched
    if scheme.scales_skips and is_op(node, "Add") and len(touched) == 3:
        convolved = [v for v in touched[:2] if is_op(v.producer(), "Conv") and only_consumer(v)]
        return [value for value in touched[:2] if convolved and value is not convolved[0]]
    if bodies(node) or any(
        v.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) for v in touched
    ):
        return []
    has_settings = is_op(node, "Clip", "Pad", "Resize")
    if has_settings and not set(touched).isdisjoint(node.inputs[1:]):
        return []
    if is_op(node, *WEIGHTED) and is_constant(node.inputs[1]) and not has_plain_weights(node):
        return []
    if not scheme.depthwise and is_depthwise(node):
        return []
    if scheme.kernels is None:
        return [] if is_op(node, "Cast") else touched
    if not is_op(node, *scheme.kernels) or (node.op_type in ("Clip", "Relu") and not _joins(node)):
        return []
    constants = [value for value in operands(node) if is_constant(value)]
    if is_op(node, *WEIGHTED) and not is_constant(node.inputs[1]):
        return []
    if is_op(node, *_ON_CONSTANTS) and len(constants) > scheme.integer_constants:
        return []
    if is_op(node, "Div") and not rescaling(node, scheme):
        return []
    return touched[:1] if node.op_type in scheme.float_results else touched


def has_plain_weights(node: ir.Node) -> bool:
    """A stored filter or matrix, and perhaps a stored row to add."""
    _, weight, *bias = operands(node)
    factors = attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)
    if factors != (1, 1, 0) or not all(map(is_constant, (weight, *bias))):
        return False
    if (shape := static_shape(weight)) is None or 0 in shape or _is_too_large(weight):
        return False
    if is_op(node, "Conv", "ConvTranspose"):
        return is_op(node, "Conv") or attribute(node, "group") == 1
    columns = shape[0 if attribute(node, "transB", 0) else -1 :][:1]
    return len(shape) == 2 and all(static_shape(row) == columns for row in bias)


def _gates(layers: Layers) -> Iterator[ir.Node]:
    """The two nodes of each x * Sigmoid(x)."""
    for node in (node for node in layers if is_op(node, "Sigmoid")):
        for product in node.successors():
            if is_op(product, "Mul") and product in layers and node.inputs[0] in product.inputs:
                yield from (node, product)


def _key(node: ir.Node) -> str:
    return node.outputs[0].name or ""


def _is_too_large(weight: ir.Value) -> bool:
    return weight.const_value is None and (byte_size(weight) or 0) > MAX_FOLDED_BYTES


def _in_float16(nodes: Iterable[ir.Node]) -> frozenset[str]:
    """An engine holds a batch norm as a scale and a shift, so a large variance does no harm."""
    return frozenset(_key(node) for node in nodes if not is_op(node, "BatchNormalization"))


def _units(tensors: Sequence[ir.Value]) -> list[Unit]:
    known = set(tensors)
    units: dict[ir.Value, Unit] = {}
    for value in tensors:
        node = value.producer()
        source = node.inputs[0] if node and node.inputs else None
        if node and source and source in known and _joins(node):
            units[value] = (*units.pop(source), value)
        else:
            units[value] = (value,)
    return list(units.values())


def _joins(node: ir.Node) -> bool:
    return only_consumer(operands(node)[0]) is node and (is_op(node, *VIEWS) or is_fused(node))


def is_fused(node: ir.Node) -> bool:
    """Ahead of these, the result's scale cuts off only what they would, fused or not."""
    return is_op(node, "Relu") or (is_op(node, "Clip") and value_range(node.outputs[0])[0] == 0)


def _reach_of_scores(value: ir.Value) -> float:
    """Samples with no detection must not cut off the scores of those to come."""
    low, high = value_range(value)
    return high if low >= 0 and high <= 1 else 0.0


def _is_inside_round(value: ir.Value) -> bool:
    def rounds(node: ir.Node | None) -> bool:
        return node is not None and any(s.name == round_by_folding.name for s in steps_of(node))

    return rounds(value.producer()) and any(map(rounds, value.consumers()))
