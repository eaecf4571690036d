"""The longest that a free length can be, where it reads a stored table such as of positions."""

import bisect
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from opcheck.core.graph.constants import is_stored, small_constant, uniform_constant
from opcheck.core.graph.dims import Size, dims_of, is_invented
from opcheck.core.graph.geometry import slides
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import is_op, operands, optional_input, produced_by
from opcheck.core.shapes.arithmetic import elements

_LONGEST = 2**31
_DEEPEST = 40  # nodes between a size and the table
_KEEP_VALUES = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Unsqueeze")
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "Sub": operator.sub}


@dataclass(frozen=True)
class _Formula:
    """A number that grows with some of the inputs' free sizes."""

    symbols: frozenset[str]
    at: Callable[[Mapping[str, int]], int]


@dataclass(frozen=True)
class LengthLimit:
    places: tuple[tuple[str, int], ...]  # an input's axis for each size; their sum is limited
    names: tuple[str, ...]
    longest: int
    table: str

    def __str__(self) -> str:
        return (
            f"{' + '.join(self.names)} can be at most {self.longest}, since it reads the table "
            f"'{self.table}'"
        )


def length_limits(model: ir.Model) -> list[LengthLimit]:
    """The tightest for each free size of an analysed model, or for a sum of them."""
    reader, found = _Reader(model.graph), dict[tuple[str, ...], LengthLimit]()
    for table, rows, needed in reader.tables() if reader.places else ():
        symbols = sorted(needed.symbols, key=list(reader.places).index)
        longest = {_longest(needed, symbol, rows) for symbol in symbols}
        if len(longest) == 1 and 0 < (most := longest.pop()) < _LONGEST - 1:
            places = tuple(reader.places[symbol] for symbol in symbols)
            names = tuple(
                f"axis {axis} of {name}" if is_invented(symbol) else symbol
                for symbol, (name, axis) in zip(symbols, places, strict=True)
            )
            if names not in found or most < found[names].longest:
                found[names] = LengthLimit(places, names, most, table.name or "")
    return list(found.values())


def overruns_a_table(model: ir.Model) -> bool:
    """Whether a model with fixed sizes needs more rows of a stored table than there are."""
    tables = _Reader(model.graph).tables()
    return any(not needed.symbols and needed.at({}) > rows for _, rows, needed in tables)


def position_notes(model: ir.Model) -> Iterator[str]:
    """Where the caller gives the positions, it is their values that have a limit."""
    for value in (v for v in model.graph.inputs if "position" in (v.name or "").lower()):
        views = [value, *(n.outputs[0] for n in value.consumers() if is_op(n, *_KEEP_VALUES))]
        for node in (n for view in views for n in view.consumers() if is_op(n, "Gather")):
            if is_stored(table := operands(node)[0]) and (rows := _size(table, node)):
                yield f"{value.name} reads a table of {rows} positions, so at most {rows} fit."
                break


def _longest(needed: _Formula, symbol: str, rows: int) -> int:
    def rows_for(size: int) -> int:
        return needed.at(dict.fromkeys(needed.symbols, 0) | {symbol: size})

    return bisect.bisect_right(range(_LONGEST), rows, key=rows_for) - 1


def _size(table: ir.Value, node: ir.Node, axis: int | None = None) -> int | None:
    own, axis = sizes(table) or (), attribute(node, "axis") if axis is None else axis
    return own[axis] if -len(own) <= axis < len(own) else None


def _number(number: int) -> _Formula:
    return _Formula(frozenset(), lambda _: number)


def _combined(
    combine: Callable[[int, int], int], a: _Formula | None, b: _Formula | None
) -> _Formula | None:
    if a is None or b is None:
        return None
    return _Formula(a.symbols | b.symbols, lambda given: combine(a.at(given), b.at(given)))


