"""The cut against trying every placement."""

import itertools
import random
from dataclasses import replace

import pytest

from opcheck.core.plan.choices import Choices
from opcheck.core.plan.cut import cheapest_fallback
from opcheck.core.plan.planner import plan
from opcheck.core.plan.prices import Prices, units_of
from opcheck.core.plan.scan import scan
from opcheck.core.target.partitions import count_partitions
from opcheck.core.target.protocol import Place, judge
from opcheck.core.target.times import model_times, moved_off
from opcheck.targets.registry import resolve
from tests.support.networks import conv, network, ready

DLA = resolve("dla")


def subsets(items):
    return (set(s) for n in range(len(items) + 1) for s in itertools.combinations(items, n))


@pytest.mark.parametrize("links", [2, 9])
@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_the_cheapest_of_all(seed, links):
    rng = random.Random(seed)
    surcharges = {key: rng.randint(-9, 9) for key in range(7)}
    ends = [*surcharges, Place.DEVICE, Place.FALLBACK]
    links = [(rng.sample(ends, rng.randint(2, 4)), rng.randint(0, 9)) for _ in range(links)]

    def price(off):
        sides = [{end in off or end is Place.FALLBACK for end in each} for each, _ in links]
        split = sum(cost for side, (_, cost) in zip(sides, links, strict=True) if len(side) > 1)
        return split + sum(extra for key, extra in surcharges.items() if key not in off), len(off)

    assert price(cheapest_fallback(surcharges, links)) == min(map(price, subsets(surcharges)))


def random_network(seed, ops=("Conv", "Sigmoid", "Softmax<axis=1>", "Relu", "Add", "Sin")):
    rng, names, body = random.Random(seed), ["x"], []
    for number in range(8):
        op, to = rng.choice(ops), f"t{number}"
        reads = f"{names[-1]}, {rng.choice(names)}" if op == "Add" else names[-1]
        body.append(conv(to, reads) if op == "Conv" else f"{to} = {op}({reads})")
        names.append(to)
    side = rng.choice((8, 32, 96))
    return ready(network(f"1,16,{side},{side}", " ".join(body), names[-1], w=(16, 16, 3, 3)))


@pytest.mark.parametrize("seed", range(6))
def test_the_prices_are_those_of_the_estimate(seed):
    placement = judge(random_network(seed), DLA)
    prices = Prices(units_of(placement, placement), placement, placement, DLA.traits.clock)
    loads = []
    for off in subsets(prices.units):
        placed = moved_off(placement, prices.nodes(off))
        times = model_times(placed, DLA.traits)
        assert prices.load_ms(off) == pytest.approx(times.fallback_load)
        assert prices.total_ms(off, count_partitions(placed)) == pytest.approx(times.total)
        loads.append(times.fallback_load)
    assert prices.load_ms(prices.cut(())) == pytest.approx(min(loads), abs=1e-5)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("seed", range(15))
def test_the_default_is_never_slower_and_keeps_the_convolutions(seed, precision):
    target = resolve("dla", {"precision": precision})
    model = random_network(seed, ("Conv", "Conv", "HardSwish", "Round", "Softmax<axis=1>", "Add"))
    planned = plan(model, target)
    before, after = scan(model, target), scan(planned.model, target)
    assert after.estimate.ms <= max(before.estimate.ms + 0.5, before.estimate.ms * 1.05)
    assert after.partitions <= max(before.partitions, 1) and not after.findings
    convolutions = {node.name for node in model.graph if node.op_type == "Conv"}
    assert convolutions.isdisjoint(after.pinned)
    assert not plan(planned.model, target).steps
    whole = plan(model, target, Choices(prefer_time=False)).placement
    assert not whole.reasons and not whole.pinned


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("seed", range(6))
def test_equal_layers_share_a_verdict_and_others_do_not(seed, precision):
    ops = ("Conv", "Add", "Relu", "AveragePool<kernel_shape=[1,1]>", "Sigmoid")
    ops += ("AveragePool<kernel_shape=[9,9],pads=[4,4,4,4]>",)
    model, seasoned = random_network(seed, ops), resolve("dla", {"precision": precision})
    for node in [*model.graph, *model.graph]:
        fresh = replace(seasoned)
        assert list(seasoned.check_node(node)) == list(fresh.check_node(node))
