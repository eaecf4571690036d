"""The top of the screen: the model, the strips of the graph, and what the fixes change."""

import math
from collections.abc import Callable, Sequence

from rich.text import Text

from opcheck.cli.inspector.browser import Browser
from opcheck.cli.inspector.look import (
    ACCENT,
    BAD,
    GOOD,
    PLACE_COLOURS,
    PLACE_SIGNS,
    SOFT,
    WARN,
    tail,
)
from opcheck.cli.inspector.survey import FREE, GRAVITY, Judgement, Outlook
from opcheck.cli.render.console import Part, styled
from opcheck.cli.text import byte_text, counted, plain
from opcheck.core.plan.estimate import ms_words
from opcheck.core.target.protocol import Place
from opcheck.targets.registry import name_of

LABEL = 9  # the columns left of a strip
SHARES = "▂▃▅▇"  # how many of the nodes under one character fall back


class Strips:
    """The graph in one line, as it is and as it would be. Redrawn only when that changes."""

    def __init__(self) -> None:
        self._drawn: tuple[Judgement | None, Outlook | None, int] = (None, None, 0)
        self._under: list[Sequence[int]] = []
        self._strips: list[Text] = []

    def lines(self, browser: Browser, width: int) -> list[Text]:
        judged, outlook = browser.judgement, browser.outlook
        if self._drawn[0] is not judged or self._drawn[1] is not outlook or self._drawn[2] != width:
            self._drawn, self._under = (judged, outlook, width), _cells(judged, width)
            waiting = styled((" patched", SOFT))
            self._strips = [
                _strip("now", judged.places, self._under),
                _strip("patched", outlook.places, self._under) if outlook else waiting,
            ]
        return [self._strips[0], _pointer(browser, self._under), self._strips[1]]

    def node_at(self, column: int) -> int | None:
        """The gravest node under a character."""
        judged = self._drawn[0]
        if judged is None or not 0 <= column - LABEL < len(self._under):
            return None
        cell = self._under[column - LABEL]
        return min(cell, key=lambda at: GRAVITY.index(judged.places[at]), default=None)


def _cells(judgement: Judgement, width: int) -> list[Sequence[int]]:
    """The nodes under each character of a strip, in execution order."""
    shown = [at for at, place in enumerate(judgement.places) if place not in FREE]
    count, room = len(shown), max(width - LABEL - 1, 1)
    starts = [cell * count // room for cell in range(room + 1)]
    return [shown[starts[cell] : max(starts[cell + 1], starts[cell] + 1)] for cell in range(room)]


def _strip(label: str, places: Sequence[Place], under: list[Sequence[int]]) -> Text:
    text = styled((f" {label}".ljust(LABEL), SOFT))
    last = Place.DEVICE
    for cell in under:
        held = [places[at] for at in cell]
        place = min(held, key=GRAVITY.index, default=Place.HOST)
        # A node that a fix removed, or made free, leaves no gap.
        place = last = last if place in FREE else place
        share = held.count(place) / len(held) if place in held else 1
        bar = SHARES[math.ceil(share * len(SHARES)) - 1]
        text.append(bar if place is Place.FALLBACK else PLACE_SIGNS[place], PLACE_COLOURS[place])
    return text


def title(browser: Browser, spec: str, width: int) -> Text:
    """`spec` is the target asked for, whose verdict may still be on its way."""
    targets: list[Part] = []
    for name in browser.specs:
        version = f" {browser.report.version}" if spec == browser.judgement.spec else " …"
        chosen = name_of(spec) == name
        targets += [(f"[{name}{version}]", f"bold {ACCENT}") if chosen else (name, SOFT), " "]
    right = styled(*targets)
    facts = f"  {counted(browser.report.nodes, 'node')}  {' '.join(browser.task.shapes)}"
    name = tail(plain(browser.task.model.name), max(width - right.cell_len - 16, 8))
    left = styled(" ", (name, "bold"), (facts, SOFT))
    left.truncate(max(width - right.cell_len - 1, 1), overflow="ellipsis", pad=True)
    return left + Text(" ") + right


def _pointer(browser: Browser, under: list[Sequence[int]]) -> Text:
    """A mark beneath the chosen node, and the key to the strips on its far side."""
    report, present = browser.report, set(browser.judgement.places)
    device = report.target.upper()
    entries = [(PLACE_SIGNS[Place.DEVICE], GOOD, f"on {device}")]
    if Place.FALLBACK in present:
        entries.append((SHARES, WARN, f"share on {report.fallback}"))
    for place in (Place.FAILS, Place.UNKNOWN):
        if place in present:
            entries.append((PLACE_SIGNS[place], PLACE_COLOURS[place], place.value))
    key = styled(
        *(p for sign, colour, words in entries for p in ((sign, colour), (f" {words}  ", SOFT)))
    )
    key.rstrip()
    at = browser.position
    reached = (n for n, cell in enumerate(under) if at is not None and cell and cell[-1] >= at)
    column = next(reached, None)
    mark = Text() if column is None else styled(("▲", f"bold {ACCENT}"))
    column, spare = column or 0, len(under) - key.cell_len
    if column + 2 < spare:
        gap = spare - column - mark.cell_len
        return Text(" " * (LABEL + column)) + mark + Text(" " * gap) + key
    return Text(" " * LABEL) + key + Text(" " * (column - key.cell_len)) + mark


def totals(browser: Browser) -> Text:
    now = browser.judgement.totals
    then = browser.outlook.totals if browser.outlook and browser.is_planned else None
    figures: list[tuple[str, str, Callable[[int], str]]] = [("findings", "findings", "{:,}".format)]
    if browser.report.fallback:
        sized = now.all_sized and (then is None or then.all_sized)
        figures.append(("partitions", "partitions", "{:,}".format))
        figures.append(
            ("copied", "transfer_bytes", byte_text) if sized else ("copies", "hand_overs", str)
        )
    if now.ms and (then is None or then.ms):
        figures.append(("est.", "ms", ms_words))
    parts: list[Part] = []
    for label, field, spell in figures:
        before = getattr(now, field)
        if then is not None and before == getattr(then, field) == 0:
            parts += [(f" {label} ", SOFT), spell(before), " "]
            continue
        parts += [(f" {label} ", SOFT), spell(before), (" → ", SOFT)]
        if then is None:
            parts += [("…", SOFT), " "]
        else:
            after = getattr(then, field)
            colour = GOOD if after < before else BAD if after > before else ""
            parts += [(spell(after), f"bold {colour}"), " "]
    return styled(*parts, ("planning" if then is None else "", f"italic {SOFT}"))
