"""The default placement: the least load on the fallback, within a budget of time and partitions.

A layer that the device takes leaves it only at one of the model's ends, or with its whole piece.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from typing import NamedTuple

import onnx_ir as ir

from opcheck.core.graph.constants import is_stored
from opcheck.core.graph.values import byte_size
from opcheck.core.graph.walk import operands
from opcheck.core.graph.work import total_macs
from opcheck.core.plan.cost import Budget
from opcheck.core.plan.prices import TINY, Prices, Unit
from opcheck.core.target.clock import Clock
from opcheck.core.target.partitions import connected_groups, pieces
from opcheck.core.target.protocol import Place, Placement
from opcheck.core.target.times import fallback_only_ms, moved_off

# No piece of a model this quick could pay for its copies. Since the user asked for the device,
# the pieces that have more than this share of its work stay there all the same.
_SLIGHT_MS, _LARGE = 0.5, 0.125
_FEW_BYTES = 2**22  # of weights, which repairs may add to any model


def least_load(
    before: Placement,
    clock: Clock,
    budget: Budget,
    may_pin: bool,
    units: Sequence[Unit],
    after: Placement,
) -> list[ir.Node]:
    """The nodes of a repaired model to leave to the fallback.

    A cut finds the least load. If that is too slow, the slow repairs are given up. Where that
    would scatter the model, or cost the device its convolutions, the device keeps the longest
    stretch that it has time for.
    """
    bulky = [node for unit in bulkiest_repairs(units, before) for node in unit.heirs]
    bulky = [node for node in bulky if after.places[node] is Place.DEVICE]
    after = moved_off(after, bulky) if bulky else after
    search = _LoadSearch(Prices(units, before, after, clock), before, clock, budget, may_pin)
    prices = search.prices
    best = least = search.place(prices.cut(search.inner() if may_pin else search.taken))

    def rank(placing: _Placing) -> tuple[bool, bool, bool, float]:
        is_scattered = placing.partitions > least.partitions + 1
        return not placing.fits, placing.load_ms > budget.load_ms, is_scattered, placing.load_ms

    if not least.fits:
        best = search.without_slow_repairs(least)
        if any(rank(best)[:3]) or total_macs(prices.nodes(best.off - least.off)) > search.tiny:
            best = min([best, *search.shortened(least)], key=rank)
    return bulky + prices.nodes(best.off)


def bulkiest_repairs(units: Sequence[Unit], before: Placement) -> Iterator[Unit]:
    """The repairs that add the most weights, until the rest would no more than double them."""

    def weight_bytes(nodes: Iterable[ir.Node]) -> int:
        return sum(
            byte_size(v) or 0 for v in {v for n in nodes for v in operands(n) if is_stored(v)}
        )

    repairs = (unit for unit in units if unit.is_repair and not _was_taken(unit, before))
    added = {unit: weight_bytes(unit.heirs) - weight_bytes(unit.originals) for unit in repairs}
    if (total := sum(added.values())) <= _FEW_BYTES:
        return
    allowed = max(weight_bytes(before.places), _FEW_BYTES)
    for unit in sorted(added, key=lambda unit: -added[unit]):
        if total > allowed:
            total -= added[unit]
            yield unit


class _Placing(NamedTuple):
    off: set[Unit]
    load_ms: float
    partitions: int
    fits: bool


class _LoadSearch:
    def __init__(
        self, prices: Prices, before: Placement, clock: Clock, budget: Budget, may_pin: bool
    ) -> None:
        self.prices, self._budget = prices, budget
        # The units that would run on the device even with no repair.
        self.taken = {u for u in prices.units if not u.is_repair or _was_taken(u, before)}
        self._stuck = set() if may_pin else self.taken
        running = [node for node, place in prices.after.places.items() if place is not Place.FOLDED]
        self._weigh = total_macs if total_macs(running) else len
        weight, is_slight = self._weigh(running), fallback_only_ms(before, clock) < _SLIGHT_MS
        self.tiny, self._large = TINY * weight, _LARGE * weight if is_slight else math.inf

    def inner(self) -> set[Unit]:
        """Those that the device takes, from its first convolution or product to its last."""
        taken, nodes = self.prices.nodes(self.taken), self.prices.after.places
        if not (products := {node for node in taken if total_macs([node])}):
            return self.taken
        inner = _reached(products, nodes, ir.Node.predecessors)
        inner &= _reached(products, reversed(nodes), ir.Node.successors)
        return {self.prices.unit_of[node] for node in taken if node in inner}

    def place(self, off: set[Unit]) -> _Placing:
        """Pieces that do not pay for their copies go too, and the poorest beyond the budget."""
        prices, most, off = self.prices, self._budget.partitions, set(off)
        while True:
            was_off, partitions = len(off), defaultdict[int, set[Unit]](set)
            for number, nodes in pieces(moved_off(prices.after, prices.nodes(off))):
                piece = {prices.unit_of[node] for node in nodes} - off
                partitions[number] |= piece
                is_poor = prices.freed_ms(piece, off) <= self._least_gain(nodes, piece)
                off |= piece if is_poor and self._stuck.isdisjoint(piece) else set()
            if len(off) == was_off and len(partitions) > most:
                movable = [each for each in partitions.values() if self._stuck.isdisjoint(each)]
                movable.sort(key=lambda units: prices.freed_ms(units, off))
                off.update(*movable[: len(partitions) - most])
            if len(off) == was_off:
                count = len(partitions)
                fits = count <= most and prices.total_ms(off, count) <= self._budget.ms
                return _Placing(off, prices.load_ms(off), count, fits)

    def _least_gain(self, nodes: Sequence[ir.Node], piece: set[Unit]) -> float:
        """Repairs make no tiny piece for a gain that the estimate cannot tell from none."""
        if (weight := self._weigh(nodes)) > self._large:
            return -math.inf
        return self.prices.start_ms if weight <= self.tiny and piece - self.taken else 0.0

    def without_slow_repairs(self, least: _Placing) -> _Placing:
        """Repairs are slow if they take the device longer than they free the fallback.

        Those that touch go together, first those that free the least for their time. The rest
        are kept only if they save a partition, or as much as it takes to start one.
        """
        prices, optional = self.prices, set(self.prices.units) - self.taken - least.off
        groups = connected_groups(prices.nodes(optional), prices.after)
        regions = [frozenset(prices.unit_of[node] for node in group) for group in groups]
        worth = {r: prices.freed_ms(r, least.off) / (prices.device_ms(r) or 1e-9) for r in regions}
        slow = sorted((region for region in worth if worth[region] < 1), key=worth.__getitem__)
        without = cache(lambda count: self.place(least.off.union(*slow[:count])))
        if not (plain := without(len(slow))).fits:
            return self.place(least.off | optional)
        rich = without(bisect_left(range(len(slow)), True, 1, key=lambda n: without(n).fits))
        gain = plain.load_ms - rich.load_ms
        return rich if gain > prices.start_ms * (rich.partitions >= plain.partitions) else plain

    def shortened(self, least: _Placing) -> Iterable[_Placing]:
        """The best cut that is quick enough with the model's end left off, and with its start."""
        prices, units = self.prices, [u for u in self.prices.units if u not in least.off]
        for order, later in ((units[::-1], -1), (units, 1)):
            off, load, device = set(least.off), least.load_ms, prices.device_ms(units)
            starts, cuts = least.partitions * prices.start_ms, {}
            for count, unit in enumerate(takewhile(lambda u: u not in self._stuck, order), 1):
                load += prices.freed_ms({unit}, off)
                device -= prices.device_ms([unit])
                off.add(unit)
                if load + device + starts <= self._budget.ms:
                    # Of equal cuts the last, which keeps an activation with its convolution.
                    cuts[count] = round(load, 9), -later * count
            if cuts:
                yield self.place(least.off.union(order[: min(cuts, key=cuts.__getitem__)]))


def _was_taken(unit: Unit, before: Placement) -> bool:
    places = {before.places[node] for node in unit.originals}
    return Place.DEVICE in places and Place.FAILS not in places


def _reached(
    seeds: set[ir.Node], order: Iterable[ir.Node], beside: Callable[[ir.Node], Sequence[ir.Node]]
) -> set[ir.Node]:
    found = set(seeds)
    for node in order:
        if not found.isdisjoint(beside(node)):
            found.add(node)
    return found
