"""Copies of a model whose added nodes round its tensors to INT8, or sum them up.

The runtime then does all the arithmetic, and a pass over the samples is one session.
"""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx_ir import DataType as T

from opcheck.core.graph.constants import constant, is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, static_shape
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.io.scratch import Scratch
from opcheck.core.passes.quantized import Grid
from opcheck.core.quantize.simulator import Rounding, TappedCopy
from opcheck.core.quantize.statistics import Filter, Observed, Windows
from opcheck.core.quantize.weights import Weights, grid_for
from opcheck.core.run.extract import cone, extract
from opcheck.core.run.runner import Subject

TURN = "opcheck/turn"  # an input that moves the values which a survey counts
_CONTRIB = "com.microsoft"  # its Q/DQ nodes suit every opset, and have 16 bits
_FIRST_OPSET_WITH_STRIDES = 10


@dataclass(frozen=True)
class RoundedCopy:
    path: Path
    unrounded: Mapping[str, str]  # the names that inputs and nodes' results have ahead of rounding


class Instrumented:
    """The copies keep the names of the model's tensors, and share one file of weights."""

    def __init__(self, subject: Subject, folder: Path) -> None:
        model = subject.model
        outputs = {value.name: value for value in model.graph.outputs}
        part = cone(list(outputs.values()), lambda _: False)
        made = (value for node in part.nodes for value in node.outputs if not is_constant(value))
        named = {value.name: value for value in (*outputs.values(), *made) if value.name}
        inputs = {value: value.name or "" for value in part.leaves}
        copy = extract(model, part, inputs, named, subject.distrusted)
        while len(copy.graph.outputs) > len(outputs):
            copy.graph.outputs.pop()
        self._values = named | {name: value for value, name in inputs.items()}
        self._scratch = Scratch(folder)
        self._proto = self._scratch.without_weights(copy)
        self._weights: dict[tuple[str, Weights], list[onnx.TensorProto]] = {}

    @cached_property
    def plain(self) -> Path:
        return self._scratch.write_proto(self._proto)

    def rounded(self, rounding: Rounding) -> RoundedCopy:
        """With the grids and the weights of a rounding. Float16 is left to the caller."""
        copy, unrounded = _InstrumentedGraph(self._proto), dict[str, str]()

        def renamed(name: str) -> str:
            changes = name in rounding.grids or name in rounding.weights
            return unrounded.setdefault(name, copy.name()) if changes else name

        def finish(name: str, source: str) -> None:
            if grid := rounding.grids.get(name):
                source = copy.on_grid(source, grid, self._values[name].dtype or T.FLOAT)
            copy.proto.graph.node.append(helper.make_node("Identity", [source], [name]))

        for value in copy.proto.graph.input:
            if (name := value.name) in rounding.grids:
                value.name = renamed(name)
                finish(name, value.name)
        for original in self._proto.graph.node:
            node = copy.add(original)
            node.output[:] = map(renamed, original.output)
            for name, source in zip(original.output, list(node.output), strict=True):
                if how := rounding.weights.get(name):
                    weight, *shift = map(copy.weight, self._rounded_weights(name, how))
                    node.input[how.position] = weight
                    source = copy.op("Add", source, *shift) if shift else source
                if name in unrounded:
                    finish(name, source)
        return RoundedCopy(self._scratch.write_proto(copy.proto), unrounded)

    def tapped(self, detail: Observed, only: Collection[str] | None, counted: int) -> TappedCopy:
        """Its outputs tell of the float tensors, each as soon as it is made.

        A histogram gets about `counted` values from each run.
        """
        copy, filters = _InstrumentedGraph(self._proto), dict[str, Filter]()
        taps: dict[str, dict[str, str]] = {}
        copy.proto.graph.input.append(helper.make_tensor_value_info(TURN, T.INT64, [1]))

        def tap(name: str) -> None:
            value = self._values.get(name)
            is_float = value and value.dtype and value.dtype.is_floating_point()
            if value and is_float and (only is None or name in only):
                taps[name] = copy.taps(value, detail, counted)

        for value in self._proto.graph.input:
            tap(value.name)
        for node in self._proto.graph.node:
            copy.add(node)
            for name in node.output:
                tap(name)
            if Observed.WINDOWS in detail and node.op_type == "Conv" and node.input[0] in taps:
                filters |= self._filter(node.output[0])
        wanted = (name for kinds in taps.values() for name in kinds.values())
        del copy.proto.graph.output[:]
        for name in dict.fromkeys((*wanted, *(source for source, *_ in filters.values()))):
            copy.proto.graph.output.add(name=name)
        return TappedCopy(self._scratch.write_proto(copy.proto), taps, filters)

    def _filter(self, name: str) -> dict[str, Filter]:
        conv = self._values[name].producer() if name in self._values else None
        if conv is None or not is_op(conv, "Conv") or not is_constant(conv.inputs[1]):
            return {}
        x, weight, *_ = operands(conv)
        kernel, gaps = static_shape(weight), tuple(attribute(conv, "dilations", (1, 1)))
        is_small = kernel and Windows.suits(kernel, attribute(conv, "group"))
        return {name: (x.name or "", kernel, gaps)} if kernel and is_small else {}

    def _rounded_weights(self, name: str, how: Weights) -> list[onnx.TensorProto]:
        """The node's rounded constant, and perhaps a shift to add to its result."""
        if (name, how) not in self._weights:
            node = self._values[name].producer()
            weight = np.asarray(constant(node.inputs[how.position] if node else None))
            if how.axis is None:
                arrays = [grid_for(weight).rounded(weight)]
            else:
                arrays = [np.multiply(*how.codes(weight))]
                if (shift := how.bias_shift(weight, arrays[0])) is not None:
                    arrays.append(shift[:, None, None])
            typed = (np.asarray(data, weight.dtype) for data in arrays)
            self._weights[name, how] = list(map(self._scratch.stored, typed))
        return self._weights[name, how]


