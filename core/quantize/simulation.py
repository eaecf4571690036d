"""Stream samples through instrumented copies of a model, in the child process."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.values import element_count
from opcheck.core.graph.work import total_macs
from opcheck.core.io.samples import spread_over
from opcheck.core.io.stamp import fingerprint
from opcheck.core.loss.judge import Candidates, Judge
from opcheck.core.loss.limit import Losses
from opcheck.core.progress import Counted
from opcheck.core.quantize import simulator
from opcheck.core.quantize.instrumented import TURN, Instrumented
from opcheck.core.quantize.simulator import Rounding
from opcheck.core.quantize.statistics import Observed, Survey
from opcheck.core.run import jobs
from opcheck.core.run.runner import Runner, Subject, first_that_runs, fit_feeds_to
from opcheck.core.run.runs import Engine, Feeds

T = TypeVar("T")
_SURVEYS = ContextVar[dict[Hashable, Survey] | None]("surveys", default=None)
_SEARCH_WORK = 8e11  # multiply-adds, with what moving a value and starting a node cost
_OUTPUT_BYTES = 2**27  # of all the roundings of one sample that are run together
_COUNTED, _FEWEST_COUNTED = 2**20, 2**13  # values of one tensor: in all, and in one sample
_SAMPLES_FOR_WINDOWS = 32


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
        self._engines = subject.engines

    def survey(
        self,
        indices: Sequence[int],
        step: str,
        detail: Observed,
        only: Collection[str] | None = None,
    ) -> Survey:
        """What the model's tensors, or `only` some, hold on these samples."""
        if (shared := _SURVEYS.get()) is None:
            return self._survey(indices, step, detail, only)
        shapes = tuple(str(value.shape) for value in self._model.graph.inputs)
        asked = tuple(indices), detail, None if only is None else frozenset(only)
        if (
            key := (fingerprint(self._model), shapes, self._judge.data.samples, asked)
        ) not in shared:
            shared[key] = self._survey(indices, step, detail, only)
        return shared[key]

    def rounded(self, rounding: Rounding) -> Candidates:
        copy, call = self._instrumented.rounded(rounding), self._judge.runner.child.call
        in_float16 = {copy.unrounded.get(name, name) for name in rounding.float16}

        def run(samples: Sequence[Feeds]) -> list[list[Feeds]]:
            inputs = [
                {
                    copy.unrounded.get(name, name): x
                    for name, x in fit_feeds_to(each, self._model).items()
                }
                for each in samples
            ]
            if in_float16 or self._holds_float16:
                saturates = rounding.saturates
                return call(simulator.in_float16, copy.path, inputs, [in_float16], saturates)
            runs = self._somehow(lambda engine: call(jobs.run_held, copy.path, engine, inputs))
            return [[outputs] for outputs in runs]

        return Candidates(1, run)

    def weigh(
        self, roundings: Sequence[Rounding], indices: Sequence[int], step: str
    ) -> list[Losses]:
        groups: Iterator[Candidates] = map(self.rounded, roundings)
        if not any(each.grids or each.weights for each in roundings):
            most = max(_OUTPUT_BYTES // (self._judge.output_bytes + 1), 1)
            starts = range(0, len(roundings), most)
            groups = (self._in_float16(roundings[start : start + most]) for start in starts)
        return [losses for each in groups for losses in self._judge.weigh(each, indices, step)]

    def effort(self, work: float = 0.0) -> tuple[int, int]:
        """How many samples and trials a search gets. A small model can afford more of each.

        `work` is that of a run, for a model whose free sizes hide it.
        """
        runs = _SEARCH_WORK / (max(self.work, work) + 2e6 * len(self._model.graph) + 1)
        samples = int(min(max(runs / 60, 2), 16))
        return samples, int(min(max(runs / samples, 36), 200))

    @property
    def work(self) -> int:
        """Of one run, in multiply-adds, as far as the sizes are fixed."""
        graph = self._model.graph
        moved = sum(element_count(value) or 0 for node in graph for value in node.outputs)
        return total_macs(graph) + 100 * moved

    def _in_float16(self, roundings: Sequence[Rounding]) -> Candidates:
        """Run together, they share the nodes ahead of the first that each rounds."""
        path, sets = self._instrumented.plain, [each.float16 for each in roundings]

        def run(samples: Sequence[Feeds]) -> list[list[Feeds]]:
            inputs, call = (
                [fit_feeds_to(x, self._model) for x in samples],
                self._judge.runner.child.call,
            )
            return call(simulator.in_float16, path, inputs, sets, roundings[0].saturates)

        return Candidates(len(roundings), run)

    def _survey(
        self, indices: Sequence[int], step: str, detail: Observed, only: Collection[str] | None
    ) -> Survey:
        judge, call = self._judge, self._judge.runner.child.call
        copy = self._instrumented.tapped(
            detail, only, max(_COUNTED // len(indices), _FEWEST_COUNTED)
        )
        if not copy.taps:
            return Survey()
        with_windows = set(spread_over(indices, _SAMPLES_FOR_WINDOWS))

        def observe(some: Sequence[int], engine: Engine) -> None:
            batch = {
                i: fit_feeds_to(judge.data.feeds(i), self._model) | {TURN: np.array([i], np.int64)}
                for i in some
            }
            call(simulator.observe, copy, engine, batch, with_windows)

        for start in range(0, len(indices), jobs.WORKERS):
            judge.progress(Counted(step, start, len(indices)))
            self._somehow(partial(observe, indices[start : start + jobs.WORKERS]))
        return call(simulator.take_survey, copy.path)

    def _somehow(self, job: Callable[[Engine], T]) -> T:
        """In one session if the runtime can, else node by node from then on."""

        def on(engine: Engine) -> T:
            result = job(engine)
            self._engines = self._engines[self._engines.index(engine) :]
            return result

        return first_that_runs(partial(on, engine) for engine in self._engines)

    @cached_property
    def _holds_float16(self) -> bool:
        results = (value for node in self._model.graph for value in node.outputs)
        return any(value.dtype == ir.DataType.FLOAT16 for value in results)

    @cached_property
    def _instrumented(self) -> Instrumented:
        return Instrumented(self._subject, self._judge.runner.folder)


def release(runner: Runner) -> None:
    """Free the models that the child process holds."""
    runner.child.call(simulator.release)
