"""A quick look at one run: each tensor's peak, and no less than the sum inside each node."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.quantize.float16.probes import Probe
from opcheck.core.quantize.float16.shadows import MAY_CANCEL, Seen
from opcheck.core.run.extract import Cone
from opcheck.core.run.overflow import MEANS, OVERFLOWS_FROM
from opcheck.core.run.peaks import Watch, is_measurable, tensors_that_can_grow, watch_peaks
from opcheck.core.run.runner import Runner

_MAY_BE_WIDE = (*MEANS, "AveragePool", "Conv", "MatMul", "ReduceLogSum", "ReduceLogSumExp")


@dataclass(frozen=True)
class Screening:
    watch: Watch
    summing: Sequence[ir.Node]

    def glance(self, probes: Sequence[Probe]) -> list[Seen | None]:
        """None where ONNX Runtime does not run the model."""
        found = list[Seen | None]()
        for probe, run in zip(probes, self.watch.read([p.feeds for p in probes]), strict=True):
            if run is None:
                found.append(None)
                continue
            peaks = dict(zip(self.watch.peaks, run.tolist(), strict=False))
            counts = dict(zip(self.watch.counts, run[len(peaks) :].tolist(), strict=True))
            nodes = (n for n in self.summing if probe.counts_sums or n.op_type not in _MAY_BE_WIDE)
            sums = {node.name or "": _inner_sum(node, peaks, counts) for node in nodes}
            found.append(Seen({value.name or "": size for value, size in peaks.items()}, sums))
        return found


@contextmanager
def screening(
    runner: Runner, model: ir.Model, part: Cone, wanted: Collection[str], wide_sums: bool
) -> Iterator[Screening]:
    """`wanted` names tensors whose peaks are needed even if they cannot overflow."""
    ops = ("ReduceL2", *(() if wide_sums else _MAY_BE_WIDE))
    nodes = [node for node in part.nodes if is_measurable(node.outputs[0])]
    summing = [node for node in nodes if is_op(node, *ops) or node.op_type.startswith("Skip")]
    values = [v for v in (*part.leaves, *(v for n in part.nodes for v in n.outputs)) if v.name]
    others = [value for value in values if value.name in wanted]
    others += (value for node in summing for value in operands(node)[:2])
    peaks = dict.fromkeys((*tensors_that_can_grow(values), *filter(is_measurable, others)))
    means = (node for node in summing if is_op(node, *MEANS))
    counts = dict.fromkeys(v for node in means for v in (operands(node)[0], node.outputs[0]))
    with watch_peaks(runner, model, list(peaks), list(counts)) as watch:
        yield Screening(watch, summing)


def _inner_sum(
    node: ir.Node, peaks: Mapping[ir.Value, float], counts: Mapping[ir.Value, float]
) -> float:
    x, y = operands(node)[0], node.outputs[0]
    if is_op(node, "ReduceL2"):
        return peaks[y] * peaks[y]
    if is_op(node, *MEANS):
        return peaks[y] * counts[x] / max(counts[y], 1) if counts[x] else 0.0
    if is_op(node, "AveragePool"):
        return peaks[y] * int(math.prod(attribute(node, "kernel_shape")))
    if is_op(node, "ReduceLogSum", "ReduceLogSumExp"):
        return math.exp(min(peaks[y], 80))
    if is_op(node, "Conv", "MatMul"):  # only a walk shows its partial sums
        size = peaks.get(x, 0.0) / MAY_CANCEL
        return size * OVERFLOWS_FROM if size >= 1 else 0.0
    return sum(peaks.get(value, 0.0) for value in operands(node)[:2])
