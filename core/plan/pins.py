"""The pinned nodes of a model by region, each with the reason why it is left to the fallback."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from opcheck.core.graph.marks import Mark, read_marks
from opcheck.core.results import PinnedRegion
from opcheck.core.target.partitions import connected_groups, count_partitions
from opcheck.core.target.protocol import Place, Placement, Target


def pinned_regions(model: ir.Model, target: Target, placement: Placement) -> Iterator[PinnedRegion]:
    """A region is what touches on the fallback. The largest come first."""
    if not (pinned := set(placement.pinned)):
        return
    given = dict.fromkeys(read_marks(model, Mark.PINNED_BY_USER), "named with --pin")
    planned = set(read_marks(model, Mark.PINNED))
    is_full = count_partitions(placement) >= target.traits.planned_partitions
    off = [n for n, at in placement.places.items() if at is Place.FALLBACK or n in pinned]
    regions = []
    for group in connected_groups(off, placement):
        by_cause: dict[str | None, list[ir.Node]] = defaultdict(list)
        for node in filter(pinned.__contains__, group):
            wide = None if node.name in planned else "kept in FP32, since FP16 would overflow"
            by_cause[given.get(node.name or "", wide)].append(node)
        for cause, nodes in by_cause.items():
            reason = cause or _why_planned(nodes, placement, is_full)
            regions.append(PinnedRegion(tuple(node.name or "" for node in nodes), reason))
    yield from sorted(regions, key=lambda region: -len(region.nodes))


def _why_planned(nodes: Sequence[ir.Node], placement: Placement, is_full: bool) -> str:
    if not placement.pinned_refused.isdisjoint(nodes):
        return "a repair would cost more time than it frees"
    beside = (other for node in nodes for other in (*node.predecessors(), *node.successors()))
    if not is_full and any(placement.places.get(other) is Place.DEVICE for other in beside):
        return "at the model's end, where the device would cost more time than it frees"
    return "too small to pay for its copies" + ", or for a further partition" * is_full
