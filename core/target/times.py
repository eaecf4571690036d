"""The estimated time of a placed model: its nodes, its copies and its partitions, one by one."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, is_stored
from opcheck.core.graph.work import total_macs
from opcheck.core.target.clock import Clock
from opcheck.core.target.partitions import partition_numbers
from opcheck.core.target.protocol import Place, Placement, Traits

ON_DEVICE = (Place.DEVICE, Place.UNKNOWN)


@dataclass(frozen=True)
class Times:
    """The estimated milliseconds of each node on each side, and of the copies."""

    device: dict[ir.Node, float]
    fallback: dict[ir.Node, float]
    copies: float  # to and from the device, which the fallback makes
    conversions: float  # changes of precision on the device
    partitions: float

    @property
    def fallback_load(self) -> float:
        """How long the fallback is busy."""
        return sum(self.fallback.values()) + self.copies

    @property
    def total(self) -> float:
        return sum(self.device.values()) + self.fallback_load + self.conversions + self.partitions


def model_times(placement: Placement, traits: Traits) -> Times:
    clock = traits.clock
    assert clock is not None
    moved, partitions = _within_limit(placement, traits.max_partitions)
    placement = moved_off(placement, moved) if moved else placement
    device, fallback = {}, {}
    for node, place in placement.places.items():
        if place in ON_DEVICE:
            device[node] = placement.node_ms(clock, node, True)
        elif place is not Place.FOLDED:
            fallback[node] = placement.node_ms(clock, node, False)
    copies = conversions = 0.0
    for value in tensors_of(device, placement):
        ends = ends_of(value, placement)
        precisions = {end in placement.float16 for end in ends if end in device}
        conversions += clock.conversion_ms(value) if len(precisions) > 1 else 0.0
        # The fallback also converts the model's own inputs and outputs, unless there is none.
        if precisions and not traits.standalone and any(end not in device for end in ends):
            copies += clock.copy_ms(value, True in precisions)
    return Times(device, fallback, copies, conversions, partitions * clock.partition_ms())


def fallback_only_ms(placement: Placement, clock: Clock) -> float:
    running = (node for node, place in placement.places.items() if place is not Place.FOLDED)
    return sum(placement.node_ms(clock, node, False) for node in running)


def tensors_of(nodes: Iterable[ir.Node], placement: Placement) -> list[ir.Value]:
    """The computed tensors that the nodes read or write, each as its real writer knows it."""
    found: dict[ir.Value, None] = {}
    for node in nodes:
        for value in (*node.inputs, *node.outputs):
            if value is None or is_stored(value):
                continue
            while value and (writer := value.producer()) and _passes_on(writer, placement):
                value = writer.inputs[0]
            if value is not None:
                found[value] = None
    return list(found)


def _passes_on(node: ir.Node, placement: Placement) -> bool:
    return placement.places.get(node) is Place.FOLDED and not is_constant(node.outputs[0])


def ends_of(value: ir.Value, placement: Placement) -> list[ir.Node | None]:
    """A tensor's writer, then its readers. None stands for the model's caller."""
    ends, pending = [value.producer()], [value]
    for value in pending:
        if value.is_graph_output():
            ends.append(None)
        for reader, _ in value.uses():
            if _passes_on(reader, placement):
                pending.append(reader.outputs[0])
            elif placement.places.get(reader, Place.FOLDED) is not Place.FOLDED:
                ends.append(reader)
    return ends


def moved_off(placement: Placement, nodes: Iterable[ir.Node]) -> Placement:
    return replace(placement, places=placement.places | dict.fromkeys(nodes, Place.FALLBACK))


def beyond_limit(placement: Placement, limit: int) -> list[ir.Node]:
    """The nodes of the partitions with the least work, without which the others fit the limit."""
    return _within_limit(placement, limit)[0]


def _within_limit(placement: Placement, limit: int) -> tuple[list[ir.Node], int]:
    """The nodes to move off, and how many partitions are then left."""
    moved: list[ir.Node] = []
    while True:
        numbers = partition_numbers(placement)
        if len(set(numbers.values())) <= limit:
            return moved, max(numbers.values(), default=0)
        work: Counter[int] = Counter()
        for node, number in numbers.items():
            work[number] += 1 + total_macs([node])
        least = {number for number, _ in work.most_common()[limit:]}
        moved += [node for node, number in numbers.items() if number in least]
        placement = moved_off(placement, moved)
