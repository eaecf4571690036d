"""The lines of the list on the left."""

from rich.text import Text

from opcheck.cli.inspector.browser import Browser, ListEntry
from opcheck.cli.inspector.look import GOOD, LIST_SIGNS, PLACE_COLOURS, SOFT, WARN, tail
from opcheck.cli.inspector.selection import Switch
from opcheck.cli.inspector.survey import FREE
from opcheck.cli.render.console import Part, styled
from opcheck.cli.text import plain
from opcheck.core.target.protocol import Place


def row_text(browser: Browser, row: ListEntry, width: int) -> Text:
    if row.kind == "summary":
        return styled("  Model summary")
    if row.kind == "faster":
        return styled(_box(browser.selection.faster), " also fixes that save time")
    if row.kind == "group":
        return _group(browser, row, width)
    if row.kind == "fix" and row.switch:
        return _fix(browser, row.switch, width)
    return _node(browser, row.at, width)


def _box(on: bool) -> Part:
    return ("[x]", GOOD) if on else ("[ ]", SOFT)


def _spread(left: Text, right: Part, width: int) -> Text:
    """Two pieces at the two ends of a line."""
    end = styled(" ", right)
    left.truncate(max(width - end.cell_len, 1), overflow="ellipsis", pad=True)
    return left + end


def _group(browser: Browser, row: ListEntry, width: int) -> Text:
    group = browser.groups[row.at]
    place = Place(group.first.verdict.value)
    switch = browser.switch_at(row)
    state: Part = ("", SOFT)
    if all(browser.task.config.accepts(browser.report, f) for f in group.findings):
        state = ("accepted", SOFT)
    elif switch and not browser.selection.is_on(switch):
        state = ("fix off", WARN)
    elif browser.outlook:
        members = browser.members(row)
        left = sum(not browser.is_repaired(at) for at in members)
        left += not members and group.first.rule in browser.outlook.model_rules
        if left < len(group.findings):
            state = (f"{left:,} left", WARN) if left else ("fix on", GOOD)
        elif members:
            state = ("stays" if group.first.fix else "no fix", SOFT)
    title = group.title if group.nodes else f"model: {group.first.rule.partition('-')[2]}"
    arrow = " " if not group.nodes else "▾" if browser.is_open(row) else "▸"
    sign = (LIST_SIGNS[place], f"bold {PLACE_COLOURS[place]}")
    return _spread(styled((arrow, SOFT), " ", sign, " ", title), state, width)


def _fix(browser: Browser, switch: Switch, width: int) -> Text:
    on = browser.selection.is_on(switch)
    used = browser.outlook and [f for f in browser.outlook.fixes if f.name == switch.name]
    unused = on and browser.is_planned and not used
    count = "unused" if unused else f"{browser.selection.known[switch].count:,}"
    mark = ("~", f"bold {WARN}") if switch.approximate else ""
    return _spread(styled(_box(on), " ", mark, switch.name), (count, SOFT), width)


def _node(browser: Browser, at: int, width: int) -> Text:
    node, place = browser.survey.nodes[at], browser.judgement.places[at]
    if browser.tab != "Nodes":
        return styled("    ", tail(plain(node.name), width - 4))
    quiet = place in FREE
    colour = "" if place is Place.DEVICE else PLACE_COLOURS[place]
    start = styled(
        (LIST_SIGNS[place], f"bold {colour}"),
        (" " + "│ " * min(node.depth, 4), SOFT),
        (node.op, SOFT if quiet else colour),
        " ",
    )
    room, name = width - start.cell_len, plain(node.name.removeprefix(node.op))
    return start + styled((tail(name, room), SOFT)) if room > min(len(name), 3) else start