class _InstrumentedGraph:
    """A model that has no nodes yet. They are added in their order of execution."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.proto = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        graph, self._count = self.proto.graph, itertools.count()
        graph.name = model.graph.name
        for part in ("input", "output", "initializer"):
            getattr(graph, part).extend(getattr(model.graph, part))
        self._opsets = {each.domain: each.version for each in model.opset_import}
        if _CONTRIB not in self._opsets:
            self.proto.opset_import.add(domain=_CONTRIB, version=1)
        self._numbers: dict[tuple[int, ...], str] = {}

    def name(self) -> str:
        return f"opcheck/{next(self._count)}"

    def add(self, node: onnx.NodeProto) -> onnx.NodeProto:
        self.proto.graph.node.append(node)
        added: onnx.NodeProto = self.proto.graph.node[-1]
        return added

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.add(helper.make_node(op, inputs, [name := self.name()], **attributes))
        return name

    def weight(self, tensor: onnx.TensorProto) -> str:
        self.proto.graph.initializer.append(tensor)
        self.proto.graph.initializer[-1].name = name = self.name()
        return name

    def on_grid(self, source: str, grid: Grid, dtype: T) -> str:
        levels = round((grid.high - grid.low) / grid.step)
        zero = (np.uint8 if levels <= 255 else np.uint16)(round(-grid.low / grid.step))
        scale = [self._number(np.float32(grid.step)), self._number(zero)]
        x = self._cast(source, dtype, T.FLOAT)
        x = self.op("QuantizeLinear", x, *scale, domain=_CONTRIB)
        x = self.op("DequantizeLinear", x, *scale, domain=_CONTRIB)
        if levels != np.iinfo(zero.dtype).max:
            x = self.op("Min", x, self._number(np.float32(grid.high)))
        return self._cast(x, T.FLOAT, dtype)

    def taps(self, value: ir.Value, detail: Observed, counted: int) -> dict[str, str]:
        x = self._cast(value.name or "", value.dtype or T.FLOAT, T.FLOAT)
        flat = self.op("Reshape", x, self._integers(-1))
        found = {"size": self.op("Size", x)}
        if detail & (Observed.HISTOGRAMS | Observed.CHANNELS):
            found |= {"low": self.op("ReduceMin", flat), "high": self.op("ReduceMax", flat)}
        if Observed.HISTOGRAMS in detail:
            found["counted"] = self._some_of(flat, found["size"], counted)
        if rank(value) == 4 and Observed.CHANNELS in detail:
            squares = self.op("Mul", x, x)
            found["largest squares"] = self.op("GlobalMaxPool", squares)
            found["squares"] = self.op("GlobalAveragePool", squares)
        is_convolved = any(is_op(node, "Conv") for node in value.consumers())
        if rank(value) == 4 and Observed.MEANS in detail and is_convolved:
            found["means"] = self.op("GlobalAveragePool", x)
        return found

    def _some_of(self, flat: str, size: str, count: int) -> str:
        """The stride is odd, so that it does not keep to a few columns."""
        if self._opsets[""] < _FIRST_OPSET_WITH_STRIDES:
            return flat
        half = self.op("Div", size, self._integers(2 * count))
        stride = self.op("Add", self.op("Add", half, half), self._integers(1))
        start, end = self.op("Mod", TURN, stride), self._integers(2**62)
        return self.op("Slice", flat, start, end, self._integers(0), stride)

    def _cast(self, name: str, dtype: T, to: T) -> str:
        return name if dtype == to else self.op("Cast", name, to=int(to))

    def _number(self, number: np.generic) -> str:
        return self.weight(numpy_helper.from_array(np.asarray(number)))

    def _integers(self, *numbers: int) -> str:
        if numbers not in self._numbers:
            self._numbers[numbers] = self.weight(
                numpy_helper.from_array(np.array(numbers, np.int64))
            )
        return self._numbers[numbers]
