"""What the inspector shows over its main screen: help, a question, and a running command."""

import asyncio
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen
from textual.widgets import Input

from opcheck.cli.inspector.look import ACCENT, HEADING, SOFT, line
from opcheck.cli.inspector.panes import Pane
from opcheck.cli.progress import IN_INSPECTOR, IN_PIPES, STEP
from opcheck.cli.render.console import styled
from opcheck.cli.text import command_text

HELP = {
    "Move": [
        ("↑ ↓  j k", "choose a row; PgUp, PgDn, Home and End go further"),
        ("Tab", "findings, fixes, all nodes"),
        ("Enter", "list the nodes of a finding or a fix; show a node in place"),
        ("← →  h l", "along an edge, to the feeder or the reader; 1-9 picks one"),
        ("i  o", "into and out of a subgraph"),
        ("n  N", "next and previous refused node;  Backspace goes back"),
        ("/", "search names, operators, tensors and rules;  Esc clears"),
        ("J  K", "scroll the details"),
    ],
    "Choose": [
        ("Space", "turn the fix on or off;  ~ marks an approximate one"),
        ("t  T", "next target;  type one, such as dla@jetpack5"),
        ("s", "fix input sizes, as --shape does"),
        ("w", "verify the chosen fixes and write the model"),
        ("b", "benchmark it against the original"),
        ("q", "leave"),
    ],
    "Signs": [
        ("━ ▂▃▅▇", "in the strips: on the target; the share that falls back"),
        ("! x ? ·", "falls back, fails, unknown, folded or off it at no cost"),
    ],
}


class Sheet(ModalScreen[None]):
    """A page of text that scrolls and closes."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,enter,question_mark", "close"),
        Binding("up,k", "shift(-1)"),
        Binding("down,j", "shift(1)"),
        Binding("pageup", "shift(-15)"),
        Binding("pagedown,space", "shift(15)"),
    ]

    def compose(self) -> ComposeResult:
        self.pane = Pane("sheet")
        self.pane.border_subtitle = "↑↓ scroll  Esc close"
        yield self.pane

    def action_close(self) -> None:
        self.dismiss(None)

    def action_shift(self, lines: int) -> None:
        self.pane.shift(lines)


class Help(Sheet):
    def on_pane_resized(self, event: Pane.Resized) -> None:
        event.stop()
        self.pane.border_title = "Keys"
        paragraphs = []
        for heading, keys in HELP.items():
            paragraphs.append(line((heading, HEADING)))
            paragraphs += [line((key.ljust(10), "bold"), text, indent=1) for key, text in keys]
        self.pane.show_paragraphs(paragraphs)


class CommandScreen(Sheet):
    """Runs an opcheck command in a child process, so that it is the very one shown, keys stay
    quick, and stopping it clears up as Ctrl-C does.
    """

    def __init__(self, heading: str, words: Sequence[str], finished: Callable[[int], None]) -> None:
        super().__init__()
        self.heading, self.words, self.finished = heading, words, finished
        self.output: list[Text] = []
        self.step = "starting"
        self.code: int | None = None
        self.started = time.monotonic()

    def on_mount(self) -> None:
        self.pane.border_title = self.heading
        self.pane.border_subtitle = "Esc stop"
        self.ticker = self.set_interval(0.5, self.draw)
        self.run_worker(self.execute())

    def on_pane_resized(self, event: Pane.Resized) -> None:
        event.stop()
        self.draw()

    def draw(self) -> None:
        seconds = time.monotonic() - self.started
        status = styled((f"{self.step}… ", ACCENT), (f"{seconds:.0f} s", SOFT))
        lines = [styled((f"$ {command_text(*self.words)}", SOFT)), Text(), *self.output]
        lines += [status] if self.code is None else []
        room = max(self.pane.size.width, 8)
        self.pane.show_lines(
            [piece for text in lines for piece in text.wrap(self.app.console, room)]
        )
        self.pane.shift(self.pane.count)

    async def execute(self) -> None:
        settings = {
            IN_PIPES: "1",
            IN_INSPECTOR: "1",
            "FORCE_COLOR": "1",
            "COLUMNS": str(self.app.size.width - 4),
            "PYTHONIOENCODING": "utf-8",
            "PYTHONSAFEPATH": "1",
        }
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "opcheck.cli", *self.words),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=os.environ | settings,
            limit=2**24,
        )
        assert child.stdout is not None
        try:
            async for raw in child.stdout:
                text = raw.decode(errors="replace").rstrip()
                if text.startswith(STEP):
                    self.step = text.removeprefix(STEP)
                else:
                    self.output.append(Text.from_ansi(text))
            self.code = await child.wait()
        finally:
            if child.returncode is None:
                child.terminate()
                await child.wait()
        self.ticker.stop()
        self.pane.border_subtitle = "↑↓ scroll  Esc close"
        self.draw()
        self.finished(self.code)


class Prompt(ModalScreen[str | None]):
    """One line of input at the foot of the screen. `typed` hears every change."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)")]

    def __init__(
        self, heading: str, value: str = "", typed: Callable[[str], None] | None = None
    ) -> None:
        super().__init__()
        self.heading, self.value, self.typed = heading, value, typed

    def compose(self) -> ComposeResult:
        field = Input(self.value, select_on_focus=False)
        field.border_title = self.heading
        field.cursor_blink = False
        yield field

    def on_mount(self) -> None:
        self.set_focus(self.query_one(Input))

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.typed:
            self.typed(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value)
