"""What a placement costs: pieces on the device, and tensors copied to and from the fallback."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.values import byte_size
from opcheck.core.graph.walk import bodies, dependencies
from opcheck.core.target.protocol import Place, Placement


@dataclass(frozen=True)
class HandOver:
    """One tensor crossing between the device and the fallback."""

    value: ir.Value
    node: ir.Node  # the node on the fallback's side
    to_device: bool
    bytes: int | None  # None if its shape is not fixed


def partition_numbers(placement: Placement) -> dict[ir.Node, int]:
    """The partition of each device node, counted from 1.

    Each node joins the earliest partition that its inputs allow, so the highest number is the
    fewest pieces that any runtime could make.
    """
    numbers: dict[ir.Node, int] = {}
    # The first partition that can read a value, and the last that it has passed through.
    reach: dict[ir.Value | None, tuple[int, int]] = {}
    for node, inputs in _bodies_first(placement).items():
        place = placement.places[node]
        first, last = 1, 0
        for value in inputs:
            if found := reach.get(value):
                first = found[0] if found[0] > first else first
                last = found[1] if found[1] > last else last
        if place is Place.FALLBACK:
            first = max(first, last + 1)
        if place in (Place.DEVICE, Place.UNKNOWN):
            numbers[node] = last = first
        for output in node.outputs:
            reach[output] = first, last
    return _parted_by_batch(numbers, placement.batches) if placement.batches else numbers


def _parted_by_batch(
    numbers: dict[ir.Node, int], batches: Mapping[ir.Node, int]
) -> dict[ir.Node, int]:
    """Give each batch size its own partition. A node of unknown batch adds none."""
    some_batch = {number: batches[node] for node, number in numbers.items() if node in batches}
    keys = {node: (n, batches.get(node, some_batch.get(n, 0))) for node, n in numbers.items()}
    parted = {key: n for n, key in enumerate(sorted(set(keys.values())), start=1)}
    return {node: parted[key] for node, key in keys.items()}


def _bodies_first(placement: Placement) -> dict[ir.Node, Sequence[ir.Value | None]]:
    """The nodes that read or run anything, each with all that it waits for."""

    def visit(node: ir.Node) -> None:
        if graphs := bodies(node):
            for inner in (inner for body in graphs for inner in body):
                visit(inner)
            ordered[node] = dependencies(node) + [v for body in graphs for v in body.outputs]
        else:
            ordered[node] = node.inputs

    ordered: dict[ir.Node, Sequence[ir.Value | None]] = {}
    for node, place in placement.places.items():
        if node not in ordered and (place is not Place.FOLDED or node.inputs):
            visit(node)
    return ordered


def count_partitions(placement: Placement) -> int:
    return max(partition_numbers(placement).values(), default=0)


def hand_overs(placement: Placement) -> list[HandOver]:
    """Every tensor that crosses, once for each direction. The model's own edges are free."""
    found: dict[tuple[ir.Value, bool], HandOver] = {}
    for node, place in placement.places.items():
        if place not in (Place.DEVICE, Place.FALLBACK):
            continue
        for value in node.inputs:
            source = source_node(value, placement)
            if value is None or source is None or placement.places[source] is place:
                continue
            to_device = place is Place.DEVICE
            crossing = HandOver(value, source if to_device else node, to_device, byte_size(value))
            found.setdefault((value, to_device), crossing)
    return list(found.values())


def copied_bytes(crossings: Iterable[HandOver]) -> int:
    return sum(crossing.bytes or 0 for crossing in crossings)


def source_node(value: ir.Value | None, placement: Placement) -> ir.Node | None:
    """The node that really computes a value, looking through those that the runtime removes."""
    while value is not None and (node := value.producer()) is not None:
        place = placement.places.get(node)
        if place in (Place.DEVICE, Place.FALLBACK):
            return node
        if place is not Place.FOLDED or is_foldable(node) or not node.inputs:
            break
        value = node.inputs[0]
    return None


def connected_groups(nodes: Collection[ir.Node], placement: Placement) -> list[list[ir.Node]]:
    """Split nodes into the groups that touch each other."""
    leader = {node: node for node in nodes}

    def find(node: ir.Node) -> ir.Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node in nodes:
        for value in node.inputs:
            source = source_node(value, placement)
            if source is not None and source in leader:
                leader[find(node)] = find(source)
    groups: dict[ir.Node, list[ir.Node]] = {}
    for node in nodes:
        groups.setdefault(find(node), []).append(node)
    return list(groups.values())


def pieces(placement: Placement) -> list[tuple[int, list[ir.Node]]]:
    """The nodes on the device that touch and share a partition, with its number."""
    partitions: dict[int, list[ir.Node]] = defaultdict(list)
    for node, number in partition_numbers(placement).items():
        partitions[number].append(node)
    groups = ((n, connected_groups(nodes, placement)) for n, nodes in partitions.items())
    return [(number, piece) for number, group in groups for piece in group]
