"""Run a model on its probes, to see what float16 cannot hold.

One session of ONNX Runtime gives every tensor's peak. Only an input that takes some tensor near
the end of the range, and further than those before it, is then followed node by node.
"""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from opcheck.core.graph.budget import check_run_size
from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.schemas import schema_of
from opcheck.core.graph.walk import bodies, dependencies
from opcheck.core.progress import Counted, Progress
from opcheck.core.quantize.float16.bounds import Bounds
from opcheck.core.quantize.float16.follower import Follower
from opcheck.core.quantize.float16.probes import Probe, Probes
from opcheck.core.quantize.float16.reading import Peak, Reading, raise_to
from opcheck.core.quantize.float16.screen import Screening, screening
from opcheck.core.quantize.float16.shadows import Seen
from opcheck.core.run.extract import cone
from opcheck.core.run.jobs import WORKERS
from opcheck.core.run.overflow import OVERFLOWS_FROM, Float16Device
from opcheck.core.run.runner import Runner, Subject

_STEPS = 4  # in each doubling of a peak; an input is followed if it reaches a new one


@dataclass(frozen=True)
class Gauge:
    runner: Runner
    probes: Probes
    device: Float16Device
    distrusted: Collection[str]
    progress: Progress
    is_plugin: Callable[[ir.Node], bool]  # to the target; an operator of another domain is one too

    def behind_plugins(self, graph: ir.Graph) -> list[ir.Node]:
        """The nodes that cannot run here: plug-ins, and all that follows from them."""
        found: dict[ir.Node, None] = {}
        for node in graph:
            is_foreign = node.domain and not node.domain.startswith("com.microsoft")
            is_plugin = self.is_plugin(node) or (is_foreign and schema_of(node) is None)
            if is_plugin or any(value.producer() in found for value in dependencies(node)):
                found[node] = None
        return list(found)

    def read(
        self, model: ir.Model, narrow: Collection[ir.Node], rounded: Collection[str] = ()
    ) -> Reading:
        """The `narrow` nodes have float16's range. Those named in `rounded` lose digits too.

        Raises RunFailed if the model does not run on the samples.
        """
        check_run_size(model)
        run, probes = _Gauging(self, model, narrow, rounded), self.probes
        if not any(value.producer() for value in run.ends):
            return run.reading
        usual, count = Seen(), probes.data.count
        with run.screening() as screen:
            for start in range(0, count, WORKERS):
                self.progress(Counted("Looking for float16 overflow", start, count))
                batch = [probes.usual(i) for i in range(start, min(start + WORKERS, count))]
                run.follow_the_largest(batch, seen := run.glance(screen, batch))
                usual = seen[0] or usual
            for probe in (*probes.ends, *probes.further()):
                run.follow_the_largest([probe], run.glance(screen, [probe]))
            for number, loud in enumerate(probes.loud()):
                (found,) = run.glance(screen, [loud])
                if found is None or (not number and probes.is_too_loud(usual.peaks, found.peaks)):
                    break
                run.follow_the_largest([loud], [found])
        return run.reading

    def errors_when_faint(
        self, model: ir.Model, nodes: Collection[ir.Node]
    ) -> dict[str, tuple[float, str]]:
        """By name, the error that each of these nodes causes in float16, and on what inputs."""
        names, found = {node.name or "" for node in nodes}, dict[str, tuple[float, str]]()
        run = _Gauging(self, model, nodes, names)
        for probe in self.probes.faint() if any(v.producer() for v in run.ends) else ():
            for name, error in (run.follow([probe])[0] or Seen()).errors.items():
                found[name] = max(found.get(name, (0.0, "")), (error, probe.where))
        return found


class _Gauging:
    """One model on its way through the probes."""

    def __init__(
        self, gauge: Gauge, model: ir.Model, narrow: Collection[ir.Node], rounded: Collection[str]
    ) -> None:
        self._gauge, self._model, self._narrow, self._rounded = gauge, model, narrow, rounded
        self._bounds, self._records = Bounds(), dict[tuple[int, str], int]()
        self.ends = _runnable_ends(model.graph, gauge.behind_plugins(model.graph))
        self.reading = Reading()

    def screening(self) -> AbstractContextManager[Screening | None]:
        """None if the model must be walked: the tensors of a body can be no outputs."""
        gauge, part = self._gauge, cone(self.ends, lambda _: False)
        if gauge.distrusted or any(map(bodies, part.nodes)):
            return nullcontext()
        wanted = set(gauge.probes.witnesses)
        return screening(gauge.runner, self._model, part, wanted, gauge.device.wide_sums)

    def glance(self, screen: Screening | None, probes: Sequence[Probe]) -> list[Seen | None]:
        """The peaks and sums alone. None for an optional probe on which the model does not run."""
        if screen is None:
            return self._follower.follow(probes, ())
        pairs = zip(probes, screen.glance(probes), strict=True)
        return [seen or self._follower.follow([probe], ())[0] for probe, seen in pairs]

    def follow(self, probes: Sequence[Probe]) -> list[Seen | None]:
        return self._follower.follow(probes, self._narrow, self._rounded) if probes else []

    def follow_the_largest(self, probes: Sequence[Probe], glanced: Sequence[Seen | None]) -> None:
        """Rounding harms small values too, so with it every probe is followed."""
        pairs = zip(probes, glanced, strict=True)
        chosen = [p for p, seen in pairs if seen and (self._rounded or self._is_record(p, seen))]
        for probe, seen in zip(chosen, self.follow(chosen), strict=True):
            if seen is None:
                continue
            self._add(probe, seen)
            raise_to(self.reading.risks, seen.errors.items())
            if seen.errors and probe.is_evidence:
                (real,) = (
                    self.follow([replace(probe, headroom=1)]) if probe.headroom > 1 else [seen]
                )
                raise_to(self.reading.errors, (real or seen).errors.items())

    @cached_property
    def _follower(self) -> Follower:
        gauge = self._gauge
        subject = Subject(self._model, distrusted=gauge.distrusted)
        return Follower(gauge.runner, subject, self.ends, gauge.device)

    def _is_record(self, probe: Probe, seen: Seen) -> bool:
        found = False
        for kind, table in enumerate((seen.peaks, seen.sums)):
            for name, size in table.items():
                share = min(size * probe.headroom / OVERFLOWS_FROM, sys.float_info.max)
                step = int(_STEPS * math.log2(share)) if share >= 1 else -1
                if step > self._records.get((kind, name), -1):
                    self._records[kind, name], found = step, True
        return found

    def _add(self, probe: Probe, seen: Seen) -> None:
        def peak(size: float, reach: float) -> Peak:
            return Peak(reach, size if probe.is_evidence else 0.0, probe.where)

        reading = self.reading
        for name, size in seen.peaks.items():
            value = self._follower.values[name]
            reach = size if is_constant(value) else size * probe.headroom
            if size < OVERFLOWS_FROM <= reach:
                reach = min(reach, max(size, self._bounds.peak(value)))
            reading.peaks[name] = reading.peak(name) | peak(size, reach)
        for name, size in seen.sums.items():
            reading.sums[name] = reading.sum(name) | peak(size, size * probe.headroom)


def _runnable_ends(graph: ir.Graph, behind: Sequence[ir.Node]) -> list[ir.Value]:
    """The outputs. For those that come from a plug-in, the tensors before it."""
    unknown = {value for node in behind for value in node.outputs}
    ends = dict.fromkeys((*graph.outputs, *(v for node in behind for v in dependencies(node))))
    return [value for value in ends if value not in unknown and value.name]
