"""Run a model node by node, measuring its tensors or rounding them as a device would.

The functions are jobs for the child process, which keeps a simulator between them.
"""

import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opcheck.core.passes.quantized import Grid
from opcheck.core.quantize.statistics import Statistics, Windows
from opcheck.core.quantize.weights import Weights, grid_for
from opcheck.core.run.arithmetic import Arithmetic, Call
from opcheck.core.run.float16 import InFloat16
from opcheck.core.run.jobs import open_walker, release_held, side_by_side
from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import Array, is_float

if TYPE_CHECKING:
    from opcheck.core.run.walk import Step

_HELD_WEIGHTS = 2**28  # bytes; more stay on disk between their uses


class Observed(Enum):
    """What a survey records of each tensor."""

    CHANNELS = auto()  # the range of each channel
    HISTOGRAMS = auto()
    WINDOWS = auto()  # histograms, and how the values under each filter go together


@dataclass(frozen=True)
class Rounding:
    """What is computed in a narrow type. A node goes by the name of its first output."""

    grids: Mapping[str, Grid] = field(default_factory=dict)  # of tensors in INT8
    weights: Mapping[str, Weights] = field(default_factory=dict)  # of nodes
    float16: frozenset[str] = frozenset()  # nodes
    saturates: bool = False  # in those, what is too large becomes the largest number

    def touches(self, names: Iterable[str]) -> bool:
        return any(n in self.grids or n in self.weights or n in self.float16 for n in names)


@dataclass
class Survey:
    tensors: dict[str, Statistics] = field(default_factory=dict)
    windows: dict[str, Windows] = field(default_factory=dict)  # by node


def observe(path: Path, samples: Mapping[int, Feeds], detail: Observed) -> None:
    """Add these samples' tensors to the survey."""
    side_by_side(functools.partial(_simulator(path).observe, detail), samples.items())


def take_survey(path: Path) -> Survey:
    simulator = _simulator(path)
    survey, simulator.survey = simulator.survey, Survey()
    return survey


def run(path: Path, samples: Sequence[Feeds], roundings: Sequence[Rounding]) -> list[list[Feeds]]:
    """The outputs, by sample and rounding."""
    return side_by_side(functools.partial(_simulator(path).run, roundings), zip(samples))


def release() -> None:
    _simulator.cache_clear()
    release_held()


class Simulator:
    def __init__(self, path: Path) -> None:
        self._walker = open_walker(path)
        self._steps = self._walker.steps()
        small = sum(file.stat().st_size for file in path.parent.glob("*.data")) <= _HELD_WEIGHTS
        self._weights = self._walker.weights() if small else {}
        self._codes: dict[str, tuple[Array, Array, Array | None]] = {}
        self._lock = threading.Lock()
        self.survey = Survey()

    def observe(self, detail: Observed, index: int, feeds: Feeds) -> None:
        values, by_channel = self._weights | feeds, detail is Observed.CHANNELS
        self._note(feeds, values, index, by_channel)
        for step in self._steps:
            if detail is Observed.WINDOWS and step.op == "Conv" and step.reads[1] in values:
                x, weight = values.get(step.reads[0]), values[step.reads[1]]
                gaps = next((a.ints for a in step.node.attribute if a.name == "dilations"), (1, 1))
                if found := Windows.of(np.asarray(x), np.shape(weight), gaps, index):
                    self._add(self.survey.windows, step.writes[0], found)
            self._walker.advance(step, values, set(), None)
            self._note(step.writes, values, index, by_channel)

    def run(self, roundings: Sequence[Rounding], feeds: Feeds) -> list[Feeds]:
        """Each rounded run branches off the plain one at the first node that it changes."""
        values = self._weights | feeds
        results: dict[int, Feeds] = {}
        waiting, position = dict(enumerate(roundings)), 0
        while waiting and position < len(self._steps):
            step = self._steps[position]
            names = [*step.writes, *(feeds if position == 0 else ())]
            for number in [n for n, rounding in waiting.items() if rounding.touches(names)]:
                rounding, branch = waiting.pop(number), dict(values)
                self._round(feeds if position == 0 else (), branch, rounding)
                results[number] = self._walker.outputs(self._finish(branch, position, rounding))
            self._walker.advance(step, values, set(), None)
            position += 1
        return [results.get(n) or self._walker.outputs(values) for n in range(len(roundings))]

    def _finish(self, values: Feeds, position: int, rounding: Rounding) -> Feeds:
        in_float16 = InFloat16(rounding.saturates)
        for step in self._steps[position:]:
            narrow = in_float16 if step.writes[0] in rounding.float16 else None
            arithmetic = self._arithmetic(step, rounding) or narrow
            self._walker.advance(step, values, set(step.reads), arithmetic)
            self._round(step.writes, values, rounding)
        return values

    def _round(self, names: Iterable[str], values: Feeds, rounding: Rounding) -> None:
        for name in names:
            if name in rounding.grids and name in values:
                values[name] = rounding.grids[name].rounded(np.asarray(values[name]))

    def _arithmetic(self, step: "Step", rounding: Rounding) -> Arithmetic | None:
        name = step.writes[0]
        if (how := rounding.weights.get(name)) is None:
            return None

        def with_int8_weights(call: Call) -> list[Any]:
            inputs = list(call.inputs)
            weight = np.asarray(inputs[how.position])
            if how.axis is None:
                inputs[how.position] = grid_for(weight).rounded(weight)
                return call.kernel(inputs)
            if name not in self._codes:
                codes, scales = how.codes(weight)
                self._codes[name] = codes, scales, how.bias_shift(weight, codes * scales)
            codes, scales, shift = self._codes[name]
            inputs[how.position] = (codes * scales).astype(weight.dtype, copy=False)
            if how.dynamic:
                inputs[0] = grid_for(inputs[0]).rounded(inputs[0])
            results = call.kernel(inputs)
            return (
                results
                if shift is None
                else [results[0] + shift.astype(weight.dtype)[:, None, None]]
            )

        return with_int8_weights

    def _note(self, names: Iterable[str], values: Feeds, turn: int, by_channel: bool) -> None:
        for name in names:
            if is_float(data := values.get(name)) and data.size:
                self._add(self.survey.tensors, name, Statistics(data, turn, by_channel))

    def _add(self, table: dict[str, Any], name: str, found: Statistics | Windows) -> None:
        with self._lock:
            if table.setdefault(name, found) is not found:
                table[name].add(found)


_simulator = functools.lru_cache(2)(Simulator)
