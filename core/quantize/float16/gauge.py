"""Run a model to see how large its tensors become."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.budget import check_run_size
from opcheck.core.graph.schemas import schema_of
from opcheck.core.graph.walk import all_graphs, dependencies
from opcheck.core.loss.dataset import Dataset
from opcheck.core.progress import Counted, Progress
from opcheck.core.quantize.float16 import shadows
from opcheck.core.quantize.float16.fragile import is_mean_of_free_axis
from opcheck.core.quantize.float16.shadows import Reading, Setting, raise_to
from opcheck.core.run.extract import cone, extract
from opcheck.core.run.jobs import WORKERS
from opcheck.core.run.overflow import Float16Device
from opcheck.core.run.runner import Runner, fitted
from opcheck.core.shapes.bind import shape_ranges


@dataclass(frozen=True)
class Gauge:
    """Streams every sample through a model, to see what float16 cannot hold."""

    runner: Runner
    data: Dataset
    device: Float16Device
    distrusted: Collection[str]
    progress: Progress

    def read(
        self, model: ir.Model, narrow: Collection[ir.Node], rounded: Collection[str] = ()
    ) -> Reading:
        """By the names of tensors and nodes. Raises RunFailed if the model does not run.

        Generated inputs are unlike real ones, so an error counts only if each of them shows it.
        """
        check_run_size(model)
        graphs, ends = list(all_graphs(model.graph)), _runnable_ends(model.graph)
        values = [v for g in graphs for v in (*g.initializers.values(), *g.inputs)]
        values += [value for graph in graphs for node in graph for value in node.outputs]
        part = cone(ends, lambda _: False)
        keys = {value: f"#{i}" for i, value in enumerate(values) if value.name}
        keys |= {value: value.name or "" for value in part.leaves}
        inputs = {value: keys[value] for value in part.leaves}
        outputs = {keys[value]: value for value in ends if value.producer()}
        if not outputs:
            return Reading()
        copy = extract(model, part, inputs, outputs, self.distrusted, keys)
        nodes = {keys[n.outputs[0]]: n for g in graphs for n in g if n.outputs[0] in keys}
        setting = Setting(
            self.device,
            frozenset(key for key, node in nodes.items() if node in narrow),
            frozenset(key for key, node in nodes.items() if node.name in rounded),
            frozenset(keys[v] for v in (*ends, *(v for g in graphs for v in g.outputs))),
            frozenset(key for key, node in nodes.items() if is_mean_of_free_axis(node)),
            {
                name: top
                for name, (least, top) in shape_ranges(self.data.model).items()
                if top != least
            },
        )
        total, path, start = Reading(), self.runner.scratch.write(copy), 0
        while start < self.data.count:
            self.progress(Counted("Looking for float16 overflow", start, self.data.count))
            stop = min(start + (WORKERS if self.data.samples else 1), self.data.count)
            batch = [fitted(self.data.feeds(index), copy) for index in range(start, stop)]
            for each in self.runner.child.call(shadows.read, path, batch, setting):
                common = each.errors.keys() & (total.errors if start else each.errors)
                total.add(each)
                if not self.data.samples:
                    total.errors = {key: total.errors[key] for key in common}
            start = stop if self.data.samples or total.errors or not narrow else self.data.count
        found, names = Reading(), {key: value.name or "" for value, key in keys.items()}
        raise_to(found.peaks, ((names[k], size) for k, size in total.peaks.items() if k in names))
        for table, by_key in ((found.sums, total.sums), (found.errors, total.errors)):
            raise_to(table, ((nodes[k].name or "", n) for k, n in by_key.items() if k in nodes))
        return found


def _runnable_ends(graph: ir.Graph) -> list[ir.Value]:
    """The outputs. For those that come from a plug-in, the tensors before it."""
    unknown: set[ir.Value] = set()
    ends = dict.fromkeys(graph.outputs)
    for node in graph:
        is_plugin = (
            schema_of(node) is None and node.domain and not node.domain.startswith("com.microsoft")
        )
        if is_plugin or not unknown.isdisjoint(dependencies(node)):
            unknown.update(node.outputs)
            ends |= dict.fromkeys(dependencies(node))
    return [value for value in ends if value not in unknown and value.name]
