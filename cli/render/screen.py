"""One screen of paragraphs. What does not fit is left out, the least important first.

`--verbose` is the same screen uncut, with the details that a cut one never shows.
"""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from rich.text import Text

from opcheck.cli.render.console import WIDEST, Output, Part, styled
from opcheck.cli.text import counted, some_of

LINES = 23  # of 25; the others are for what stderr says
# The ranks of what may be left out. Each further cause of a fallback ranks one lower.
GRAVE_CAUSE, FALLBACK_CAUSE, HINT, NOTE = 1, 2, 3, 4


@dataclass(frozen=True)
class _Paragraph:
    lines: list[Text]
    rank: int  # 0 is never left out, and a higher one goes first
    noun: str  # what it is counted as then


class Screen:
    """Collects paragraphs, and prints them at `show`. `lists_nodes` is `scan --all`."""

    def __init__(
        self,
        out: Output,
        uncut: bool = False,
        lists_nodes: bool = False,
        where_the_rest_is: str = "--verbose shows",
    ) -> None:
        self._where_the_rest_is = where_the_rest_is
        self.out, self.uncut, self.lists_nodes = out, uncut or lists_nodes, lists_nodes
        self._paragraphs: list[_Paragraph] = []
        self._more_at = 0

    def wrapped(self, *parts: Part, indent: int = 0, hang: int = 2, most: int = 4) -> list[Text]:
        """The lines of a paragraph, cut after `most`."""
        lines = self.out.wrapped(*parts, indent=indent, hang=hang)
        if self.uncut or len(lines) <= most:
            return lines
        lines[most - 1].truncate(self.out.room - 4)
        lines[most - 1].append(" ...")
        return lines[:most]

    def some_of(self, names: Iterable[str], limit: int = 3) -> str:
        return ", ".join(names) if self.uncut else some_of(names, limit)

    def add(self, lines: list[Text], rank: int = 0, noun: str = "") -> None:
        """With a rank they may be left out, and are then counted as one `noun`."""
        self._paragraphs.append(_Paragraph(lines, rank, noun))

    def say(self, *parts: Part, indent: int = 0, most: int = 4) -> None:
        self.add(self.wrapped(*parts, indent=indent, most=most))

    def detail(self, *parts: Part, indent: int = 0) -> None:
        """A paragraph that only an uncut screen shows."""
        if self.uncut:
            self.say(*parts, indent=indent)

    def gap(self) -> None:
        self.add([Text()])

    def command(self, label: str, command: str, rank: int = 0) -> None:
        """A long one is continued as the shell would have it, so that it can still be pasted."""
        lines, room = [f"{label}: "], WIDEST - 2
        for index, word in enumerate(_words(command)):
            if index and len(lines[-1]) + len(word) > room and os.name != "nt":
                lines[-1] += "\\"
                lines.append("  ")
            lines[-1] += f"{word} "
        texts = [styled((line.rstrip(), "bold")) for line in lines]
        texts[0].stylize("not bold", 0, len(label) + 1)
        self.add(texts, rank, "hint")

    def count_the_rest_here(self) -> None:
        """Mark the place for the line that says what was left out."""
        self._more_at = len(self._paragraphs)

    def show(self) -> None:
        shown, left = dict(enumerate(self._paragraphs)), Counter[str]()
        for index in sorted(shown, key=lambda index: (-shown[index].rank, -index)):
            if self.uncut or not shown[index].rank or len(self._page(shown, left)) <= LINES:
                break
            left[shown.pop(index).noun] += 1
        for line in self._page(shown, left):
            self.out.print(line, soft_wrap=True)

    def _page(self, shown: dict[int, _Paragraph], left: Counter[str]) -> list[Text]:
        if not left:
            return _lines(shown)
        *first, last = (counted(count, f"more {noun}") for noun, count in left.items())
        rest = f"{', '.join(first)} and {last}" if first else last
        more = _Paragraph(self.wrapped((f"{self._where_the_rest_is} {rest}.", "dim")), 0, "")
        before = {index: each for index, each in shown.items() if index < self._more_at}
        return _lines({**before, -1: more, **shown})


def _lines(paragraphs: dict[int, _Paragraph]) -> list[Text]:
    """With no two gaps in a row, and none at either end."""
    lines: list[Text] = []
    for line in (line for each in paragraphs.values() for line in each.lines):
        lines += [line] * bool(line or (lines and lines[-1]))
    return lines[: -1 if lines and not lines[-1] else None]


def _words(command: str) -> list[str]:
    """A flag stays with its value, and what is quoted stays whole."""
    words = [""]
    for piece in command.split(" "):
        is_quoted = words[-1].replace("'\"'\"'", "").count("'") % 2
        if words[-1] and piece.startswith("-") and not is_quoted:
            words.append(piece)
        else:
            words[-1] += f" {piece}" if words[-1] else piece
    return words
