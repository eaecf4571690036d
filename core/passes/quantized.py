"""Take the Q/DQ nodes out of a model, and keep what they knew."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.fixes.helpers.layers import weights, weights_later
from opcheck.core.graph.constants import NotConstant, constant, is_constant
from opcheck.core.graph.ranges import UNBOUNDED, Range, value_range
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import (
    all_nodes,
    is_op,
    only_consumer,
    operands,
    optional_input,
    produced_by,
)
from opcheck.core.io.record import was_applied
from opcheck.core.rewrite.draft import Decline, Draft, element_type, fixed_shape, require
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.steps import QUANTIZE, STRIP_QUANTIZATION
from opcheck.core.shapes.analyse import analyse

INT8_MAX = 127
_FINE_STEP = 0.05  # with coarser steps, a range ends near a whole number by chance too often

# By tensor name: one step of a symmetric int8 code, as TensorRT counts it.
Scales = dict[str, float]


@dataclass(frozen=True)
class Grid:
    """The numbers that a Q node can give."""

    low: float
    high: float
    step: float

    @classmethod
    def symmetric(cls, step: float) -> "Grid":
        return cls((-INT8_MAX - 1) * step, INT8_MAX * step, step)

    @classmethod
    def spanning(cls, low: float, high: float, levels: int = 255) -> "Grid":
        """`low` is at most 0 and `high` at least 0, which is one of its numbers."""
        step = (high - low) / levels if 1e-30 < high - low < math.inf else 1 / levels
        zero = min(round(-low / step), levels) if math.isfinite(low) else 0
        return cls(-zero * step, (levels - zero) * step, step)

    def times(self, factor: float) -> "Grid":
        return Grid(self.low * factor, self.high * factor, self.step * factor)

    def rounded(self, data: NDArray[Any]) -> NDArray[Any]:
        codes = np.asarray(data.astype(np.float32, copy=False) * np.float32(1 / self.step))
        np.rint(codes, out=codes)
        np.clip(codes, round(self.low / self.step), round(self.high / self.step), out=codes)
        codes *= np.float32(self.step)
        return codes.astype(data.dtype, copy=False)

    @property
    def is_symmetric(self) -> bool:
        return abs(self.low + self.high) <= 1.5 * self.step

    @property
    def scale(self) -> float:
        return (self.high if self.is_symmetric else max(-self.low, self.high)) / INT8_MAX

    def is_whole(self, end: float) -> bool:
        return self.step <= _FINE_STEP and abs(end - round(end)) <= 0.51 * self.step


def has_quantization(model: ir.Model) -> bool:
    return any(_is(node, "DequantizeLinear") for node in all_nodes(model.graph))


def is_quantized(model: ir.Model) -> bool:
    """Whether it rounds computed tensors to integers, and not only its weights."""
    return any(
        (_is(node, "QuantizeLinear") and not is_constant(node.inputs[0]))
        or node.op_type.startswith(("DynamicQuantize", "QLinear"))
        for node in all_nodes(model.graph)
    )


def has_integer_layers(model: ir.Model) -> bool:
    """Whether it is quantized, or has products of which only the weights are."""
    has_blocks = any(node.op_type == "MatMulNBits" for node in all_nodes(model.graph))
    return has_blocks or is_quantized(model) or was_applied(model, QUANTIZE)


def expand_weights(
    draft: Draft, codes: ir.Value, scale: NDArray[Any], zero: NDArray[Any]
) -> ir.Value:
    """Float weights that a runtime computes once as it loads, as it never does with a DQ node."""
    require(is_constant(codes), "its weights are computed")
    result = draft.cast(codes, ir.DataType.FLOAT)
    if zero.any():
        result = draft.op("Sub", result, draft.constant(zero, ir.DataType.FLOAT))
    return draft.op("Mul", result, draft.constant(scale, ir.DataType.FLOAT))


def has_expanded_weights(node: ir.Node) -> bool:
    """A rewrite of those weights would store them as floats."""
    products = (produced_by(v, "Mul") for v in operands(node) if is_constant(v))
    centred = (operands(each)[0] for each in products if each)
    cast = (operands(sub)[0] if (sub := produced_by(v, "Sub")) else v for v in centred)
    sources = (operands(each)[0].dtype for v in cast if (each := produced_by(v, "Cast")))
    return any(dtype and dtype.bitwidth <= 8 for dtype in sources)


def strip_quantization(
    editor: Editor, seen: Mapping[str, Range], keep_limits: bool = False
) -> Scales:
    return {name: grid.scale for name, grid in strip_to_grids(editor, seen, keep_limits).items()}


def strip_to_grids(
    editor: Editor, seen: Mapping[str, Range], keep_limits: bool = False
) -> dict[str, Grid]:
    """Dequantize the weights and remove each Q/DQ pair. Returns the pairs' grids.

    Quantizers delete a Relu or Clip whose work the Q node's range does. A range from zero brings
    it back, and so does one between whole numbers that the tensor was `seen` to leave. With
    `keep_limits`, so does every lopsided range, which a symmetric scale cannot stand for.
    """
    grids: dict[str, Grid] = {}
    for node in list(all_nodes(editor.model.graph)):
        if not (_is(node, "DequantizeLinear") and _has_fixed_scale(node)):
            continue
        step = Step(STRIP_QUANTIZATION, Exactness.APPROXIMATE, node.name or "", -1)
        codes, quantizer = operands(node)[0], _quantizer(node)
        if is_constant(codes if quantizer is None else quantizer.inputs[0]):
            with contextlib.suppress(Decline, NotConstant):  # it stays, and is a finding
                _dequantize_weight(editor, node, quantizer)
                editor.record(step)
        elif quantizer is not None and _cancels(quantizer, node):
            reached = seen.get(operands(quantizer)[0].name or "", UNBOUNDED)
            added = _remove_pair(editor, quantizer, node, reached, keep_limits, grids)
            editor.record(Step(step.name, step.exactness, step.node, added - 2))
    editor.tidy()
    analyse(editor.model)  # what reads only weights is constant now
    return grids


def grid_of(quantizer: ir.Node) -> Grid | None:
    """The values that a quantizer can give. None unless they are integers at a fixed scale."""
    (codes,) = quantizer.outputs
    is_whole = codes.dtype is not None and codes.dtype.is_integer()
    return _grid(quantizer, codes) if is_whole and _has_fixed_scale(quantizer) else None


def _grid(node: ir.Node, codes: ir.Value) -> Grid:
    (scale, zero), dtype = _parameters(node), element_type(codes)
    low, high = ((dtype.min - zero) * scale).min(), ((dtype.max - zero) * scale).max()
    return Grid(float(low), float(high), float(scale.max()))


def _is(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and node.op_type == op_type and node.domain in ("", "com.microsoft")


def _has_fixed_scale(node: ir.Node) -> bool:
    return all(constant(value) is not None for value in operands(node)[1:])


def _quantizer(dequantizer: ir.Node) -> ir.Node | None:
    """The Q node that feeds a DQ node, if it gives whole numbers."""
    codes = operands(dequantizer)[0]
    node = codes.producer()
    while is_op(node, "Cast", "Identity") and node and operands(node)[0].dtype == codes.dtype:
        node = operands(node)[0].producer()
    whole = codes.dtype is not None and codes.dtype.is_integer()
    return (
        node if node and whole and _is(node, "QuantizeLinear") and _has_fixed_scale(node) else None
    )


def _parameters(node: ir.Node) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    scale, zero = weights(operands(node)[1]), optional_input(node, 2)
    return scale, np.zeros_like(scale) if zero is None else weights(zero)


def _cancels(quantizer: ir.Node, dequantizer: ir.Node) -> bool:
    pairs = zip(_parameters(quantizer), _parameters(dequantizer), strict=True)
    return (
        all(np.array_equal(a.ravel(), b.ravel()) for a, b in pairs)
        and bool((_parameters(quantizer)[0] > 0).all())
        and operands(quantizer)[0].dtype == dequantizer.outputs[0].dtype
    )


def _code_limits(dequantizer: ir.Node) -> tuple[int, int]:
    dtype = operands(dequantizer)[0].dtype
    assert dtype is not None
    return int(dtype.min), int(dtype.max)


def spread_parameters(node: ir.Node, shape: tuple[int, ...]) -> list[NDArray[Any]]:
    """The scale and the zero point, shaped to broadcast over the tensor."""
    axis, block = attribute(node, "axis", 1), attribute(node, "block_size", 0)
    if block:
        blocks = np.arange(shape[axis]) // block
        return [np.take(data, blocks, axis) for data in _parameters(node)]
    along = [-1 if a == axis % len(shape) else 1 for a in range(len(shape))]
    return [data.reshape(along if data.size > 1 else ()) for data in _parameters(node)]


def _dequantize_weight(editor: Editor, node: ir.Node, quantizer: ir.Node | None) -> None:
    source = operands(quantizer or node)[0]
    shape, dtype = fixed_shape(source), node.outputs[0].dtype or element_type(operands(node)[1])
    # Read now: the nodes are gone by the time the weight is saved.
    read, (scale, zero) = weights_later(source), spread_parameters(node, shape)
    rounding = (
        None if quantizer is None else (spread_parameters(quantizer, shape), _code_limits(node))
    )

    def dequantized() -> NDArray[np.float64]:
        codes = read()
        if rounding is not None:
            (step, offset), limits = rounding
            steps = codes.astype(np.float32) / step.astype(np.float32)
            codes = np.clip(np.rint(steps) + offset, *limits)
        return np.asarray((codes - zero) * scale)

    weight = editor.draft().lazy(dequantized, shape, dtype)
    assert node.graph is not None
    editor.add_weight(weight, node.graph, f"{source.name}_dequantized")
    _hand_over(editor, node, editor.draft(), weight)


def _remove_pair(
    editor: Editor,
    quantizer: ir.Node,
    node: ir.Node,
    seen: Range,
    keep_limits: bool,
    grids: dict[str, Grid],
) -> int:
    """Returns how many nodes took its place."""
    x, (result,) = operands(quantizer)[0], node.outputs
    grid = _grid(node, operands(node)[0])
    draft = editor.draft()
    y = _limited(draft, x, grid, seen, keep_limits)
    # Ahead of a limit, the same scale loses only what the limit would have cut off.
    for value in (result, x) if y is x or only_consumer(x) is quantizer else (result,):
        name = value.name or ""
        grids[name] = max(grids.get(name, grid), grid, key=lambda each: each.scale)
    _hand_over(editor, node, draft, y)
    return len(draft.nodes)


def _limited(draft: Draft, x: ir.Value, grid: Grid, seen: Range, keep_limits: bool) -> ir.Value:
    lopsided = keep_limits and not grid.is_symmetric
    margin = (grid.high - grid.low) / 8
    cuts = grid.low == 0 or seen[0] < grid.low - margin or seen[1] > grid.high + margin
    meant = cuts and grid.is_whole(grid.low) and grid.is_whole(grid.high)
    proven = value_range(x)
    cuts_low = grid.low == 0 or meant or (lopsided and -grid.low < grid.high)
    cuts_high = meant or (lopsided and -grid.low > grid.high)
    cuts_low = cuts_low and proven[0] < grid.low - grid.step
    cuts_high = cuts_high and proven[1] > grid.high + grid.step
    low, high = (round(end) if meant else end for end in (grid.low, grid.high))
    if cuts_high or (cuts_low and low != 0):
        return draft.op("Clip", x, min=low if cuts_low else None, max=high if cuts_high else None)
    return draft.op("Relu", x) if cuts_low else x


def _hand_over(editor: Editor, node: ir.Node, draft: Draft, value: ir.Value) -> None:
    """The nodes carry no step: the result is the model that later rewrites are checked against."""
    (result,) = node.outputs
    if draft.nodes or result.is_graph_output():
        editor.replace(node, draft, [value])
    else:
        result.replace_all_uses_with(value)
