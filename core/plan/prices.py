"""Price a repaired model on the device and on the fallback, and cut it where that is cheapest."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

import onnx_ir as ir

from opcheck.core.graph.values import byte_size
from opcheck.core.plan.cut import cheapest_fallback
from opcheck.core.rewrite.provenance import ancestor
from opcheck.core.target.clock import Clock
from opcheck.core.target.partitions import connected_groups
from opcheck.core.target.protocol import Place, Placement
from opcheck.core.target.times import ON_DEVICE, ends_of, tensors_of

TINY = 0.02  # a piece with at most this share of the model's multiply-adds
_TICKS_PER_MS = 10**7  # the cut is exact only in whole numbers
_COPIED = (Place.DEVICE, Place.FALLBACK)


@dataclass(eq=False)
class Unit:
    """Nodes of the original model, and the nodes that do their work once it is repaired."""

    originals: list[ir.Node] = field(default_factory=list)
    heirs: list[ir.Node] = field(default_factory=list)
    is_repair: bool = False  # and one that can be left out

    @property
    def names(self) -> set[str]:
        return set(map(ancestor, self.originals))


def units_of(before: Placement, after: Placement, repaired: Collection[str] = ()) -> list[Unit]:
    """One for each node that has heirs. A node that a repair absorbed goes with its reader."""
    named: dict[str, Unit] = defaultdict(Unit)
    for node, place in after.places.items():
        if place is not Place.FOLDED:
            unit = named[ancestor(node)]
            unit.heirs.append(node)
            unit.is_repair = ancestor(node) in repaired
    unit_of: dict[ir.Node, Unit] = {}
    for node, place in reversed(before.places.items()):
        if found := named.get(ancestor(node)) or _of_a_reader(node, unit_of):
            unit_of[node] = found
            found.originals += [node] * (place is not Place.FOLDED)
            found.is_repair &= node not in before.wanted_elsewhere
    return list(named.values())


def _of_a_reader(node: ir.Node, units: Mapping[ir.Node, Unit]) -> Unit | None:
    for value in node.outputs:
        for reader, _ in value.uses():
            if reader in units:
                return units[reader]
    return None


class Prices:
    """The estimated times of a repaired model, for any set of its units that is left `off`.

    Off the device, a repair is left out, so the fallback runs the original nodes.
    """

    def __init__(
        self, units: Iterable[Unit], before: Placement, after: Placement, clock: Clock
    ) -> None:
        self.after, self.start_ms = after, clock.partition_ms()
        self.unit_of = {n: u for u in units for n in u.heirs if after.places[n] in ON_DEVICE}
        self.units = list(dict.fromkeys(self.unit_of.values()))
        busy = {n for n, place in after.places.items() if place not in (*ON_DEVICE, Place.FOLDED)}
        self._least_load = math.fsum(after.node_ms(clock, node, False) for node in busy)
        self._device_ms: dict[Unit, float] = {}
        self._relief: dict[Unit, float] = {}  # the work that the fallback is spared
        for unit in self.units:
            placed, instead = (before, unit.originals) if unit.is_repair else (after, unit.heirs)
            left = sum(after.node_ms(clock, node, False) for node in unit.heirs if node in busy)
            self._relief[unit] = sum(placed.node_ms(clock, n, False) for n in instead) - left
            running = (node for node in unit.heirs if node in self.unit_of)
            self._device_ms[unit] = sum(after.node_ms(clock, node, True) for node in running)
        self._copies: list[_TensorCopy] = []
        self._copies_at: dict[Unit | None, list[_TensorCopy]] = defaultdict(list)
        for value in tensors_of(self.unit_of, after):
            ends = ends_of(value, after)
            sides = [self.unit_of.get(end) if end else None for end in ends]
            wide = [unit for end, unit in zip(ends, sides, strict=True) if end in after.float16]
            if any(wide) and sum(map(bool, wide)) < sum(map(bool, sides)):
                self._device_ms[next(filter(None, wide))] += clock.conversion_ms(value)
            self._copies.append(copy := _TensorCopy(set(sides), clock.copy_ms(value, any(wide))))
            for side in copy.ends:
                self._copies_at[side].append(copy)

    def cut(self, held: Container[Unit]) -> set[Unit]:
        """What to leave off for the least load on the fallback. The `held` stay on the device."""

        def end(unit: Unit | None) -> Unit | Place:
            return Place.FALLBACK if unit is None else Place.DEVICE if unit in held else unit

        free = {u: -round(ms * _TICKS_PER_MS) for u, ms in self._relief.items() if u not in held}
        links = ((list(map(end, c.ends)), round(c.ms * _TICKS_PER_MS)) for c in self._copies)
        return cheapest_fallback(free, links)

    def load_ms(self, off: Set[Unit]) -> float:
        """How long the fallback is busy, its copies included."""
        copies = sum(copy.ms for copy in self._copies if copy.is_made(off))
        return self._least_load + copies + math.fsum(self._relief[unit] for unit in off)

    def total_ms(self, off: Set[Unit], partitions: int) -> float:
        device = self.device_ms(unit for unit in self.units if unit not in off)
        return self.load_ms(off) + device + partitions * self.start_ms

    def device_ms(self, units: Iterable[Unit]) -> float:
        return math.fsum(self._device_ms[unit] for unit in units)

    def freed_ms(self, piece: Set[Unit], off: Set[Unit]) -> float:
        """How much less busy the fallback is with a piece on the device. Below 0, it is busier."""
        return math.fsum(self._relief[unit] for unit in piece) - self.copies_ms(piece, off)

    def copies_ms(self, piece: Set[Unit], off: Set[Unit]) -> float:
        """The copies that would go if the piece left the device, less those that would come."""
        copies = {copy for unit in piece for copy in self._copies_at[unit]}
        return math.fsum(c.ms * (c.is_made(off) - c.is_made(off, piece)) for c in copies)

    def nodes(self, units: Container[Unit]) -> list[ir.Node]:
        """Those of the units that the device takes."""
        return [node for node, unit in self.unit_of.items() if unit in units]


@dataclass(eq=False)
class _TensorCopy:
    """A tensor, which is copied if its writer and its readers are not all on one side."""

    ends: set[Unit | None]  # None is the fallback, or the model's caller
    ms: float

    def is_made(self, off: Set[Unit], also_off: Set[Unit] = frozenset()) -> bool:
        return len({end is None or end in off or end in also_off for end in self.ends}) > 1


def saved_on_fallback(units: Sequence[Unit], clock: Clock) -> float:
    """How much less the fallback takes for the original nodes than for their repairs."""
    repairs = sum(clock.node_ms(node, False) for unit in units for node in unit.heirs)
    return repairs - sum(clock.node_ms(node, False) for unit in units for node in unit.originals)


def repairs_that_save_no_copy(
    units: Sequence[Unit], before: Placement, after: Placement
) -> set[Unit]:
    """The repairs to leave out where time does not decide: those that save no copy, or add one.

    Repairs that touch stand or fall together, so that all that can stays on the device.
    """

    def was(unit: Unit, *places: Place) -> bool:
        return any(before.places[node] in places for node in unit.originals)

    unit_of = {n: u for u in units if u.is_repair and not was(u, Place.DEVICE) for n in u.heirs}
    sides: dict[ir.Node | None, frozenset[Unit] | Place] = {
        node: place for node, place in after.places.items() if place in _COPIED
    }
    for group in connected_groups(unit_of, after):
        region = frozenset(unit_of[node] for node in group)
        if not any(was(unit, Place.FAILS) for unit in region):
            sides |= {node: region for node in group if after.places[node] is Place.DEVICE}
    movable = (node for node, side in sides.items() if node and not isinstance(side, Place))
    found = ((value, ends_of(value, after)) for value in tensors_of(movable, after))
    tensors = {value: [n for n in ends if n in sides] for value, ends in found if ends[0] in sides}
    # A repair beside a node that must stay on the fallback is made only if it saves something.
    stuck = {node for node, side in sides.items() if side is Place.FALLBACK} - set(after.pinned)
    bordering = (sides[n] for ends in tensors.values() if not stuck.isdisjoint(ends) for n in ends)
    surcharges = dict.fromkeys((side for side in sides.values() if not isinstance(side, Place)), 0)
    surcharges |= {side: 1 for side in bordering if not isinstance(side, Place)}

    def off(price: Callable[[int], int]) -> set[frozenset[Unit]]:
        links = (([sides[n] for n in e], price(byte_size(v) or 0)) for v, e in tensors.items())
        return cheapest_fallback(surcharges, links)

    copies_first, bytes_first = off(lambda n: 2**64 + 2 * n), off(lambda n: 2**64 * n + 2)
    return {unit for region in copies_first | bytes_first for unit in region}
