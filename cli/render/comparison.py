"""The table of `compare`. Times from different hardware stand apart, and nothing is ranked."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from opcheck.cli.render.accuracy import worst_words
from opcheck.cli.render.bench_wording import ms_text
from opcheck.cli.render.console import styled
from opcheck.cli.render.screen import Screen
from opcheck.cli.text import byte_text, counted, path_text, shell_text
from opcheck.core.plan.estimate import ms_words
from opcheck.targets.comparing import Deployment

HEADINGS = ("", "Target", "Precision", "After patch", "On device", "Time", "Accuracy", "Size")
_WIDTHS = (9, 11, 9, 18, 18, 0)  # from Precision on; a row is printed before the next is known


def cells(row: Deployment) -> list[str]:
    time = "-" if row.ms is None else f"{ms_words(row.ms)} estimated"
    time = f"{ms_text(row.ms)} measured" if row.ms and row.timed == "measured" else time
    texts = next((f"{g.same_texts} of {g.texts} texts same" for g in row.generations), None)
    return [
        row.target,
        row.precision,
        counted(row.findings, "finding") if row.findings else row.verdict or "not made",
        "-" if row.device_share is None else f"{int(row.device_share * 100)}%",
        time,
        texts or worst_words(row.accuracy) or ("verified" if row.bytes else "-"),
        "-" if row.bytes is None else byte_text(row.bytes),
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


def add_heading(screen: Screen, model: Path, targets: Sequence[str]) -> None:
    screen.say((f"{path_text(model)}: the ways to deploy it", "bold"))
    screen.add([styled((_in_columns(HEADINGS, targets), "bold"))])


def add_row(screen: Screen, number: int, row: Deployment, targets: Sequence[str]) -> None:
    screen.add([styled(_in_columns([str(number), *cells(row)], targets))])


def _in_columns(texts: Sequence[str], targets: Sequence[str]) -> str:
    widths = 2, max(map(len, ("Target", *targets))), *_WIDTHS
    return "  ".join(map(str.ljust, texts, widths))


def add_commands(screen: Screen, rows: Sequence[Deployment]) -> None:
    """What stands under the table: the remarks, and the command of each row."""
    for sentence in remarks(rows):
        screen.say(sentence, most=9)
    screen.gap()
    for number, row in enumerate(rows, 1):
        screen.command(str(number), shell_text(*row.command))
