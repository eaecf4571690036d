"""The console that results are printed on. Strings are never read as markup."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from opcheck.cli.streams import discard_output
from opcheck.cli.text import plain

# A string, or a string and its style.
Part = str | tuple[str, str]

WIDEST = 100
VERDICT_STYLES = {"fails": "bold red", "fallback": "bold yellow", "unknown": "bold magenta"}
EXACTNESS_STYLES = {"exact": "green", "rounding": "green", "approximate": "yellow"}


def styled(*parts: Part) -> Text:
    """Rich text from parts that may hold anything a model does."""
    return Text.assemble(*(plain(p) if isinstance(p, str) else (plain(p[0]), p[1]) for p in parts))


class Output(Console):
    """Stdout, with paragraphs that wrap under their own indent and end in no spaces."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **settings)

    def on_broken_pipe(self) -> None:
        discard_output(sys.stdout)

    @property
    def room(self) -> int:
        """A pipe has no width of its own."""
        is_known = self.is_terminal or "COLUMNS" in os.environ
        return min(self.width, WIDEST) if is_known else WIDEST

    def wrapped(self, *parts: Part, indent: int = 0, hang: int = 0) -> list[Text]:
        """The lines of a paragraph. Those after the first are indented by `hang` more."""
        room = max(self.room - indent, 20)
        first, *more = (text := styled(*parts)).wrap(self, room)
        if more:
            rest = text[len(first.plain.rstrip()) :]
            more = list(rest[len(rest) - len(rest.plain.lstrip()) :].wrap(self, room - hang))
        for line in (first, *more):
            line.rstrip()
        return [Text(" " * indent) + first, *(Text(" " * (indent + hang)) + line for line in more)]

    def say(self, *parts: Part, indent: int = 0, hang: int = 0) -> None:
        for line in self.wrapped(*parts, indent=indent, hang=hang):
            self.print(line, soft_wrap=True)

    def heading(self, target: str, title: str, basis: str) -> None:
        """Name what is judged, and how."""
        self.say((f"{target}: {title}", "bold"), (f" ({basis})", "dim"), hang=2)

    def note(self, text: str, indent: int = 0) -> None:
        self.say(("note: ", "cyan"), text, indent=indent, hang=6)

    def command(self, label: str, command: str) -> None:
        """Print a command on one line, however long, so that it can be copied."""
        self.print(styled(f"{label}: ", (command, "bold")), soft_wrap=True)

    def table(self, header: Sequence[Part], rows: Sequence[Sequence[Part]], gap: int = 3) -> None:
        for line in self.columns(header, rows, gap):
            self.print(line, soft_wrap=True)

    def columns(
        self, header: Sequence[Part], rows: Sequence[Sequence[Part]], gap: int = 3
    ) -> list[Text]:
        """Left-aligned. Cells wrap if the console is too narrow for them."""
        from rich.table import Table

        table = Table(box=None, pad_edge=False, padding=(0, gap, 0, 0), show_header=any(header))
        for title in header:
            table.add_column(styled(title), overflow="fold")
        for row in rows:
            table.add_row(*map(styled, row))
        rendered = self.render_lines(table, self.options.update_width(self.room), pad=False)
        lines = [Text.assemble(*((s.text, s.style or "") for s in each)) for each in rendered]
        for line in lines:
            line.rstrip()
        return lines
