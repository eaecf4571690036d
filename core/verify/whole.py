"""The original's outputs on an input, and the comparison of other outputs with them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from opcheck.core.graph.walk import is_op, produced_by
from opcheck.core.run import jobs
from opcheck.core.run.arithmetic import Arithmetic, Disturbed, Precision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.float16 import InFloat16
from opcheck.core.run.runner import Runner, Subject, first_that_runs
from opcheck.core.run.runs import Engine, Feeds, Run
from opcheck.core.run.tensors import is_float
from opcheck.core.verify.compare import (
    MAX_TRIALS,
    Difference,
    Trial,
    difference,
    is_chaotic,
    last_digits,
    peak_of,
)

_OPTIMIZED_TRIAL = 3  # loading the model again is dear, and the first trials usually suffice
_TRIALS_AROUND_LOOPS = 3  # before any that walks each turn of a loop, node by node
_SAME_LEVEL = 0.99  # two steps of one grid differ by their roundings


class Reference:
    """Raises RunFailed if it is given no run, and no engine can make one."""

    def __init__(
        self,
        runner: Runner,
        subject: Subject,
        feeds: Feeds,
        ran: tuple[Engine, Run] | None = None,
        sample: int | None = None,
    ) -> None:
        self._runner, self._subject, self.feeds = runner, subject, feeds
        self.sample = sample  # its number, if it is one of the user's
        self.engine, self.run = ran or run_on_any_engine(runner, subject, feeds)
        self._disturbed: dict[tuple[str, int], Run | None] = {}

    def compare(
        self, outputs: Mapping[str, Any], precision: Precision, skipped: Collection[str] = ()
    ) -> dict[str, Difference]:
        missing = Difference(math.inf, 0.0, False, "the output is missing")
        return {
            name: self._difference(name, outputs[name], precision) if name in outputs else missing
            for name in self.run.outputs
            if name not in skipped
        }

    def drop_wrong_optimizer(self, precision: Precision, skipped: Collection[str] = ()) -> bool:
        """Stop trusting `optimized` if it was used and no rounding explains it. True if so."""
        if (used := vars(self).get("optimized")) is None:
            return False
        self.optimized = None
        found = self.compare(used.outputs, precision, skipped).values()
        if not any(each.passed is False for each in found):
            self.optimized = used
        return self.optimized is None

    def forget_trials(self) -> None:
        self._disturbed.clear()

    def reshaped(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs of a model with other edges, in the original's shapes and float types."""

        def fit(data: Any, like: Any) -> Any:
            if is_float(data) and is_float(like):
                data = data.astype(like.dtype, copy=False)
            arrays = isinstance(data, np.ndarray) and isinstance(like, np.ndarray)
            return data.reshape(like.shape) if arrays and data.size == like.size else data

        return {name: fit(data, self.run.outputs.get(name)) for name, data in outputs.items()}

    @cached_property
    def optimized(self) -> Run | None:
        """The original as its users run it, unless that fails or is known to be wrong."""
        with contextlib.suppress(RunFailed):
            if self.engine is Engine.PLAIN:
                return run_on(self._runner, self._subject, Engine.OPTIMIZED, self.feeds)
        return None

    def _difference(self, name: str, actual: Any, precision: Precision) -> Difference:
        expected, trials = self.run.outputs[name], self._trials(name, precision)
        found = difference(
            actual,
            expected,
            precision,
            trials,
            lambda: last_digits(expected, peak_of(expected), precision),
        )
        if found.passed is False and (
            self._flips_as_the_original(name, actual, precision)
            or (self.optimized and is_chaotic(actual, expected, self.optimized.outputs[name]))
        ):
            found = replace(found, passed=None)
        if found.passed is None and self.optimized is not None:
            # However unsteady a model is, it agrees with what it gives its users.
            as_used = difference(actual, self.optimized.outputs[name], precision)
            return as_used if as_used.passed else found
        return found

    def _flips_as_the_original(self, name: str, actual: Any, precision: Precision) -> bool:
        """Whether rounding alone moves a dequantized output as far, and in as many elements.

        One value at a tie changes levels all through the later layers, and which is chance.
        """
        output = next(v for v in self._subject.model.graph.outputs if v.name == name)
        expected = self.run.outputs[name]
        if not produced_by(output, "DequantizeLinear") or np.shape(actual) != expected.shape:
            return False
        runs = (run for (key, _), run in self._disturbed.items() if run and key == repr(precision))
        moves = (np.abs(run.outputs[name] - expected) for run in runs)
        errors = np.abs(actual - expected)
        count, most = np.count_nonzero(errors), errors.max() * _SAME_LEVEL
        return any(np.count_nonzero(moved) >= count and moved.max() >= most for moved in moves)

    def _trials(self, name: str, precision: Precision) -> Iterator[Trial]:
        failures = itertools.count(1)
        makers = {value.name: value.producer() for value in self._subject.model.graph.outputs}
        op = maker.op_type if (maker := makers.get(name)) else ""
        # This needs no run, and often explains a saturated output.
        if (cheap := Disturbed(precision, 0).last_step(op, self.run.outputs[name])) is not None:
            yield Trial(cheap)
        if precision.is_float16 and self._in_float16 is not None:
            yield Trial(self._in_float16.outputs[name])
        has_loops = any(is_op(node, "Loop", "Scan") for node in self._subject.model.graph)
        for number in range(_TRIALS_AROUND_LOOPS * has_loops):
            quick = Disturbed(precision, number, spares_loops=True)
            if (run := self._once(quick, -1 - number)) is not None:
                yield Trial(run.outputs[name], quick.gain, is_extra=True)
        for number in range(MAX_TRIALS):
            if number == _OPTIMIZED_TRIAL and self.optimized is not None:
                yield Trial(self.optimized.outputs[name])
            arithmetic = Disturbed(precision, number)
            if (run := self._once(arithmetic, number)) is not None:
                yield Trial(run.outputs[name], arithmetic.gain)
            elif next(failures) > _OPTIMIZED_TRIAL + number // 2:
                return

    def _once(self, arithmetic: Disturbed, number: int) -> Run | None:
        if (key := (repr(arithmetic.precision), number)) not in self._disturbed:
            self._disturbed[key] = self._run_in(arithmetic)
        return self._disturbed[key]

    @cached_property
    def _in_float16(self) -> Run | None:
        """A float16 device's very roundings are the best yardstick for it."""
        return self._run_in(InFloat16())

    def _run_in(self, arithmetic: Arithmetic) -> Run | None:
        path = self._runner.runnable(self._subject, Engine.MIXED)
        with contextlib.suppress(RunFailed):
            return self._runner.child.call(jobs.run_in, arithmetic, path, self.feeds)
        return None


def run_on(runner: Runner, subject: Subject, engine: Engine, feeds: Feeds) -> Run:
    return runner.child.call(jobs.run, runner.runnable(subject, engine), engine, feeds)


def run_each(
    runner: Runner,
    subject: Subject,
    engine: Engine,
    inputs: Sequence[Feeds],
    until: Callable[[Run], bool] | None = None,
) -> list[Run | RunFailed]:
    path = runner.runnable(subject, engine)
    try:
        return runner.child.call(jobs.run_each, path, engine, inputs, until)
    except RunFailed as failure:  # it did not load, or one of the inputs crashed the runtime
        if len(inputs) == 1 or not failure.crashed:
            return [failure] * len(inputs)
    return [run for feeds in inputs for run in run_each(runner, subject, engine, [feeds])]


def run_on_any_engine(runner: Runner, subject: Subject, feeds: Feeds) -> tuple[Engine, Run]:
    def attempt(engine: Engine) -> tuple[Engine, Run]:
        return engine, run_on(runner, subject, engine, feeds)

    return first_that_runs(partial(attempt, engine) for engine in subject.engines)
