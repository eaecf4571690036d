"""The table of `compare`. Times from different hardware stand apart, and nothing is ranked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from opcheck.cli.render.accuracy import kept_share, worst_words
from opcheck.cli.render.bench_wording import ms_text
from opcheck.cli.render.console import Output, Part
from opcheck.cli.render.screen import Screen
from opcheck.cli.text import byte_text, counted, path_text, shell_text
from opcheck.core.plan.estimate import ms_words
from opcheck.core.results import Accuracy

HEADINGS = ("", "Target", "Precision", "After patch", "On device", "Time", "Accuracy", "Size")


@dataclass(frozen=True)
class Deployment:
    """One way to deploy a model. The field names are those of the JSON."""

    target: str
    precision: str
    command: tuple[str, ...]
    title: str | None = None
    verdict: str | None = None
    findings: int | None = None
    device_share: float | None = None  # of the nodes that run
    ms: float | None = None
    timed: Literal["measured", "estimated"] | None = None
    range_ms: tuple[float, float] | None = None
    basis: str | None = None  # of the time
    accuracy: tuple[Accuracy, ...] = ()
    bytes: int | None = None
    problem: str | None = None  # why there is no model to ship yet

    @property
    def label(self) -> str:
        return f"{self.target} {self.precision}"

    @property
    def kept(self) -> float:
        return kept_share(self.accuracy)

    @property
    def hardware(self) -> str:
        """Equal for the rows whose times can be set against each other."""
        return (self.basis or "").replace(f", in {self.precision.upper()}", "")

    @property
    def cells(self) -> list[str]:
        time = "-" if self.ms is None else f"{ms_words(self.ms)} estimated"
        time = f"{ms_text(self.ms)} measured" if self.ms and self.timed == "measured" else time
        return [
            self.target,
            self.precision,
            counted(self.findings, "finding") if self.findings else self.verdict or "not made",
            "-" if self.device_share is None else f"{int(self.device_share * 100)}%",
            time,
            worst_words(self.accuracy) or ("verified" if self.bytes else "-"),
            "-" if self.bytes is None else byte_text(self.bytes),
        ]


def remarks(rows: Sequence[Deployment]) -> list[str]:
    """A sentence on each kind of time, and on each problem."""
    kinds = [row.hardware if row.timed else None for row in rows]
    apart = "Times from different hardware cannot be ranked against each other."
    times = list(_by_rows([kind and f"{kind}." for kind in kinds]))
    return [*times, *[apart] * (len(times) > 1), *_by_rows([row.problem for row in rows])]


def _by_rows(sentences: Sequence[str | None]) -> Iterator[str]:
    for sentence in dict.fromkeys(filter(None, sentences)):
        numbers = [str(number) for number, own in enumerate(sentences, 1) if own == sentence]
        yield f"Row{'s' * (len(numbers) > 1)} {', '.join(numbers)}: {sentence}"


def print_comparison(out: Output, model: Path, rows: Sequence[Deployment]) -> None:
    out.say((f"{path_text(model)}: {counted(len(rows), 'way')} to deploy it", "bold"))
    cells: list[list[Part]] = [[str(number), *row.cells] for number, row in enumerate(rows, 1)]
    out.table(HEADINGS, cells, gap=2)
    out.print()
    for sentence in remarks(rows):
        out.say(sentence, hang=2)
    out.print()
    screen = Screen(out)
    for number, row in enumerate(rows, 1):
        screen.command(str(number), shell_text(*row.command))
    screen.show()
