"""Show that what a resizing left alone does not depend on the old height, width or length.

No run can show that, since nothing gives the right answers at the new size. So each node must be
a known operator, and each of its constants must be rebuilt or explained. The rest are assumptions.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant, is_constant, is_stored, small_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import byte_size, sizes
from opcheck.core.graph.walk import (
    BROADCASTING,
    dependencies,
    inner_nodes,
    is_op,
    operands,
    produced_by,
)
from opcheck.core.resize import operators
from opcheck.core.resize.axes import Axes, Axis, AxisRole, leaves
from opcheck.core.resize.meanings import (
    Coordinates,
    FlatIndex,
    Meaning,
    Share,
    Total,
    is_place,
    meanings_of,
)
from opcheck.core.resize.numbers import (
    PIXEL_RANGES,
    Array,
    Scales,
    equals,
    magnitudes,
    rounding_of,
)
from opcheck.core.resize.proofs import (
    Count,
    count_in,
    is_attention_scale,
    is_part_of_function,
    is_stride,
    scales_a_box,
)
from opcheck.core.resize.tracker import Pattern, Tracker
from opcheck.core.shapes.arithmetic import elements

# Exporters name a parameter by its path in the network, and make up names for what they compute.
_MADE_UP = re.compile(r"/|onnx::|p2o\.|helper\.|.*_output_\d+$")
_TRAINED = re.compile(r"(?i)(.*[._/])?(bias|beta|gamma|weight|[wb]_\d+)(_quantized)?(:0)?")
_MEMBER = re.compile(r"(?i)\w+(\.\w+)*\.[a-z]\w*|\w*(alpha|beta|gain|gamma|scale|temperature)\d?")
_MAKE_AXES = ("ConstantOfShape", "Expand", "Resize", "Tile", "Upsample")
_LARGEST_VECTOR = 2**18  # bytes; a larger constant without a changing axis is a weight
_MOST_ANCHORS = 18
_SHOWN = 4  # numbers of a constant in a message


@dataclass(frozen=True)
class Proof:
    """One input of a node is a count, which is to follow the size."""

    node: ir.Node
    position: int
    count: Count


class Audit:
    """Reads the graph at the old size. `now` holds the tensors that the resized one still has."""

    def __init__(self, track: Tracker, old: ir.Graph, now: Mapping[str | None, ir.Value]) -> None:
        self.proofs: list[Proof] = []
        self._track, self._old, self._now = track, old, now
        roots = [root for root in track.roots if root.is_extent]
        lengths = {root.old for root in roots if root.role is AxisRole.LENGTH}
        self._scales = Scales(given={root.old for root in roots}, lengths=lengths)
        self._meanings: dict[ir.Value, Meaning] = {}
        self._computed = {value for value in old.inputs if not value.is_initializer()}

    def doubts(self) -> Iterator[tuple[ir.Node | None, str]]:
        """Each thing that would have to be assumed, with its node."""
        as_numbers = _read_as_numbers(self._old)
        for value in self._computed:
            self._note_sizes(value)
        for node in self._old:
            names = {value.name for value in node.outputs}
            if self._computed.isdisjoint(dependencies(node)) and not names & self._track.remade:
                continue
            read = [self._meaning(value) for value in operands(node)]
            made = meanings_of(node, read, self._axes)
            self._meanings.update(zip(node.outputs, made, strict=False))
            if names & self._track.remade or not names.isdisjoint(self._now):
                doubts = [*self._of_operator(node), *self._of_new_axes(node)]
                if not as_numbers.isdisjoint(node.outputs):
                    doubts += self._of_constants(node)
                yield from ((node, doubt) for doubt in doubts)
            self._computed.update(node.outputs)
            for value in node.outputs:
                self._note_sizes(value)
        for value in (value for value in self._old.outputs if value not in self._computed):
            data = small_constant(value)
            if data is None or data.ndim > 1 or self._doubt_data(data):
                yield None, f"the output '{value.name}' is a constant, and would stay as it is"

    def _axes(self, value: ir.Value) -> Axes:
        return self._track.of(self._now.get(value.name, value))

    def _meaning(self, value: ir.Value) -> Meaning:
        is_grid = any(pattern.is_step for pattern in self._track.patterns.get(value.name, ()))
        return Coordinates() if is_grid else self._meanings.get(value)

    def _note_sizes(self, value: ir.Value) -> None:
        axes = [axis for axis in self._axes(value) if axis]
        for leaf in leaves(axes):
            if leaf.is_extent:
                self._scales.sides.add(leaf.old)
            elif leaf.old > 1:
                self._scales.fixed.add(leaf.old)
        for start, end in itertools.combinations(range(len(axes) + 1), 2):
            if any(axis.is_extent for axis in axes[start:end]):
                self._scales.changing.add(math.prod(axis.old for axis in axes[start:end]))
        self._scales.changing |= self._scales.sides

    def _of_operator(self, node: ir.Node) -> Iterator[str]:
        axes = [axis for value in dependencies(node) for axis in self._axes(value)]
        is_reached = any(axis and axis.is_extent for axis in axes)
        if is_reached and not operators.is_known(node):
            yield "it is not known to work alike at every size, and would stay as it is"
        elif is_reached and node.op_type in operators.INDEXED:
            for value in operands(node)[1 : 2 if "Scatter" in node.op_type else None]:
                if value not in self._computed:
                    yield f"'{value.name}' was made for the old size, and would stay"
        elif node.op_type in operators.SHAPING and None in (sizes(operands(node)[0]) or [None]):
            for value in (value for value in operands(node)[1:] if value not in self._computed):
                counts = [count for count in elements(value) or () if isinstance(count, int)]
                if size := next(filter(None, map(self._scales.size_in_count, counts)), None):
                    yield f"'{value.name}' may stand for the old size {size}, and would stay"
        for inner in inner_nodes(node):
            shapes = inner.op_type in (*operators.SHAPING, *operators.POOLS, *operators.INDEXED)
            stored = (_data_of(inner.inputs[at]) for at in operators.data_positions(inner))
            is_doubted = is_reached and (shapes or not operators.is_known(inner))
            if is_doubted or any(map(self._doubt_data, stored)):
                yield f"its {inner.op_type} '{inner.name}' may hold the old size, and would stay"
                return

    def _doubt_data(self, data: Array | None) -> str | None:
        return (
            None
            if data is None or data.dtype.kind in "OSU"
            else self._scales.why_size_dependent(data)
        )

    def _of_new_axes(self, node: ir.Node) -> Iterator[str]:
        """An axis that a constant gives would stay, unless something ties it to a changing one."""
        made = node.outputs[0]
        if made.name not in self._now or node.op_type not in (*_MAKE_AXES, *BROADCASTING):
            return
        if node.op_type in _MAKE_AXES:
            sources = [] if is_op(node, "ConstantOfShape") else operands(node)[:1]
        else:
            sources = [v for v in operands(node) if v in self._computed or _is_named(_TRAINED, v)]
        peers = [
            value
            for reader in made.consumers()
            for value in operands(reader)
            if value in self._computed and not produced_by(value, *_MAKE_AXES)
        ]
        for back, axis in enumerate(self._axes(made)[::-1], 1):
            if not axis or axis.moves:
                continue
            theirs = [own[-back] for v in (*sources, *peers) if len(own := self._axes(v)) >= back]
            if any(other and other.old == axis.old and not other.moves for other in theirs):
                continue
            if is_op(node, "Resize") and theirs and theirs[0] and theirs[0].is_extent:
                continue  # its rule has decided that
            if is_op(node, "Resize") and theirs and self._scales_alike(node, theirs[0], axis):
                continue
            if size := self._scales.size_in_count(axis.old):
                yield (
                    f"it makes an axis of {axis.old}, which may stand for the old size {size}, "
                    "and would stay"
                )

    def _scales_alike(self, resize: ir.Node, before: Axis | None, after: Axis) -> bool:
        """Whether a side that keeps its size is scaled by the same factor as one that changes."""
        pairs = zip(self._axes(operands(resize)[0]), self._axes(resize.outputs[0]), strict=False)
        return before is not None and any(
            was
            and now
            and was.is_extent
            and now.moves
            and was.old * after.old == now.old * before.old
            for was, now in pairs
        )

    def _of_constants(self, node: ir.Node) -> Iterator[str]:
        for name in operators.NUMBER_ATTRIBUTES.get(node.op_type, ()):
            if (held := attribute(node, name)) is not None:
                data = held.numpy() if hasattr(held, "numpy") else np.array(held, np.float32)
                if why := self._why_size_dependent(node, None, Pattern(data)):
                    yield f"its {name} {_numbers_text(data)} {why}, and would stay"
        for at in operators.data_positions(node):
            value = node.inputs[at]
            assert value is not None
            is_computed = value in self._computed and value.name not in self._track.patterns
            if is_computed or _is_named(_TRAINED, value):
                continue
            data = _data_of(value, node.inputs[at + 1 :] if "QLinear" in node.op_type else ())
            if data is None and node.op_type in operators.POINTWISE:
                data = constant(value) if (byte_size(value) or 0) <= _LARGEST_VECTOR else None
            own = [] if data is None or data.dtype.kind in "OSUb" else [Pattern(data)]
            if own and self._is_proved(node, at, own[0].numbers):
                continue
            for pattern in self._track.patterns.get(value.name, own):
                if why := self._why_size_dependent(node, value, pattern):
                    yield f"'{value.name}' {_numbers_text(pattern.numbers)} {why}, and would stay"
                    break

    def _is_proved(self, node: ir.Node, at: int, data: Array) -> bool:
        if data.size != 1 or len(node.inputs) != 2 or not (at or is_op(node, "Mul")):
            return False
        number, meaning = float(data.item()), self._meaning(operands(node)[1 - at])
        if isinstance(meaning, FlatIndex) and not meaning.axis.moves:
            return is_op(node, "Div", "Mod") and number > 0 and meaning.axis.old % number == 0
        is_plain = isinstance(meaning, Total) and not magnitudes(data).size
        if number <= 0 or is_plain or not is_constant(node.inputs[at]):
            return False
        count = count_in(node, number, rounding_of(data), meaning, self._axes)
        if count and count.axis.moves:
            self.proofs.append(Proof(node, at, count))
        if count and isinstance(meaning, Total) and meaning.is_mean:
            self._meanings[node.outputs[0]] = Total(meaning.terms)
        return count is not None

    def _why_size_dependent(
        self, node: ir.Node, value: ir.Value | None, pattern: Pattern
    ) -> str | None:
        numbers, error = magnitudes(pattern.numbers), rounding_of(pattern.numbers)
        axes = pattern.axes or self._axes(node.outputs[0])
        read = [self._meaning(other) for other in operands(node) if other is not value]
        scales_places = is_op(node, "Div", "Mod", "Mul") and any(map(is_place, read))
        if pattern.is_step or (scales_places and len(numbers) <= 2):
            # An index that a TopK picked has left its map, so any stride may be its own.
            maps = axes if any(a and a.is_extent for a in axes) else self._track.changing_axes()
            strides = pattern.is_step or is_op(node, "Mul")
            if all(strides and is_stride(number, maps) for number in numbers):
                return None
            why = self._scales.why_size_dependent(pattern.numbers)
            return why or "scales places on a map by something other than its stride"
        if len(numbers) == 1 and self._is_explained(node, float(numbers[0]), error, read, axes):
            return None
        if scales_a_box(node) and not (numbers % 1).any() and len(numbers) <= 2:  # its anchor
            size = next(filter(None, (self._scales.size_in(n, error) for n in numbers)), None)
            return f"may stand for the old size {size}" if size else None
        is_learned = value is not None and _is_learned(node, value, pattern.numbers)
        why = self._scales.why_size_dependent(pattern.numbers, is_learned)
        if not (why or is_learned) and len(numbers) == 1 and self._scales_a_sum(node):
            return "scales a sum by something other than the number of its terms"
        return why

    def _scales_a_sum(self, node: ir.Node) -> bool:
        """Such a sum grows with the size, so even a round factor is likely to make up for that."""
        sums = (v for v in operands(node) if produced_by(v, *operators.SUMS))
        totals = (self._meaning(value) for value in sums if is_op(node, "Div", "Mul"))
        return any(isinstance(total, Total) and total.terms.is_extent for total in totals)

    def _is_explained(
        self, node: ir.Node, number: float, error: float, read: list[Meaning], axes: Axes
    ) -> bool:
        extents = [axis.old for axis in leaves(axes) if axis.is_extent]
        holds_size = any(is_place(m) or (isinstance(m, Total) and m.terms.is_extent) for m in read)
        if is_op(node, "Add", "Sub", "Max", "Clip") and number < 1e-6:
            return True
        if _fills(node) and is_stride(number, axes) and number not in extents:
            return True
        if is_op(node, "Mul") and is_stride(number, axes) and not holds_size:
            shares = (meaning for meaning in read if isinstance(meaning, Share))
            return not any(number * (1 + share.is_signed) in extents for share in shares)
        if not any(map(is_place, read)) and is_part_of_function(node, number, error):
            return True
        scales = node.op_type in (
            "Attention",
            "Div",
            "Mul",
            "MultiHeadAttention",
            *operators.PRODUCTS,
        )
        if scales and is_attention_scale(node, number, error, self._axes):
            return True
        is_early = self._now.get(node.outputs[0].name) not in self._track.after_layers
        ranges = (*PIXEL_RANGES, *(127, 128, 256) * is_early)
        is_range = equals([number, 1 / number], ranges, error).any()
        is_picture = any(axis and not axis.moves and axis.old in (1, 3) for axis in axes[1:])
        may_be_size = not (is_early or is_picture) and self._scales.size_in(number, error)
        return bool(is_range and extents and not holds_size and not may_be_size)


def _fills(node: ir.Node) -> bool:
    """As `torch.full` is exported: its number is an attribute, or is added to zeros."""
    makers = (produced_by(value, "ConstantOfShape") for value in operands(node))
    fillers = (attribute(maker, "value") for maker in makers if maker and is_op(node, "Add"))
    return is_op(node, "ConstantOfShape") or any(f is None or not f.numpy().any() for f in fillers)


def _read_as_numbers(graph: ir.Graph) -> set[ir.Value]:
    """All tensors but those that only give sizes and places, whose rules have seen both sizes."""
    found = set(graph.outputs)
    for node in reversed(graph):
        if not found.isdisjoint(node.outputs):
            data = [node.inputs[at] for at in operators.data_positions(node)]
            found.update(v for v in dependencies(node) if v in data or not is_constant(v))
    return found


def _data_of(value: ir.Value | None, scaling: Sequence[ir.Value | None] = ()) -> Array | None:
    """A small constant. `scaling` begins with its scale and zero point, if it is quantized."""
    if value is None or not is_stored(value):
        return None
    if (maker := produced_by(value, "DequantizeLinear")) is not None:
        rounder = produced_by(maker.inputs[0], "QuantizeLinear")
        return (
            _data_of(rounder.inputs[0]) if rounder else _data_of(maker.inputs[0], maker.inputs[1:])
        )
    data, (scale, zero) = small_constant(value), map(small_constant, (*scaling, None, None)[:2])
    if data is None or not scaling:
        return data
    if scale is None or scale.size != 1:
        return None
    return np.asarray((data.astype(np.float32) - (0 if zero is None else zero)) * scale, np.float32)


def _is_named(pattern: re.Pattern[str], value: ir.Value) -> bool:
    while (maker := value.producer()) is not None and maker.op_type in operators.MOVES:
        value = operands(maker)[0]
    return bool(pattern.fullmatch(value.name or "") and not _MADE_UP.match(value.name or ""))


def _is_learned(node: ir.Node, value: ir.Value, data: Array) -> bool:
    """A member of a module, a layer's weights or bias, or one number for each channel."""
    layers = ("Conv", "ConvTranspose", "Gemm", "MatMul")
    is_bias = is_op(node, "Add") and any(produced_by(v, *layers) for v in operands(node))
    is_bias &= data.ndim > 0
    count = len(magnitudes(data))
    is_per_channel = count > _MOST_ANCHORS or (count == 1 and data.size > _SHOWN)
    return _is_named(_MEMBER, value) or is_op(node, *layers) or is_bias or is_per_channel


def _numbers_text(data: Array) -> str:
    numbers = list(dict.fromkeys(np.ravel(data).astype(np.float64).tolist()))
    more = ", ..." * (len(numbers) > _SHOWN)
    return f"({', '.join(f'{number:.7g}' for number in numbers[:_SHOWN])}{more})"
