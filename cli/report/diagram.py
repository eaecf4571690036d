"""Lay a graph out like a musical score: left to right in rows, the device above its fallback."""

from collections import Counter
from dataclasses import dataclass, field

import onnx_ir as ir

from opcheck.cli.render.listing import shape_words
from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.values import type_name
from opcheck.core.graph.walk import bodies, dependencies, is_op
from opcheck.core.target.partitions import partition_numbers
from opcheck.core.target.protocol import Place, Placement

WIDTH = 1040
MAX_DRAWN = 4000
_LEFT = 48  # room for the lanes' names
_SLOT = 20
_SLOTS_PER_LANE = 3
_DOT = 9
_ALL_LABELLED = 70  # a graph this small has room for every operator's name
_UNDRAWN = (Place.FOLDED, Place.HOST)


@dataclass
class NodeMark:
    """One node. `x` is its left edge and `y` its middle."""

    label: str
    tip: str
    place: str
    partition: int | None
    is_new: bool
    lane: int
    column: int
    slot: int
    width: float
    x: float = 0
    y: float = 0
    row: int = 0


@dataclass(frozen=True)
class Box:
    """The part of one partition that lies in a row."""

    number: int
    x: float
    width: float


@dataclass
class DiagramRow:
    marks: list[NodeMark] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    edges: dict[str, bool] = field(default_factory=dict)  # a path, and whether it is a hand-over
    device_height: int = 0
    height: int = 0


@dataclass(frozen=True)
class Diagram:
    rows: list[DiagramRow]
    left_out: int  # nodes past MAX_DRAWN
    width: int = WIDTH


def draw(placement: Placement, old_names: frozenset[str] | None = None) -> Diagram:
    """Nodes whose names are not among `old_names` are marked as new."""
    feeders = _feeders(placement)
    numbers = partition_numbers(placement)
    stages = _stages(placement, feeders, numbers)
    nodes = sorted(feeders, key=stages.__getitem__)[:MAX_DRAWN]
    marks: dict[ir.Node, NodeMark] = {}
    used: Counter[tuple[int, int]] = Counter()
    stage = start = end = 0
    for node in nodes:
        place = placement.places[node]
        if stages[node] != stage:
            stage, start = stages[node], end
        lane = int(place in (Place.FALLBACK, Place.FAILS))
        column = max([start, *(marks[f].column + 1 for f in feeders[node] if f in marks)])
        while used[column, lane] == _SLOTS_PER_LANE:
            column += 1
        labelled = place is not Place.DEVICE or len(nodes) <= _ALL_LABELLED
        label = node.op_type[:24] if labelled else ""
        is_new = old_names is not None and node.name not in old_names
        tip, width = _tip(node, placement), 6.1 * len(label) + 10 if label else _DOT
        marks[node] = NodeMark(
            label,
            tip,
            place.value,
            numbers.get(node),
            is_new,
            lane,
            column,
            used[column, lane],
            width,
        )
        used[column, lane] += 1
        end = max(end, column + 1)
    rows = _wrap(list(marks.values()), end)
    for node, mark in marks.items():
        for feeder in feeders[node]:
            if feeder in marks:
                _connect(rows, marks[feeder], mark)
    return Diagram(rows, len(feeders) - len(nodes))


def _feeders(placement: Placement) -> dict[ir.Node, list[ir.Node]]:
    """For each drawn node, in execution order, the drawn nodes that its data comes from."""
    found: dict[ir.Node, list[ir.Node]] = {}
    sources: dict[ir.Value, list[ir.Node]] = {}
    for node, place in placement.places.items():
        read = node.inputs if bodies(node) else dependencies(node)
        feeders = list(dict.fromkeys(n for v in read if v is not None for n in sources.get(v, ())))
        if place not in _UNDRAWN:
            found[node], feeders = feeders, [node]
        elif is_foldable(node) or is_op(node, "Shape", "Size"):
            feeders = []
        sources.update(dict.fromkeys(node.outputs, feeders[:4]))
    return found


def _stages(
    placement: Placement, feeders: dict[ir.Node, list[ir.Node]], numbers: dict[ir.Node, int]
) -> dict[ir.Node, int]:
    """Partition n is stage 2n, and what falls back after it is stage 2n + 1."""
    stages: dict[ir.Node, int] = {}
    for node, before in feeders.items():
        latest = max((stages[feeder] for feeder in before), default=0)
        if node in numbers:
            stages[node] = 2 * numbers[node]
        else:
            stages[node] = latest | 1 if placement.places[node] is Place.FALLBACK else latest
    return stages


def _tip(node: ir.Node, placement: Placement) -> str:
    results = ", ".join(f"{type_name(v)} {shape_words(v)}" for v in node.outputs if v.name)
    reasons = [reason.text for reason in placement.reasons.get(node, ())]
    return " | ".join([f"{node.op_type} {node.name}", results, *reasons])


def _wrap(marks: list[NodeMark], column_count: int) -> list[DiagramRow]:
    columns: list[list[NodeMark]] = [[] for _ in range(column_count)]
    for mark in marks:
        columns[mark.column].append(mark)
    rows, x = [DiagramRow()], float(_LEFT)
    partition: int | None = None
    for column in filter(None, columns):
        width = max(mark.width for mark in column)
        here = next((mark.partition for mark in column if mark.partition), None)
        x += 0 if here == partition else 6
        if x + width > WIDTH - 12:
            rows.append(DiagramRow())
            x = _LEFT
        for mark in column:
            mark.x, mark.row = x + (width - mark.width) / 2, len(rows) - 1
        rows[-1].marks += column
        x, partition = x + width + (7 if width == _DOT else 12), here
    for row in rows:
        _set_heights(row)
    return rows if marks else []


def _set_heights(row: DiagramRow) -> None:
    upper, lower = (max((m.slot + 1 for m in row.marks if m.lane == n), default=0) for n in (0, 1))
    row.device_height = 16 + _SLOT * max(upper, 1)
    row.height = row.device_height + (14 + _SLOT * lower if lower else 0) + 4
    spans: dict[int, list[float]] = {}
    for mark in row.marks:
        mark.y = (row.device_height + 12 if mark.lane else 14) + _SLOT * (mark.slot + 0.5)
        if mark.partition:
            spans.setdefault(mark.partition, []).extend((mark.x - 5, mark.x + mark.width + 5))
    row.boxes = [Box(number, min(xs), max(xs) - min(xs)) for number, xs in spans.items()]


def _connect(rows: list[DiagramRow], source: NodeMark, reader: NodeMark) -> None:
    """An edge between rows leaves by the right margin and comes back in by the left."""
    crosses = {source.place, reader.place} == {Place.DEVICE.value, Place.FALLBACK.value}
    start, end = (source.x + source.width, source.y), (reader.x, reader.y)
    if source.row == reader.row:
        pieces = [(source.row, start, end)]
    else:
        pieces = [(source.row, start, (WIDTH, source.y)), (reader.row, (_LEFT - 12, reader.y), end)]
    for row, (x0, y0), (x1, y1) in pieces:
        # An edge that skips nodes arches over them.
        lift = 14 if y0 == y1 and reader.column - source.column > 1 and x1 - x0 > 24 else 0
        pull = min(abs(x1 - x0) / 2, 24)
        curve = f"{x0 + pull:.0f} {y0 - lift:.0f} {x1 - pull:.0f} {y1 - lift:.0f}"
        rows[row].edges[f"M{x0:.0f} {y0:.0f}C{curve} {x1:.0f} {y1:.0f}"] = crosses
