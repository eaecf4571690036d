"""The pane on the right: all that is known about the chosen row."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import set_cell_size

from opcheck.cli.inspector.browser import Browser, ListEntry
from opcheck.cli.inspector.look import (
    ACCENT,
    EXACTNESS_COLOURS,
    GOOD,
    HEADING,
    LIST_SIGNS,
    PLACE_COLOURS,
    SOFT,
    WARN,
    Line,
    line,
    place_words,
    tail,
)
from opcheck.cli.inspector.selection import Switch
from opcheck.cli.inspector.survey import FixPreview, Tensor
from opcheck.cli.render import info, timing, wording
from opcheck.cli.render.console import Part
from opcheck.cli.text import EXACTNESS_WORDS, byte_text, counted, plain, some_of
from opcheck.core.describe.entries import ModelInfo
from opcheck.core.plan.catalogue import catalogue
from opcheck.core.plan.estimate import ms_words
from opcheck.core.results import Report
from opcheck.core.rewrite.steps import KEEP_IN_FLOAT32, RESCALE
from opcheck.core.target.protocol import Place, Rule

_MOST = 40  # of any one kind of line, so that no node can make a key slow


def details(browser: Browser, width: int) -> Iterator[Line]:
    row = browser.row
    if row is None:
        yield line(("No node matches. Esc clears the search.", SOFT))
    elif row.kind == "summary":
        yield from _summary(browser)
    elif row.kind == "faster":
        yield line(("Fixes that only save time", "bold"))
        yield line("Space also rewrites nodes that the target already runs, as --faster does.")
    elif row.kind == "fix" and row.switch:
        yield from _fix(browser, row.switch, width)
    elif browser.position is None:
        yield from _model_finding(browser, row)
    else:
        yield from _node(browser, row, browser.position, width)


def _model_lines(about: ModelInfo | None) -> Iterator[Line]:
    if about is None:
        yield line(("Reading the model…", SOFT))
        return
    yield line((info.headline(about), "bold"))
    for label, lines in info.rows(about):
        yield line((label, HEADING))
        yield from (line(text, indent=1) for text in lines)


def _summary(browser: Browser) -> Iterator[Line]:
    report = browser.report
    yield line((report.title, "bold"))
    yield line((f"Verdicts {report.basis}.", SOFT))
    if report.headline:
        yield line((report.headline, f"bold {WARN}"))
    refused = counted(len(report.findings), "finding")
    yield line(f"{counted(report.device_nodes, 'node')} on {report.target.upper()}; {refused}.")
    yield line()
    yield from _model_lines(browser.about.get(browser.task.shapes))
    yield from _time(report)
    if report.cut_at:
        yield line()
        yield line(wording.cut_text(report))
    for note in (*report.notes, *(browser.outlook.notes if browser.outlook else ())):
        yield line()
        yield line(("note: ", ACCENT), note)


def _time(report: Report) -> Iterator[Line]:
    if not (report.estimate and (sentences := timing.sentences(report))):
        return
    yield line()
    yield line(("Where the time goes", HEADING))
    yield line(sentences[0], indent=1)
    yield line((f"{timing.by_operator(report)}.", SOFT), indent=1)
    for label, ms, on_device in timing.main_parts(report):
        share = f"{ms_words(ms):>9} {ms / report.estimate.ms:4.0%} "
        yield line((share, GOOD if on_device else WARN), label, indent=1)


def _model_finding(browser: Browser, row: ListEntry) -> Iterator[Line]:
    group = browser.groups[row.at]
    place = Place(group.first.verdict.value)
    yield line(("The whole model: ", "bold"), (place.value, f"bold {PLACE_COLOURS[place]}"))
    for finding in group.findings[:_MOST]:
        yield line(finding.reason)
    if browser.outlook and group.first.rule not in browser.outlook.model_rules:
        yield line(("The chosen fixes remove this.", GOOD))
    elif group.first.sizes is not None:
        yield line(("Press s to give the sizes.", f"bold {ACCENT}"))
    if switch := browser.switch_at(row):
        yield line()
        yield _switch_line(browser, switch)
    if rule := browser.judgement.rules.get(group.first.rule):
        yield from _rule(rule)


def _node(browser: Browser, row: ListEntry, at: int, width: int) -> Iterator[Line]:
    judged, node = browser.judgement, browser.survey.nodes[at]
    place, finding = judged.places[at], judged.findings.get(at)
    group = browser.groups[row.at] if row.kind == "group" else None
    several = group is not None and len(group.findings) > 1
    yield line(
        (group.title if group else node.op, "bold"), ", first at " * several or "  ", node.name
    )
    where: list[Part] = [(place_words(place, browser.report), f"bold {PLACE_COLOURS[place]}")]
    if judged.partitions[at] and browser.report.fallback:
        where.append(f", partition {judged.partitions[at]} of {browser.report.partitions}")
    elif cost := (group or wording.Cause([finding] if finding else [])).cost:
        where.append(f": {cost}")
    yield line(*where)
    if (ms := judged.times.get(at)) and not several:
        yield line((f"estimated at {ms_words(ms)}", SOFT))
    for reason in judged.reasons.get(at, ()):
        yield line(reason.text)
    yield from _proposal(browser, row, at, width)
    yield from _edges(browser, at, width)
    if node.attributes:
        yield line(("Attributes", HEADING))
        for key, value in node.attributes[:_MOST]:
            yield line((f"{key} ", SOFT), value, indent=1)
    for rule in dict.fromkeys(reason.rule for reason in judged.reasons.get(at, ())):
        yield from _rule(rule)


def _proposal(browser: Browser, row: ListEntry, at: int, width: int) -> Iterator[Line]:
    switch, finding = browser.switch_at(row), browser.judgement.findings.get(at)
    planned = browser.outlook.replacements.get(at) if browser.outlook else None
    is_off = switch is not None and not browser.selection.is_on(switch)
    shown = browser.selection.previews.get(at) if is_off else planned
    if switch or finding or shown:
        yield line()
    if switch:
        yield _switch_line(browser, switch)
        own = browser.selection.switch_for(finding.fix) if finding else None
        if own and own.name != switch.name and not browser.selection.is_on(own):
            yield line((f"in place of {own.name}, which is off", WARN))
    if shown:
        others = [name for name in shown.fixes if not switch or name != switch.name]
        if others:
            yield line((f"{'with' if switch else 'changed by'} {some_of(others, 6)}", SOFT))
        yield from _side_by_side(shown, width)
    elif finding and not browser.is_planned:
        yield line(("Planning…", SOFT))
    elif finding and finding.fix in (RESCALE, KEEP_IN_FLOAT32):
        yield line((f"`patch` applies {finding.fix} once it has run the model.", SOFT))
    elif finding and finding.fix:
        yield line((f"{finding.fix} is not applied with the fixes now chosen.", SOFT))
    elif finding:
        yield line((wording.no_fix_text(wording.Cause([finding]), browser.report), SOFT))
    yield line()


def _switch_line(browser: Browser, switch: Switch) -> Line:
    fix, on = browser.selection.known[switch], browser.selection.is_on(switch)
    colour = EXACTNESS_COLOURS[fix.exactness.value] if on else SOFT
    words = EXACTNESS_WORDS[fix.exactness.value]
    hint = "" if on else "; off"
    return line(
        (f"[{'x' if on else ' '}] {switch.name}", f"bold {colour}"), (f" {words}{hint}", SOFT)
    )


def _fix(browser: Browser, switch: Switch, width: int) -> Iterator[Line]:
    fix, repair = browser.selection.known[switch], catalogue().get(switch.name)
    yield _switch_line(browser, switch)
    yield line(f"{counted(fix.count, 'use')}; {wording.added_text(fix)}.")
    for paragraph in repair.paragraphs if repair else [fix.summary]:
        yield line()
        yield line(paragraph)
    for note in fix.notes[:_MOST]:
        yield line(("note: ", WARN), note)
    at = browser.position
    planned = browser.outlook.replacements if browser.outlook else {}
    known = planned if browser.selection.is_on(switch) else browser.selection.previews
    if at is not None and at in known:
        yield line()
        yield line(("At ", SOFT), browser.survey.nodes[at].name)
        yield from _side_by_side(known[at], width)


def _side_by_side(replacement: FixPreview, width: int) -> Iterator[Line]:
    if replacement.before == replacement.after:  # such as a pin, which changes only the place
        return
    before, after = _abridged(replacement.before), _abridged(replacement.after or ["(removed)"])
    room = width - len(" │ ")
    spare = room - max(map(len, after))
    wanted = min(max(map(len, before), default=0), max(spare, room // 2))
    left = max(wanted, len("Original"))
    yield line(("Original".ljust(left), HEADING), (" │ ", SOFT), ("Replacement", HEADING))
    for old, new in zip_longest(_wrapped(before, left), _wrapped(after, room - left), fillvalue=""):
        yield line(set_cell_size(old, left), (" │ ", SOFT), new)


def _abridged(lines: Sequence[str]) -> list[str]:
    if len(lines) > 14:
        lines = [*lines[:10], f"… {len(lines) - 12:,} more …", *lines[-2:]]
    return [plain(text) for text in lines]


def _wrapped(lines: Sequence[str], room: int) -> list[str]:
    """Break calls after a bracket, a comma or an equals sign."""
    pieces: list[str] = []
    for text in lines:
        pieces.append("")
        for token in re.findall(r".+?(?:\(|, |= ?|$)", text):
            if pieces[-1] and len(pieces[-1]) + len(token.rstrip()) > room:
                pieces.append(" " if len(token) < room else "")
            pieces[-1] += token
    return [tail(piece.rstrip(), max(room, 8)) for piece in pieces]


def _edges(browser: Browser, at: int, width: int) -> Iterator[Line]:
    node, links = browser.survey.nodes[at], browser.links()

    def neighbour(word: str, other: int) -> Line:
        place, there = browser.judgement.places[other], browser.survey.nodes[other]
        key = (f"{links.index(other) + 1} " if other in links else "  ", f"bold {ACCENT}")
        sign = LIST_SIGNS[place].strip()
        op = (f"{sign} {there.op}".strip(), PLACE_COLOURS[place])
        name = tail(plain(there.name), max(width - len(word) - len(op[0]) - 5, 8))
        return line(key, (f"{word} ", SOFT), op, (f" {name}", SOFT), indent=1)

    yield line(("Inputs", HEADING))
    for tensor in node.inputs[:_MOST]:
        yield _tensor(tensor)
        if tensor.source is not None and not tensor.constant:
            yield neighbour("from", tensor.source)
    yield line(("Outputs", HEADING))
    copied = {t.tensor: t.bytes for t in browser.report.transfers if t.node == node.name}
    for tensor in node.outputs[:_MOST]:
        size = copied.get(tensor.name)
        yield _tensor(tensor, f", {byte_text(size)} copied" if size else "")
        yield from (neighbour("to", reader) for reader in tensor.readers[:6])
        if len(tensor.readers) > 6:
            yield line((f"and {len(tensor.readers) - 6:,} more readers", SOFT), indent=3)
    if node.bodies or node.parent is not None:
        yield line(("Subgraphs", HEADING))
        yield from (neighbour(f"{name}:", first) for name, first in node.bodies)
    if node.parent is not None:
        holder = browser.survey.nodes[node.parent]
        yield line(
            ("o ", f"bold {ACCENT}"), ("inside ", SOFT), f"{holder.op} {holder.name}", indent=1
        )


def _tensor(tensor: Tensor, remark: str = "") -> Line:
    about = f"{tensor.name}{', an output of the model' * tensor.is_output}{remark}"
    if tensor.constant and tensor.constant != "constant":
        return line(f"{tensor.kind} = {tensor.constant}", indent=1)
    return line(tensor.kind, (f" {'constant ' * bool(tensor.constant)}{about}", SOFT), indent=1)


def _rule(rule: Rule) -> Iterator[Line]:
    yield line()
    yield line(("Rule ", HEADING), (rule.name, "bold"))
    yield line(rule.summary, indent=1)
    yield line((f"{rule.evidence.value}; versions: {rule.versions}", SOFT), indent=1)
    yield line(("source: ", SOFT), rule.source, indent=1)
    if rule.conflict:
        yield line(("sources differ: ", SOFT), rule.conflict, indent=1)
