"""Write a choice of scales into a copy of the model, as Q/DQ nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.graph.constants import constant, is_constant
from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.walk import is_op, only_consumer, operands, optional_input
from opcheck.core.passes.quantized import Grid
from opcheck.core.quantize.engine import Choice, activations, is_fused, rescaling
from opcheck.core.quantize.weights import Weights, grid_for
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.steps import QUANTIZE
from opcheck.core.run.tensors import Array
from opcheck.core.shapes.analyse import analyse
from opcheck.core.target.scheme import Scheme

_BIAS_MAX = 2.0**30  # the products need the rest of an int32


def write_nodes(source: Editor, scheme: Scheme, choice: Choice) -> Editor:
    editor = source.fork()
    before = len(editor.model.graph)
    _QdqWriter(editor, scheme).write(choice)
    editor.tidy()
    analyse(editor.model)
    editor.record(Step(QUANTIZE, Exactness.APPROXIMATE, "", len(editor.model.graph) - before))
    return editor


class _QdqWriter:
    def __init__(self, editor: Editor, scheme: Scheme) -> None:
        self._editor, self._scheme, self._graph = editor, scheme, editor.model.graph
        self._type = T.INT8 if scheme.symmetric else T.UINT8
        self._codes: dict[ir.Value, ir.Value] = {}  # by the tensor that their readers get
        self._ahead: dict[ir.Value, ir.Value] = {}  # what an activation that is left out read
        self._made: dict[object, Any] = {}  # so that tied weights stay one

    def write(self, choice: Choice) -> None:
        by_name = {node.name: node for node in self._graph}
        tensors, grids = list(activations(self._editor.model)), choice.rounding.grids
        narrow = {by_name[node.name] for node in choice.layers}
        wide = {by_name[node.name] for node in choice.in_16_bits}
        for node in by_name.values():
            name = node.outputs[0].name or ""
            if how := choice.rounding.weights.get(name):
                self._round_constant(node, how, grids, self._type)
            elif how := choice.wide.weights.get(name):
                self._round_constant(node, how, choice.wide.grids, T.UINT16)
        for value in tensors:
            name, reader = value.name or "", only_consumer(value)
            grid, fine = grids.get(name), choice.wide.grids.get(name)
            if reader in narrow and reader and grid and self._does_its_work(grid, reader):
                self._ahead[reader.outputs[0]] = value
                continue
            readers = {use.node for use in value.uses()}
            if fine and (value.producer() in wide or not grid):
                value = self._pair(value, fine, T.UINT16, readers)
            if grid:
                value = self._pair(value, grid, self._type, readers, value.producer() in narrow)
            if grid and fine and readers & wide:
                self._pair(value, fine, T.UINT16, readers & wide, is_for_all=False)
        for node in by_name.values():
            if is_op(node, "Concat") and node.outputs[0].dtype == T.FLOAT16:
                self._keep_unfused(node)

    def _keep_unfused(self, concat: ir.Node) -> None:
        """ONNX Runtime would make a QLinearConcat of it, which has no float16, and not load.

        So one input is read ahead of its rounding, which the result's then does. The best is one
        whose other readers keep its pair.
        """
        inputs = operands(concat)
        if all(value in self._codes for value in inputs):
            chosen = max(inputs, key=lambda value: len(value.consumers()))
            quantizer = self._codes[chosen].producer()
            assert quantizer is not None
            concat.replace_input_with(inputs.index(chosen), quantizer.inputs[0])

    def _does_its_work(self, grid: Grid, activation: ir.Node) -> bool:
        """A Q node cuts off what a Relu or Clip would, so that the layer before it can fuse."""
        low, high = value_range(activation.outputs[0])
        return is_fused(activation) and low <= grid.low and grid.high <= high * (1 + 1e-6)

    def _pair(
        self,
        value: ir.Value,
        grid: Grid,
        dtype: T,
        readers: set[ir.Node],
        from_integers: bool = False,
        is_for_all: bool = True,
    ) -> ir.Value:
        """Gives the readers, and the model's outputs, the rounded tensor."""
        name, maker = value.name or "", value.producer()
        is_output = is_for_all and value.is_graph_output() and maker is not None
        parameters, nodes = self._parameters(name, grid, dtype, value), []
        if maker and from_integers and rescaling(maker, self._scheme):
            codes = next(self._codes[v] for v in operands(maker) if not is_constant(v))
        else:
            source = self._ahead.get(value, value)
            nodes = [self._node("QuantizeLinear", [source, *parameters], f"{name}_quantized")]
            codes = nodes[0].outputs[0]
        nodes.append(self._node("DequantizeLinear", [codes, *parameters], f"{name}_dequantized"))
        result = nodes[-1].outputs[0]
        result.type, result.shape, self._codes[result] = value.type, value.shape, codes
        for reader, index in [use for use in value.uses() if use.node in readers]:
            # A Shape would otherwise keep a whole DQ node alive.
            asks_size = is_op(reader, "Shape") and not self._scheme.symmetric
            reader.replace_input_with(index, codes if asks_size else result)
        if maker is None:
            self._graph.insert_before(self._graph[0], nodes)
        else:
            self._graph.insert_after(maker, nodes)
        if is_output:
            for index in [i for i, output in enumerate(self._graph.outputs) if output is value]:
                self._graph.outputs[index] = result
            value.name, result.name = self._editor.names.fresh(f"{name}_unrounded"), name
            result.doc_string = value.doc_string
            result.meta.update(value.meta)
            result.metadata_props.update(value.metadata_props)
        return result

    def _parameters(self, stem: str, grid: Grid, dtype: T, like: ir.Value) -> list[ir.Value]:
        assert like.dtype is not None
        scale = max(
            like.dtype.numpy().type(grid.step), np.finfo(like.dtype.numpy()).smallest_subnormal
        )
        zero = dtype.numpy().type(dtype.min - round(grid.low / grid.step))
        return [self._stored(scale, f"{stem}_scale"), self._stored(zero, f"{stem}_zero_point")]

    def _round_constant(
        self, node: ir.Node, how: Weights, grids: Mapping[str, Grid], dtype: T
    ) -> None:
        value = node.inputs[how.position]
        assert value is not None
        data, stem = np.asarray(constant(value)), value.name or ""
        if how.axis is None:
            grid = grid_for(data, int(dtype.max))
            codes = np.rint((grid.rounded(data) - grid.low) / grid.step).astype(dtype.numpy())
            stored = self._stored(codes, f"{stem}_quantized")
            inputs = [stored, *self._parameters(stem, grid, dtype, value)]
            return self._feed(node, how.position, self._dequantized(node, inputs, stem))
        given = optional_input(node, 2)
        bias = constant(given) if given is None or is_constant(given) else None
        step, least = grids[operands(node)[0].name or ""].step, np.zeros(1)
        if bias is not None and self._scheme.integer_constants:
            least = np.abs(bias) / step / _BIAS_MAX
        codes, scales = how.codes(data, least)
        key = value, how.axis, scales.tobytes()
        self._feed(node, 1, self._by_channel(node, key, codes, scales.astype(data.dtype), how.axis))
        shift = how.bias_shift(data, codes * scales) if given is None or bias is not None else None
        if shift is not None:
            bias = (shift if bias is None else bias + shift).astype(data.dtype)
        if bias is not None and self._scheme.integer_constants:
            steps = scales.ravel() * np.float32(step)
            codes = np.rint(bias / steps.astype(np.float64)).clip(-(2**31), 2**31 - 1)
            self._feed(node, 2, self._by_channel(node, node, codes.astype(np.int32), steps, 0))
        elif bias is not None and shift is not None:
            self._feed(node, 2, self._stored(bias, f"{node.name}_bias"))

    def _by_channel(
        self, node: ir.Node, key: object, codes: Array, scales: Array, axis: int
    ) -> ir.Value:
        stem = f"{node.name}_{'weight' if codes.dtype == np.int8 else 'bias'}"
        if key not in self._made:
            arrays = codes, scales.ravel(), np.zeros(scales.size, codes.dtype)
            names = (f"{stem}_{end}" for end in ("quantized", "scale", "zero_point"))
            self._made[key] = list(map(self._stored, arrays, names))
        return self._dequantized(node, self._made[key], stem, axis=axis % codes.ndim)

    def _dequantized(
        self, reader: ir.Node, inputs: Sequence[ir.Value], stem: str, **attributes: int
    ) -> ir.Value:
        node = self._node("DequantizeLinear", inputs, f"{stem}_dequantized", **attributes)
        self._graph.insert_before(reader, node)
        return node.outputs[0]

    @staticmethod
    def _feed(node: ir.Node, position: int, value: ir.Value) -> None:
        node.resize_inputs(max(len(node.inputs), position + 1))
        node.replace_input_with(position, value)

    def _node(self, op: str, inputs: Sequence[ir.Value], stem: str, **attributes: int) -> ir.Node:
        names, version = self._editor.names, self._editor.model.opset_imports[""]
        node = ir.node(op, inputs, attributes, version=version, name=names.fresh(f"{stem}/{op}"))
        node.outputs[0].name = names.fresh(stem)
        return node

    def _stored(self, data: Any, stem: str) -> ir.Value:
        value = self._editor.draft().constant(data)
        self._editor.add_weight(value, self._graph, stem)
        return value
