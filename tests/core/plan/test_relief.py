"""The default plan against trying every placement of small graphs with made-up times."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest

from opcheck.core.graph.marks import Mark, marked_nodes
from opcheck.core.plan.planner import plan
from opcheck.core.rewrite.provenance import ancestor
from opcheck.core.target.partitions import count_partitions, pieces
from opcheck.core.target.protocol import Place, Traits, judge
from opcheck.core.target.times import model_times, moved_off
from tests.support.networks import conv, network, ready
from tests.support.toy_target import Toy, planted, use_only

START_MS = 0.2


@dataclass
class Clock:
    """Each node's time on the device and on the fallback, and the copy of its result."""

    times: dict
    basis, spread, precision = "a toy", None, "FP16"

    def node_ms(self, node, on_device=True, float16=False):
        return self.times.get(ancestor(node), (1, 1))[not on_device]

    def copy_ms(self, value, float16=False):
        return self.times[ancestor(value.producer())][2] if value.producer() else 0.3

    def partition_ms(self):
        return START_MS


class Pinnable(Toy):
    def review(self, model, placement):
        placement.pin(marked_nodes(model, Mark.PINNED))


@pytest.fixture(autouse=True)
def cos_has_a_repair(monkeypatch):
    use_only(monkeypatch, planted("a", "Cos", lambda node, draft: [draft.op("Tanh", *node.inputs)]))


def case(ops, times, most=8, skips=None):
    """Sin has no repair, and Cos has one."""
    names, body = ["x"], []
    for number, op in enumerate(ops):
        reads = f"{names[-1]}, {skips.choice(names)}" if op == "Add" else names[-1]
        names.append(to := f"t{number}")
        body.append(conv(to, reads) if op == "Conv" else f"{to} = {op}({reads})")
    model = ready(network("1,2,4,4", " ".join(body), names[-1], w=(2, 2, 3, 3)))
    clock = Clock({f"T{number}": each for number, each in enumerate(times)})
    traits = Traits(clock=clock, can_pin=True, planned_partitions=most)
    return model, Pinnable(("Sin", "Cos"), traits=traits)


def random_case(seed, kinds):
    rng = random.Random(seed)
    ops = [rng.choice(kinds) for _ in range(6)] + ["Conv", "Sin"]
    rng.shuffle(ops)
    heavy = {"Conv": (4, 1.5), "Cos": (4, 0.3)}
    times = [[rng.uniform(0.1, top) for top in (*heavy.get(op, (1, 0.3)), 0.7)] for op in ops]
    return case(ops, times, skips=rng)


def figures(placement, target):
    times = model_times(placement, target.traits)
    return times.fallback_load, times.total, count_partitions(placement)


def fair_loads(model, target):
    """Of each placement within the budget that takes no layer from the middle of a piece."""
    _, ms, partitions = figures(judge(model, target), target)
    repaired = judge(model, Toy(("Sin",)))
    nodes = list(model.graph)  # each reads the one before
    convolutions = [index for index, node in enumerate(nodes) if node.op_type == "Conv"]
    inner = {n for n in nodes[convolutions[0] : convolutions[-1] + 1] if n.op_type != "Cos"}
    movable = [node for node in nodes if node.op_type != "Sin"]
    for sides in itertools.product((False, True), repeat=len(movable)):
        off = set(itertools.compress(movable, sides))
        with_inner = pieces(moved_off(repaired, off - inner))
        if all(off.issuperset(p) or off.isdisjoint(p) for _, p in with_inner):
            load, total, count = figures(moved_off(repaired, off), target)
            if total <= max(ms * 1.05, ms + 0.5) and count <= max(partitions, 1):
                yield load


@pytest.mark.parametrize("seed", range(40))
def test_no_fair_placement_frees_more(seed):
    model, target = random_case(seed, ("Conv", "Conv", "Relu", "Add", "Sin"))
    load, _, _ = figures(plan(model, target).placement, target)
    assert load == pytest.approx(min(fair_loads(model, target)))


def test_with_repairs_it_keeps_the_budget_and_mostly_frees_the_most():
    """The best may give up a convolution to make time for a repair, which the plan avoids."""
    best = []
    for seed in range(40):
        model, target = random_case(seed, ("Conv", "Conv", "Relu", "Add", "Cos", "Cos"))
        planned = plan(model, target)
        was, now = (figures(each, target) for each in (judge(model, target), planned.placement))
        assert now[0] <= was[0] + 1e-9 and now[1] <= max(was[1] * 1.05, was[1] + 0.5)
        assert now[2] <= max(was[2], 1)
        assert not plan(planned.model, target).steps
        best.append(now[0] <= min(fair_loads(model, target)) + 1e-6)
    assert sum(best) >= 0.8 * len(best)


def off_the_device(planned):
    places = planned.placement.places
    return [ancestor(node) for node, place in places.items() if place is Place.FALLBACK]


def test_a_slow_layer_in_the_body_stays():
    times = [(1, 1, 0.1), (50, 0.01, 0.1), (1, 1, 0.1), (1, 1, 0.1)]
    assert off_the_device(plan(*case(["Conv", "Relu", "Conv", "Sin"], times))) == ["T3"]


def test_the_pieces_that_free_the_least_give_way_to_the_limit():
    times = [each for gpu_ms in (3, 1, 4, 2) for each in ((5, gpu_ms, 0.1), (1, 0.1, 0.1))]
    planned = plan(*case(["Conv", "Sin"] * 4, times, most=2))
    assert [node.name for node in planned.placement.pinned] == ["T2", "T6"]


def test_a_body_too_slow_for_the_budget_is_shortened_at_one_end():
    """Four partitions would be as quick, and free less."""
    times = [(2, 1, 0.3), (2, 0.1, 0.3)] * 4
    planned = plan(*case(["Conv", "Cos"] * 4, times))
    assert count_partitions(planned.placement) == 1
    assert off_the_device(planned) in (["T0", "T1"], ["T6", "T7"], ["T5", "T6", "T7"])


def test_a_repair_that_multiplies_the_weights_is_left_out(monkeypatch):
    def rewrite(node, draft):
        return [draft.op("Add", *node.inputs, draft.constant(np.zeros((2, 4, 4), "f")))]

    use_only(monkeypatch, planted("a", "Cos", rewrite))
    made = case(["Conv", "Cos", "Cos", "Conv", "Sin"], [(1, 1, 0.1), *[(0.01, 1, 0.1)] * 4])
    assert off_the_device(plan(*made)) == ["T4"]
    monkeypatch.setattr("opcheck.core.plan.relief._FEW_BYTES", 100)
    assert len(off_the_device(plan(*made))) == 2  # one fits beside the model's 144 bytes
