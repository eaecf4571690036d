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
        self._noisy: dict[tuple[int, Precision | None], Run | None] = {}
        self.engine, self.run = run_somehow(runner, subject, feeds)

    def compare(self, outputs: Mapping[str, Any], precision: Precision) -> dict[str, Difference]:
        """Each output's difference. Noise is measured only where rounding is not enough."""
        differences = {}
        for name, expected in self.run.outputs.items():
            if name not in outputs:
                differences[name] = Difference(math.inf, 0.0, False, "the output is missing")
                continue
            floor = _floor(expected, precision)
            found = difference(outputs[name], expected, floor)
            noise = 0.0
            for trial in range(1 + _NUDGES):
                if not found.passed and (noisy := self._noisy_run(trial, precision)):
                    noise = max(noise, _drift(noisy.outputs[name], expected))
                    widened = Tolerance(floor.absolute + NOISE_MARGIN * noise, floor.relative)
                    found = difference(outputs[name], expected, widened)
            differences[name] = found
        return differences

    def runs_optimized(self) -> bool:
        return self._noisy_run(0, Precision()) is not None

    def _noisy_run(self, trial: int, precision: Precision) -> Run | None:
        """Trial 0 has the optimizer on. The later ones have their inputs disturbed."""
        key = trial, precision if trial else None
        if key not in self._noisy:
            engine, feeds = self.engine, self._feeds
            if trial:
                rng = np.random.default_rng(trial)
                feeds = {name: _nudge(data, precision, rng) for name, data in feeds.items()}
            elif engine is Engine.PLAIN:
                engine = Engine.OPTIMIZED
            self._noisy[key] = None
            if engine is not self.engine or any(feeds[n] is not self._feeds[n] for n in feeds):
                with contextlib.suppress(RunFailed):
                    self._noisy[key] = run_on(self._runner, self._subject, engine, feeds)
        return self._noisy[key]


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
