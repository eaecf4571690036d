"""Lay out the latency plot: every timed inference as a dot, a row for each model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opcheck.cli.render.bench_wording import ms_text, role_text
from opcheck.core.bench.results import BenchRun

WIDTH = 1040
_LEFT, _RIGHT = 90, 24
_ROW = 76
_DOTS = 600


@dataclass(frozen=True)
class Series:
    name: str
    y: int
    dots: list[tuple[float, float]]
    median_x: float
    p95_x: float
    caption: str


@dataclass(frozen=True)
class Plot:
    series: list[Series]
    ticks: list[tuple[float, str]]
    clipped: int  # inferences slower than the axis reaches, drawn at its end
    height: int
    width: int = WIDTH


def plot(runs: Sequence[BenchRun]) -> Plot | None:
    timed = [(r, r.median_ms, r.p95_ms) for r in runs if r.median_ms and r.p95_ms]
    if not any(run.samples_ms[1:] for run, _, _ in timed):  # one dot is no spread
        return None
    x, ticks = time_axis(1.25 * max(p95 for _, _, p95 in timed))
    series = []
    for index, (run, median, p95) in enumerate(timed):
        y = index * _ROW + 46
        samples = run.samples_ms[:: max(1, math.ceil(len(run.samples_ms) / _DOTS))]
        # Down a row is time order, so a machine that drifted shows as a slant.
        dots = [(x(ms), round(y - 16 + 32 * n / len(samples), 1)) for n, ms in enumerate(samples)]
        caption = f"median {ms_text(median)}, p95 {ms_text(p95)}"
        series.append(Series(role_text(run), y, dots, x(median), x(p95), caption))
    clipped = sum(x(ms) == ticks[-1][0] for run, _, _ in timed for ms in run.samples_ms)
    return Plot(series, ticks, clipped, len(timed) * _ROW + 24)


def time_axis(most_ms: float) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """Where a time is drawn, and the ticks. It starts at zero, so that lengths compare."""
    step = _round_up(most_ms / 6)
    count = math.ceil(most_ms / step)

    def x(ms: float) -> float:
        return round(_LEFT + (WIDTH - _LEFT - _RIGHT) * min(ms / (step * count), 1), 1)

    return x, [(x(step * n), f"{step * n:g} ms") for n in range(count + 1)]


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= value)
