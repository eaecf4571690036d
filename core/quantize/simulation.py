"""Stream samples through a model's simulator in the child process."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.values import element_count
from opcheck.core.graph.work import total_macs
from opcheck.core.io.scratch import Scratch
from opcheck.core.io.stamp import fingerprint
from opcheck.core.loss.judge import Candidates, Judge
from opcheck.core.loss.limit import Losses
from opcheck.core.progress import Counted
from opcheck.core.quantize import simulator
from opcheck.core.quantize.simulator import Observed, Rounding, Survey
from opcheck.core.run.extract import cone, extract
from opcheck.core.run.jobs import WORKERS
from opcheck.core.run.runner import Runner, Subject, fitted
from opcheck.core.run.runs import Feeds

_SURVEYS = ContextVar[dict[Hashable, Survey] | None]("surveys", default=None)
_SEARCH_WORK = 1.5e12  # multiply-adds, with what moving a value and starting a node cost
_OUTPUT_BYTES = 2**27  # of all the roundings of one sample that are run together


@contextmanager
def sharing_surveys() -> Iterator[None]:
    """Within it, the patches that end in the same graph measure its ranges once."""
    token = _SURVEYS.set({})
    try:
        yield
    finally:
        _SURVEYS.reset(token)


class Simulation:
    """One model, on the judge's samples. Raises RunFailed if it does not run."""

    def __init__(self, judge: Judge, subject: Subject) -> None:
        self._judge, self._subject, self._model = judge, subject, subject.model

    def survey(self, indices: Sequence[int], step: str, detail: Observed) -> Survey:
        """What the model's tensors hold on these samples."""
        if (shared := _SURVEYS.get()) is None:
            return self._survey(indices, step, detail)
        shapes = tuple(str(value.shape) for value in self._model.graph.inputs)
        key = fingerprint(self._model), shapes, tuple(indices), self._judge.data.samples, detail
        if key not in shared:
            shared[key] = self._survey(indices, step, detail)
        return shared[key]

    def rounded(self, roundings: Sequence[Rounding]) -> Candidates:
        def run(samples: Sequence[Feeds]) -> list[list[Feeds]]:
            inputs = [fitted(feeds, self._model) for feeds in samples]
            return self._judge.runner.child.call(simulator.run, self._path, inputs, roundings)

        return Candidates(len(roundings), run)

    def weigh(
        self, roundings: Sequence[Rounding], indices: Sequence[int], step: str
    ) -> list[Losses]:
        most = max(_OUTPUT_BYTES // (self._judge.output_bytes + 1), 1)
        groups = (roundings[start : start + most] for start in range(0, len(roundings), most))
        return [each for g in groups for each in self._judge.weigh(self.rounded(g), indices, step)]

    def effort(self, work: float = 0.0) -> tuple[int, int]:
        """How many samples and trials a search gets. A small model can afford more of each.

        `work` is that of a run, for a model whose free sizes hide it.
        """
        graph = self._model.graph
        moved = sum(element_count(value) or 0 for node in graph for value in node.outputs)
        runs = _SEARCH_WORK / (max(total_macs(graph) + 100 * moved, work) + 2e6 * len(graph) + 1)
        samples = int(min(max(runs / 60, 2), 16))
        return samples, int(min(max(runs / samples, 36), 200))

    def _survey(self, indices: Sequence[int], step: str, detail: Observed) -> Survey:
        judge = self._judge
        for start in range(0, len(indices), WORKERS):
            judge.progress(Counted(step, start, len(indices)))
            some = indices[start : start + WORKERS]
            batch = {index: fitted(judge.data.feeds(index), self._model) for index in some}
            judge.runner.child.call(simulator.observe, self._path, batch, detail)
        return judge.runner.child.call(simulator.take_survey, self._path)

    @cached_property
    def _path(self) -> Path:
        """The tensors keep their names, and only the outputs are held to the end."""
        outputs = {value.name: value for value in self._model.graph.outputs}
        part = cone(list(outputs.values()), lambda _: False)
        made = (value for node in part.nodes for value in node.outputs if not is_constant(value))
        named = {value.name: value for value in (*outputs.values(), *made) if value.name}
        inputs = {value: value.name or "" for value in part.leaves}
        model = extract(self._model, part, inputs, named, self._subject.distrusted)
        while len(model.graph.outputs) > len(outputs):
            model.graph.outputs.pop()
        return Scratch(self._judge.runner.folder).write(model)


def release(runner: Runner) -> None:
    """Free the models that the child process holds."""
    runner.child.call(simulator.release)