class _Reader:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self.places: dict[str, tuple[str, int]] = {}
        for value in graph.inputs:
            for axis, size in enumerate(dims_of(value) or ()):
                if isinstance(size, str):
                    self.places.setdefault(size, (value.name or "", axis))
        self._known: dict[ir.Value, _Formula | None] = {}

    def tables(self) -> Iterator[tuple[ir.Value, int, _Formula]]:
        """Each with the number of rows that it has, and the number that are needed."""
        for node in (node for node in self._graph if is_op(node, "Gather", "Slice")):
            table, *others = operands(node)
            if not (others and is_stored(table)) or produced_by(table, "Shape"):
                continue
            if is_op(node, "Gather"):
                rows = _size(table, node)
                needed = _combined(operator.add, self._greatest(others[0]), _number(1))
            else:
                axes = elements(optional_input(node, 3)) or (0,)
                is_one = len(axes) == 1 and len(others) > 1 and _is_computed(others[1])
                rows = _size(table, node, axes[0]) if is_one and type(axes[0]) is int else None
                needed = self._greatest(others[1]) if rows else None
            if rows and needed:
                yield table, rows, needed

    def _greatest(self, value: ir.Value | None, depth: int = 0) -> _Formula | None:
        """The greatest number in a tensor of sizes or positions."""
        if value is None or depth > _DEEPEST:
            return None
        if value not in self._known:
            self._known[value] = self._read(value, depth + 1)
        return self._known[value]

    def _read(self, value: ir.Value, depth: int) -> _Formula | None:
        if (data := small_constant(value)) is not None:
            return _number(int(data.max())) if data.size and data.dtype.kind in "iub" else None
        if (held := elements(value)) and len(held) == 1 and (size := self._of_size(held[0], depth)):
            return size
        node = value.producer()
        if _is_flag(value):
            return _number(1)
        if node is None or node.domain or not operands(node):
            return None
        first, second = (self._greatest(optional_input(node, at), depth) for at in (0, 1))
        if node.op_type in _KEEP_VALUES:
            return first
        if is_op(node, "Range") and uniform_constant(node.inputs[2]) == 1:
            return _combined(operator.sub, second, _number(1))
        if is_op(node, "CumSum") and _is_flag(operands(node)[0]):
            axis, dims = uniform_constant(node.inputs[1]), dims_of(value)
            return self._of_size(dims[int(axis)], depth) if dims and axis is not None else None
        is_plain = not is_op(node, "Sub") or uniform_constant(node.inputs[1]) is not None
        combine = _ARITHMETIC.get(node.op_type) if is_plain else None
        return combine and _combined(combine, first, second)

    def _of_size(self, size: Size, depth: int) -> _Formula | None:
        if isinstance(size, int):
            return _number(size)
        if size is None or depth > _DEEPEST:
            return None
        if size in self.places:
            return _Formula(frozenset([size]), lambda given: given[str(size)])
        node = next((n for n in self._graph if size in (dims_of(n.outputs[0]) or ())), None)
        if node is None or not is_op(node, "AveragePool", "Concat", "Conv", "MaxPool"):
            return None
        axis = (dims_of(node.outputs[0]) or ()).index(size)
        read = operands(node) if is_op(node, "Concat") else operands(node)[:1]
        total: _Formula | None = _number(0)
        for dims in map(dims_of, read):
            total = _combined(
                operator.add, total, self._of_size(dims[axis], depth + 1) if dims else None
            )
        if is_op(node, "Concat"):
            return total if attribute(node, "axis") % len(dims_of(read[0]) or [0]) == axis else None
        window = next((w for w in slides(node) or () if w.axis == axis), None)
        if window is None or total is None:
            return None
        return replace(total, at=lambda given: replace(window, size=total.at(given)).count or 0)


def _is_computed(value: ir.Value) -> bool:
    return value.producer() is not None and not produced_by(value, "Constant")


def _is_flag(value: ir.Value) -> bool:
    """Ones and zeros, of which all can be ones."""
    while (view := produced_by(value, *_KEEP_VALUES)) and value.dtype != ir.DataType.BOOL:
        value = operands(view)[0]
    is_mask = value.is_graph_input() and "mask" in (value.name or "").lower()
    return value.dtype == ir.DataType.BOOL or is_mask
