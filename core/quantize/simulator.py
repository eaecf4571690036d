"""Jobs for the child process that measure a model's tensors, or round them to float16."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opcheck.core.passes.quantized import Grid
from opcheck.core.quantize.statistics import Filter, Statistics, Survey, Windows
from opcheck.core.quantize.weights import Weights
from opcheck.core.run.float16 import InFloat16
from opcheck.core.run.jobs import held_model, open_walker, release_held, side_by_side
from opcheck.core.run.runs import Engine, Feeds

_HELD_WEIGHTS = 2**28  # bytes; more stay on disk between their uses
_surveys: dict[Path, Survey] = defaultdict(Survey)


@dataclass(frozen=True)
class Rounding:
    """What is computed in a narrow type. A node goes by the name of its first output."""

    grids: Mapping[str, Grid] = field(default_factory=dict)  # of tensors in INT8
    weights: Mapping[str, Weights] = field(default_factory=dict)  # of nodes
    float16: frozenset[str] = frozenset()  # nodes
    saturates: bool = False  # in those, what is too large becomes the largest number


@dataclass(frozen=True)
class TappedCopy:
    """A model whose outputs tell of another's tensors."""

    path: Path
    taps: Mapping[str, Mapping[str, str]]  # by tensor and kind, as `Statistics.of` takes them
    filters: Mapping[str, Filter]  # by node


def observe(
    copy: TappedCopy, engine: Engine, samples: Mapping[int, Feeds], with_windows: Collection[int]
) -> None:
    """Add these samples to the copy's survey."""
    model = held_model(copy.path, engine)

    def of_one(turn: int, feeds: Feeds) -> Survey:
        outputs, found = model(feeds), Survey()
        for name, kinds in copy.taps.items():
            if seen := Statistics.of({kind: outputs[output] for kind, output in kinds.items()}):
                found.tensors[name] = seen
        for node, (source, kernel, gaps) in copy.filters.items() if turn in with_windows else ():
            if windows := Windows.of(outputs[source], kernel, gaps, turn):
                found.windows[node] = windows
        return found

    for each in side_by_side(of_one, samples.items()):  # in order, since sums round
        _surveys[copy.path].add(each)


def take_survey(path: Path) -> Survey:
    release_held()
    return _surveys.pop(path, Survey())


def in_float16(
    path: Path, samples: Sequence[Feeds], sets: Sequence[Collection[str]], saturates: bool
) -> list[list[Feeds]]:
    """The outputs for each sample, with each set of nodes in float16."""
    return side_by_side(functools.partial(_walk(path).run, sets, saturates), zip(samples))


def release() -> None:
    _walk.cache_clear()
    release_held()


class _Float16Walk:
    """It goes node by node, since ONNX Runtime would compute most float16 nodes in float32."""

    def __init__(self, path: Path) -> None:
        self._walker = open_walker(path)
        self._steps = self._walker.steps()
        small = sum(file.stat().st_size for file in path.parent.glob("*.data")) <= _HELD_WEIGHTS
        self._weights = self._walker.weights() if small else {}

    def run(self, sets: Sequence[Collection[str]], saturates: bool, feeds: Feeds) -> list[Feeds]:
        """Each rounded run branches off the plain one at the first node that it changes."""
        values, waiting = self._weights | feeds, dict(enumerate(sets))
        results: dict[int, Feeds] = {}
        for position, step in enumerate(self._steps):
            for number in [n for n, nodes in waiting.items() if step.writes[0] in nodes]:
                nodes, branch, arithmetic = waiting.pop(number), dict(values), InFloat16(saturates)
                for later in self._steps[position:]:
                    narrow = arithmetic if later.writes[0] in nodes else None
                    self._walker.advance(later, branch, set(later.reads), narrow)
                results[number] = self._walker.outputs(branch)
            if not waiting:
                break
            self._walker.advance(step, values, set(), None)
        return [results.get(n) or self._walker.outputs(values) for n in range(len(sets))]


_walk = functools.lru_cache(2)(_Float16Walk)
