"""Compare a whole model's outputs with the original's, against the original's own noise."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opcheck.core.verify import jobs
from opcheck.core.verify.child import RunFailed
from opcheck.core.verify.compare import (
    FLOAT32_EPS,
    Difference,
    Tolerance,
    difference,
    epsilon,
    is_float,
    rounding_share,
    tensors_in,
    typical_size,
)
from opcheck.core.verify.runner import Runner, Subject, first_that_runs
from opcheck.core.verify.runs import Engine, Feeds, Run

# A few noisy runs underestimate the worst case.
NOISE_MARGIN = 4
_NUDGES = 3
_LAYERS_OF_ROUNDING = 16  # errors of many layers add up like those of so many summed terms


@dataclass(frozen=True)
class Precision:
    """What the other model, or the device that ran it, is allowed."""

    eps: float = 0.0  # of the coarsest type that it computes in, if not the outputs' own
    bound: float = 0.0  # the largest stated bound among its approximate fixes


class Reference:
    """The original's outputs on one input. Raises RunFailed if no engine can give them."""

    def __init__(self, runner: Runner, subject: Subject, feeds: Feeds) -> None:
        self._runner, self._subject, self._feeds = runner, subject, feeds
        self._noise: dict[Precision, dict[str, float]] = {}
        self.engine, self.run = run_somehow(runner, subject, feeds)

    def compare(self, outputs: Mapping[str, Any], precision: Precision) -> dict[str, Difference]:
        """Each output's difference. The noise is measured only if rounding does not explain it."""
        differences = {}
        for name, expected in self.run.outputs.items():
            if name not in outputs:
                differences[name] = Difference(math.inf, 0.0, False, "the output is missing")
                continue
            floor = _floor(expected, precision)
            found = difference(outputs[name], expected, floor)
            if not found.passed:
                noise = NOISE_MARGIN * self.noise(precision)[name]
                widened = Tolerance(floor.absolute + noise, floor.relative)
                found = difference(outputs[name], expected, widened)
            differences[name] = found
        return differences

    def noise(self, precision: Precision) -> dict[str, float]:
        """How far the original moves when its optimizer is on, or its inputs are rounded."""
        if precision not in self._noise:
            runs = self._noisy_runs(precision)
            self._noise[precision] = {
                name: max((_drift(run.outputs[name], expected) for run in runs), default=0.0)
                for name, expected in self.run.outputs.items()
            }
        return self._noise[precision]

    def runs_optimized(self) -> bool:
        return bool(self._optimized())

    def _optimized(self) -> list[Run]:
        if self.engine is Engine.PLAIN:
            with contextlib.suppress(RunFailed):
                return [run_on(self._runner, self._subject, Engine.OPTIMIZED, self._feeds)]
        return []

    def _noisy_runs(self, precision: Precision) -> list[Run]:
        runs = self._optimized()
        rng = np.random.default_rng(0)
        nudged = [
            {name: _nudge(data, precision, rng) for name, data in self._feeds.items()}
            for _ in range(_NUDGES)
        ]
        if any(nudged[0][name] is not data for name, data in self._feeds.items()):
            path = self._runner.runnable(self._subject, self.engine)
            with contextlib.suppress(RunFailed):
                runs += self._runner.child.call(jobs.run_each, path, self.engine, nudged)
        return runs


def run_on(runner: Runner, subject: Subject, engine: Engine, feeds: Feeds) -> Run:
    return runner.child.call(jobs.run, runner.runnable(subject, engine), engine, feeds)


def run_somehow(runner: Runner, subject: Subject, feeds: Feeds) -> tuple[Engine, Run]:
    def attempt(engine: Engine) -> tuple[Engine, Run]:
        return engine, run_on(runner, subject, engine, feeds)

    return first_that_runs(partial(attempt, engine) for engine in subject.engines)


def _floor(expected: Any, precision: Precision) -> Tolerance:
    types = [tensor.dtype for tensor in tensors_in(expected) if is_float(tensor)]
    if not types:
        return Tolerance()
    share = rounding_share(max(precision.eps, *map(epsilon, types)), _LAYERS_OF_ROUNDING)
    size = typical_size(expected)
    stated = NOISE_MARGIN * precision.bound
    return Tolerance(share * size + stated * max(size, 1.0), share + stated)


def _drift(noisy: Any, expected: Any) -> float:
    """A run that changes a shape, or makes a NaN, says nothing about the size of the noise."""
    error = difference(noisy, expected, Tolerance(math.inf)).error
    return error if math.isfinite(error) else 0.0


def _nudge(data: Any, precision: Precision, rng: np.random.Generator) -> Any:
    # Scalars and short vectors are settings, such as a scale or a speed, and can decide shapes.
    if not isinstance(data, np.ndarray) or not is_float(data) or (data.ndim < 2 and data.size < 8):
        return data
    eps = max(epsilon(data.dtype), precision.eps)
    step = max(eps * (4 if eps <= FLOAT32_EPS else 1), precision.bound)
    return (data.astype(np.float64) * (1 + step * rng.uniform(-1, 1, data.shape))).astype(
        data.dtype
    )
