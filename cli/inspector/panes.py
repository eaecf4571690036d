"""Widgets that draw only their visible lines, so that a key costs the same on any model."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

from rich.text import Text
from textual import events
from textual.geometry import Region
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
        self._visible: list[Text] = []
        self._labels = Text(), Text()

    def show(self, count: int, line_at: Callable[[int], Text], cursor: int | None = None) -> None:
        """`cursor` is a line to keep in view, with two more on each side."""
        self.count, self._line_at = count, line_at
        if cursor is not None:
            margin = min(2, self.size.height // 3)
            self.top = min(max(self.top, cursor + margin - self.size.height + 1), cursor - margin)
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
        """Scroll, and repaint only the lines that changed: over SSH every byte counts."""
        width, height = self.size
        self.top = max(0, min(self.top + lines, self.count - height))
        shown = range(self.top, min(self.top + height, self.count))
        was, self._visible = self._visible, [self._line_at(index) for index in shown]
        pairs = enumerate(zip_longest(was, self._visible))
        if changed := [Region(0, y, width, 1) for y, (old, new) in pairs if old != new]:
            self.refresh(*changed)

    def label(self, title: Text, subtitle: Text) -> None:
        """Set what the border says. That repaints the whole pane, so only if it has changed."""
        if (title, subtitle) != self._labels:
            self._labels = self.border_title, self.border_subtitle = title, subtitle

    def render_line(self, y: int) -> Strip:
        text = self._visible[y] if y < len(self._visible) else Text()
        strip = Strip(text.render(self.app.console)).apply_style(self.rich_style)
        return strip.crop_extend(0, self.size.width, self.rich_style)

    def on_resize(self) -> None:
        self.shift(0)
        self.post_message(self.Resized())

    def on_mouse_scroll_down(self) -> None:
        self.shift(3)

    def on_mouse_scroll_up(self) -> None:
        self.shift(-3)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None:
            self.post_message(self.Clicked(self, offset.x, self.top + offset.y))
