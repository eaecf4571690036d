"""A model simulated in float16, and the search for the nodes that cannot do with it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.values import byte_size, element_count
from opcheck.core.graph.walk import operands, with_inner_nodes
from opcheck.core.io.samples import spread_over
from opcheck.core.loss.judge import Judge
from opcheck.core.loss.limit import Losses
from opcheck.core.quantize.aims import Aims
from opcheck.core.quantize.search import Problem
from opcheck.core.quantize.simulation import Simulation
from opcheck.core.quantize.simulator import Rounding

STRICTNESS = 50.0  # a cosine of 0.9998 is good, and 0.9997 acceptable
_FLOAT32_WEIGHTS = 0.08  # the share of them that is given up while the accuracy is acceptable
_CHOOSING = "Choosing the nodes that stay in float32"


@dataclass(frozen=True)
class RoundedModel:
    """A model simulated in float16. Its methods raise RunFailed if it does not run."""

    judge: Judge
    simulation: Simulation
    places: Sequence[ir.Node]  # those that may stay in float32, in execution order
    others: Collection[ir.Node] = ()  # those that are in float16 whatever is chosen
    saturates: bool = False

    def without(
        self, samples: Sequence[int], sets: Sequence[Sequence[ir.Node]], step: str = _CHOOSING
    ) -> list[Losses]:
        """The losses with each set of places in float32."""
        narrow = ({*self.places, *self.others} - set(wide) for wide in sets)
        return self.simulation.weigh(list(map(self._rounding, narrow)), samples, step)

    def problem(self, aims: Aims, worst: Collection[int] = ()) -> Problem[ir.Node]:
        """The places are ranked on a few samples, among them the `worst`."""
        judge, places, simulation = self.judge, self.places, self.simulation
        weights = {node: sum(map(weight_bytes, with_inner_nodes(node))) for node in places}
        total, (count, most_trials) = sum(weights.values()), simulation.effort()
        every = judge.data.distinct
        telling = sorted(every, key=lambda i: -judge.confidence.get(i, 0))[: 4 * count]
        few = list(dict.fromkeys((*worst, *spread_over(telling, count))))

        def share(nodes: Sequence[ir.Node]) -> float:
            return sum(weights[node] for node in nodes) / max(total, 1)

        on_few = partial(self.without, few)
        return Problem(
            places,
            alone=lambda runs: simulation.weigh(list(map(self._rounding, runs)), few, _CHOOSING),
            without=on_few,
            confirm=on_few if len(few) == len(every) else partial(self.without, every),
            cost=lambda nodes: 1 + share(nodes) + len(nodes) / max(len(places), 1),
            affordable=lambda nodes: share(nodes) <= _FLOAT32_WEIGHTS,
            trials=most_trials,
            aims=aims,
        )

    def _rounding(self, nodes: Iterable[ir.Node]) -> Rounding:
        names = frozenset(node.outputs[0].name or "" for node in nodes)
        return Rounding(float16=names, saturates=self.saturates)


def weight_bytes(node: ir.Node) -> int:
    weights = (v for v in operands(node) if is_constant(v) and v.dtype == ir.DataType.FLOAT)
    return sum(byte_size(v) or 0 for v in weights if (element_count(v) or 0) > 1)
