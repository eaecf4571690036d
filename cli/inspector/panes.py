"""Widgets that draw only their visible lines, so that a key costs the same on any model."""

from collections.abc import Callable, Iterable, Sequence

from rich.text import Text
from textual import events
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from opcheck.cli.inspector.look import Line
from opcheck.cli.render.console import styled


class Pane(Widget):
    """A window on lines of text that are made when they are seen."""

    ALLOW_SELECT = False

    class Clicked(Message):
        def __init__(self, pane: "Pane", column: int, line: int) -> None:
            super().__init__()
            self.pane, self.column, self.line = pane, column, line

    class Resized(Message):
        """The lines were made for another width."""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.top = 0
        self.count = 0
        self._line_at: Callable[[int], Text] = lambda _: Text()

    def show(self, count: int, line_at: Callable[[int], Text]) -> None:
        self.count, self._line_at = count, line_at
        self.shift(0)

    def show_lines(self, lines: Sequence[Text]) -> None:
        self.show(len(lines), lines.__getitem__)

    def show_paragraphs(self, paragraphs: Iterable[Line]) -> None:
        lines = []
        for parts, indent in paragraphs:
            text, room = styled(*parts), max(self.size.width - indent, 8)
            pieces = [text] if text.cell_len <= room else text.wrap(self.app.console, room)
            lines += [Text(" " * indent) + piece for piece in pieces]
        self.show_lines(lines)

    def shift(self, lines: int) -> None:
        self.top = max(0, min(self.top + lines, self.count - self.size.height))
        self.refresh()

    def reveal(self, line: int) -> None:
        """Scroll until a line is in view, with two more on each side."""
        margin = min(2, self.size.height // 3)
        lowest, highest = line + margin - self.size.height + 1, line - margin
        self.shift(min(max(self.top, lowest), highest) - self.top)

    def render_line(self, y: int) -> Strip:
        text = self._line_at(self.top + y) if self.top + y < self.count else Text()
        strip = Strip(text.render(self.app.console)).apply_style(self.rich_style)
        return strip.crop_extend(0, self.size.width, self.rich_style)

    def on_resize(self) -> None:
        self.post_message(self.Resized())

    def on_mouse_scroll_down(self) -> None:
        self.shift(3)

    def on_mouse_scroll_up(self) -> None:
        self.shift(-3)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None:
            self.post_message(self.Clicked(self, offset.x, self.top + offset.y))
