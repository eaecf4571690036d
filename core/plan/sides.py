"""What `--prefer device` leaves to the fallback, and what follows from any such choice."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from opcheck.core.graph.walk import is_op
from opcheck.core.graph.work import VIEWS, total_macs
from opcheck.core.plan.apply import Plan
from opcheck.core.plan.prices import TINY, Prices, Unit, repairs_that_save_no_copy, units_of
from opcheck.core.target.clock import Clock
from opcheck.core.target.partitions import connected_groups, pieces
from opcheck.core.target.protocol import Place, Placement, Traits
from opcheck.core.target.times import ON_DEVICE, beyond_limit, ends_of, moved_off, tensors_of


def left_to_fallback(
    before: Placement, clock: Clock | None, units: Sequence[Unit], after: Placement
) -> list[ir.Node]:
    """Repairs that save no copy and, with the clock of a target that can pin, tiny islands."""
    if Place.FALLBACK not in after.places.values():
        return []
    off = _running(repairs_that_save_no_copy(units, before, after), after)
    return off + (tiny_islands(moved_off(after, off), clock) if clock else [])


def tiny_islands(placement: Placement, clock: Clock) -> list[ir.Node]:
    """The nodes of device pieces that take longer to copy to and start than to run elsewhere.

    No copy is added, and a piece at the model's edge stays unless a heavier one does.
    """
    most, found = TINY * total_macs(placement.places), pieces(placement)
    tiny = [nodes for _, nodes in found if total_macs(set(nodes) - placement.leave_alone) <= most]
    borders = all if len(tiny) == len(found) else any
    if not (islands := [nodes for nodes in tiny if borders(_beside_fallback(nodes, placement))]):
        return []
    prices = Prices(map(_alone, placement.places), placement, placement, clock)
    off: set[Unit] = set()
    for nodes in islands:
        island = {prices.unit_of[node] for node in nodes}
        if prices.freed_ms(island, off) < prices.start_ms and prices.copies_ms(island, off) >= 0:
            off |= island
    return prices.nodes(off)


def wasted_repairs(
    units: Sequence[Unit], before: Placement, after: Placement, off: Collection[ir.Node]
) -> list[Unit]:
    """The units whose repair puts nothing on the device, nor serves one that does."""
    device = set(_running(units, after)).difference(off)
    repaired = device.intersection(_running([unit for unit in units if unit.is_repair], after))

    def is_wasted(unit: Unit) -> bool:
        if not unit.is_repair or not device.isdisjoint(unit.heirs):
            return False
        if _running([unit], after):
            return True
        if any(before.places[node] is Place.FAILS for node in unit.originals):
            return False
        beside = {n for heir in unit.heirs for n in (*heir.predecessors(), *heir.successors())}
        adapts = all(is_op(heir, "Transpose", *VIEWS) for heir in unit.heirs)
        leads_off = any(n in off or after.places.get(n) is Place.FALLBACK for n in beside)
        return not adapts or (leads_off and repaired.isdisjoint(beside))

    return list(filter(is_wasted, units))


def unrepaired(before: Placement, everything: Plan) -> set[str]:
    """The original nodes that no repair brings onto the device."""
    after = everything.placement
    units = units_of(before, after)
    refused = (unit for unit in units if not after.reasons.keys().isdisjoint(unit.heirs))
    return {name for unit in refused if not _running([unit], after) for name in unit.names}


def completed_pins(placement: Placement, traits: Traits, pins: Sequence[ir.Node]) -> list[ir.Node]:
    """The pins, with what must go for the partitions to fit, and with the neighbours that the
    runtime would otherwise send to the device one by one."""
    pinned = dict.fromkeys(
        [*pins, *beyond_limit(moved_off(placement, pins), traits.planned_partitions)]
    )
    if pinned and placement.detours:
        after = moved_off(placement, pinned)
        off = [node for node, place in after.places.items() if place is Place.FALLBACK]
        near = (g for g in connected_groups(off, after) if not pinned.keys().isdisjoint(g))
        pinned |= dict.fromkeys([n for group in near for n in group if n in placement.detours])
    return list(pinned)


def _running(units: Collection[Unit], placement: Placement) -> list[ir.Node]:
    return [node for unit in units for node in unit.heirs if placement.places[node] in ON_DEVICE]


def _alone(node: ir.Node) -> Unit:
    return Unit([node], [node])


def _beside_fallback(piece: Collection[ir.Node], placement: Placement) -> tuple[bool, bool]:
    """Whether the fallback feeds a piece, and whether it reads it."""
    inside, feeders, readers = set(piece), set[Place](), set[Place]()
    for value in tensors_of(piece, placement):
        writer, *others = ends_of(value, placement)
        side, ends = (readers, others) if writer in inside else (feeders, [writer])
        side.update(placement.places[end] for end in ends if end and end not in inside)
    return Place.FALLBACK in feeders, Place.FALLBACK in readers
