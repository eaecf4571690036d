"""The console that results are printed on. Strings are never read as markup."""

import sys
from collections.abc import Sequence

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

    def __init__(self) -> None:
        super().__init__(markup=False, highlight=False, emoji=False)

    def on_broken_pipe(self) -> None:
        discard_output(sys.stdout)

    def say(self, *parts: Part, indent: int = 0, hang: int = 0) -> None:
        """Print a paragraph. Lines after the first are indented by `hang` more."""
        room = max(min(self.width, WIDEST) - indent, 20)
        first, *more = (text := styled(*parts)).wrap(self, room)
        if more:
            rest = text[len(first.plain.rstrip()) :]
            more = list(rest[len(rest) - len(rest.plain.lstrip()) :].wrap(self, room - hang))
        for number, line in enumerate([first, *more]):
            line.rstrip()
            self.print(Text(" " * (indent + hang * bool(number))) + line, soft_wrap=True)

    def heading(self, target: str, title: str, basis: str) -> None:
        """Name what is judged, and how."""
        self.say((f"{target}: {title}", "bold"), (f" ({basis})", "dim"), hang=2)

    def note(self, text: str, indent: int = 0) -> None:
        self.say(("note: ", "cyan"), text, indent=indent, hang=6)

    def command(self, label: str, command: str) -> None:
        """Print a command on one line, however long, so that it can be copied."""
        self.print(styled(f"{label}: ", (command, "bold")), soft_wrap=True)

    def table(self, header: Sequence[Part], rows: Sequence[Sequence[Part]]) -> None:
        """Print left-aligned columns. Cells wrap if the console is too narrow for them."""
        from rich.table import Table

        table = Table(box=None, pad_edge=False, padding=(0, 3, 0, 0), show_header=any(header))
        for title in header:
            table.add_column(styled(title), overflow="fold")
        for row in rows:
            table.add_row(*map(styled, row))
        for segments in self.render_lines(table, pad=False):
            line = Text.assemble(*((s.text, s.style or "") for s in segments))
            line.rstrip()
            self.print(line, soft_wrap=True)
