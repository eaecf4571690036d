"""Hand a model to `shadows`, and give its answers the model's own names again."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.graph.walk import all_graphs
from opcheck.core.quantize.float16 import shadows
from opcheck.core.quantize.float16.probes import Probe
from opcheck.core.quantize.float16.reading import raise_to
from opcheck.core.quantize.float16.shadows import Seen, ShadowSetting
from opcheck.core.run.child import RunFailed
from opcheck.core.run.extract import cone, extract
from opcheck.core.run.overflow import Float16Device
from opcheck.core.run.runner import Runner, Subject, fit_feeds_to


class Follower:
    """Runs a model node by node, up to the tensors `ends`, of which some must be computed."""

    def __init__(
        self, runner: Runner, subject: Subject, ends: Sequence[ir.Value], device: Float16Device
    ) -> None:
        graphs, part = list(all_graphs(subject.model.graph)), cone(ends, lambda _: False)
        values = [v for g in graphs for v in (*g.initializers.values(), *g.inputs)]
        values += [value for graph in graphs for node in graph for value in node.outputs]
        keys = {value: f"#{i}" for i, value in enumerate(values) if value.name}  # bodies share none
        inputs = {value: value.name or "" for value in part.leaves}
        keys |= inputs
        outputs = {keys[value]: value for value in ends if value.producer()}
        self._copy = extract(subject.model, part, inputs, outputs, subject.distrusted, keys)
        self._runner, self._path, self._device = runner, runner.scratch.write(self._copy), device
        self._names = {key: value.name or "" for value, key in keys.items()}
        self._nodes = {keys[n.outputs[0]]: n for g in graphs for n in g if n.outputs[0] in keys}
        self._ends = frozenset(keys[v] for v in (*ends, *(v for g in graphs for v in g.outputs)))
        self.values = {value.name or "": value for value in keys}

    def follow(
        self, probes: Sequence[Probe], narrow: Collection[ir.Node], rounded: Collection[str] = ()
    ) -> list[Seen | None]:
        """None for an optional probe on which the model does not run. Else it raises RunFailed."""
        narrow_keys = frozenset(key for key, node in self._nodes.items() if node in narrow)
        rounded_keys = frozenset(key for key, node in self._nodes.items() if node.name in rounded)

        def setting(probe: Probe) -> ShadowSetting:
            device = self._device if probe.counts_sums else replace(self._device, wide_sums=True)
            return ShadowSetting(device, narrow_keys, rounded_keys, self._ends, probe.headroom)

        runs = [(fit_feeds_to(probe.feeds, self._copy), setting(probe)) for probe in probes]
        try:
            return list(map(self._named, self._runner.child.call(shadows.read, self._path, runs)))
        except RunFailed:
            if len(probes) > 1:
                return [self.follow([probe], narrow, rounded)[0] for probe in probes]
            if probes[0].is_optional:
                return [None]
            raise

    def _named(self, seen: Seen) -> Seen:
        found, names, nodes = Seen(), self._names, self._nodes
        raise_to(found.peaks, ((names[k], size) for k, size in seen.peaks.items() if k in names))
        for table, by_key in ((found.sums, seen.sums), (found.errors, seen.errors)):
            raise_to(table, ((nodes[k].name or "", n) for k, n in by_key.items() if k in nodes))
        return found
