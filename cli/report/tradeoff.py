"""Lay out time against accuracy, in a panel for each kind of hardware."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from opcheck.cli.render.accuracy import kept_share
from opcheck.cli.report.latency import WIDTH, time_axis
from opcheck.targets.comparing import Deployment

_TOP, _BOTTOM = 24, 204


@dataclass(frozen=True)
class Point:
    label: str
    x: float
    y: float
    spread: tuple[float, float]  # of an estimate


@dataclass(frozen=True)
class Panel:
    hardware: str
    points: list[Point]
    ticks: list[tuple[float, str]]
    levels: list[tuple[float, str]]
    width: int = WIDTH
    height: int = _BOTTOM + 30


def panels(rows: Sequence[Deployment]) -> list[Panel]:
    """A plot for each kind of hardware that has several timed rows to compare."""
    kinds = Counter(row.hardware for row in rows if row.ms)
    several = (kind for kind, count in kinds.items() if count > 1)
    return [_panel(kind, [r for r in rows if r.ms and r.hardware == kind]) for kind in several]


def _panel(hardware: str, rows: Sequence[Deployment]) -> Panel:
    spreads = [row.range_ms or (row.ms or 0, row.ms or 0) for row in rows]
    x, ticks = time_axis(max(high for _, high in spreads))
    least = min(0.96, *(kept_share(row.accuracy) for row in rows))

    def y(kept: float) -> float:
        return round(_TOP + (_BOTTOM - _TOP) * (1 - kept) / (1 - least), 1)

    points = [
        Point(
            f"{row.target} {row.precision}",
            x(row.ms or 0),
            y(kept_share(row.accuracy)),
            (x(low), x(high)),
        )
        for row, (low, high) in zip(rows, spreads, strict=True)
    ]
    levels = [(y(kept), f"{kept:.1%}") for kept in (1, (1 + least) / 2, least)]
    return Panel(hardware, points, ticks, levels)
