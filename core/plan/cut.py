"""The cheapest way to put things on one of two sides, as a minimum cut."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

from opcheck.core.target.protocol import Place

K = TypeVar("K", bound=Hashable)
# Its price is paid once if its ends are not all on one side. A `Place` is an end that cannot move.
Link = tuple[Collection[K | Place], int]
_Shared = tuple[list[Hashable], set[Place], int]  # a link's free ends, its fixed ones, its price


def cheapest_fallback(surcharges: Mapping[K, int], links: Iterable[Link[K]]) -> set[K]:
    """What to leave to the fallback, given how much more each thing costs on the device.

    Of equally cheap answers, it gives the one that leaves the least.
    """
    surcharge: Counter[Hashable] = Counter(surcharges)
    shared: list[_Shared] = []
    for ends, price in links:
        fixed = {end for end in ends if isinstance(end, Place)}
        free: list[Hashable] = [end for end in dict.fromkeys(ends) if not isinstance(end, Place)]
        if len(free) == len(fixed) == 1:
            surcharge[free[0]] += price if Place.FALLBACK in fixed else -price
        elif len(free) > 1 and len(fixed) < 2:
            shared.append((free, fixed, price))
    off = {key for key, extra in surcharge.items() if extra > 0}
    sides = ({*fixed, *(_side(end in off) for end in free)} for free, fixed, _ in shared)
    if any(len(each) > 1 for each in sides):  # else each has its cheaper side, and no link is paid
        off = _by_flow(surcharge, shared)
    return {key for key in surcharges if key in off}


def _side(is_off: bool) -> Place:
    return Place.FALLBACK if is_off else Place.DEVICE


def _by_flow(surcharge: Counter[Hashable], shared: list[_Shared]) -> set[Hashable]:
    import networkx  # it takes a tenth of a second to load

    # An edge is cut when its tail is on the device and its head is not.
    capacities: Counter[tuple[Hashable, Hashable]] = Counter()
    for key, extra in surcharge.items():
        capacities[(key, Place.FALLBACK) if extra > 0 else (Place.DEVICE, key)] = abs(extra)
    network = networkx.DiGraph()
    network.add_nodes_from((Place.DEVICE, Place.FALLBACK))
    for number, (free, fixed, price) in enumerate(shared):
        if len(free) == 2 and not fixed:
            capacities.update({(free[0], free[1]): price, (free[1], free[0]): price})
            continue
        # One helper pays if any end is off the device, and one if any is on it.
        if Place.FALLBACK not in fixed:
            capacities[Place.DEVICE, any_off := (Place.DEVICE, number)] = price
            network.add_edges_from((any_off, end) for end in free)  # these cannot be cut
        if Place.DEVICE not in fixed:
            capacities[any_on := (Place.FALLBACK, number), Place.FALLBACK] = price
            network.add_edges_from((end, any_on) for end in free)
    network.add_weighted_edges_from(((*e, c) for e, c in capacities.items()), "capacity")
    _, (_, off) = networkx.minimum_cut(
        network, Place.DEVICE, Place.FALLBACK, flow_func=networkx.flow.boykov_kolmogorov
    )
    return set(off)
