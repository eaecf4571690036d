"""The screen of `diff`: a line for each edit, and one for many that are alike."""

from collections import Counter
from collections.abc import Sequence

from opcheck.cli.render.console import Part
from opcheck.cli.render.screen import Screen
from opcheck.cli.text import counted, path_text, shortened
from opcheck.core.describe.entries import DiffResult, ModelChange

_LONGEST_TEXT = 60
_OF_THE_GRAPH = ("node", "edge", "attribute", "constant")


def add_diff(screen: Screen, result: DiffResult) -> None:
    names = f"{path_text(result.model)} and {path_text(result.other)}"
    if not result.changes:
        screen.say((f"{names} are the same model.", "bold green"))
        return
    kinds = Counter(change.kind for change in result.changes)
    split = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    split = f" ({split})" * (len(result.changes) > 8)
    screen.say((f"{names}: {counted(len(result.changes), 'change')}{split}.", "bold"))
    alike: dict[object, list[ModelChange]] = {}
    for change in result.changes:
        is_grouped = change.kind in _OF_THE_GRAPH and not screen.uncut
        key = (change.kind, change.op, change.before, change.after) if is_grouped else id(change)
        alike.setdefault(key, []).append(change)
    seen = Counter[str]()
    for kind in kinds:
        groups = [group for group in alike.values() if group[0].kind == kind]
        for group in sorted(groups, key=len, reverse=True):
            label = (f"  {kind:<10}", "cyan")
            lines = screen.wrapped(label, *_parts(group, screen.uncut), hang=14, most=2)
            screen.add(lines, seen[kind], "line")  # every kind keeps its first
            seen[kind] += 1
    screen.count_the_rest_here()


def _parts(group: Sequence[ModelChange], uncut: bool) -> list[Part]:
    change = group[0]
    before, after = (change.before, change.after) if uncut else _cut(change.before, change.after)
    name = change.name if uncut else shortened(change.name, 44)
    edit: list[Part] = [(before or "", "red"), " -> ", (after or "", "green")]
    if before is None or after is None:
        edit = [(f"added {after}", "green") if before is None else (f"removed {before}", "red")]
    elif change.before == change.after:
        edit = [before]
    if change.kind == "node" and change.size:
        place = f" in {len(group):,} places, first at " if group[1:] else " at "
        return [*edit, (place + name, "dim")]
    more = f" and {len(group) - 1:,} more" * bool(group[1:])
    subject = f"{change.op} {name}" if change.op else name
    return [(subject, "bold"), f"{more}: ", *edit, f"; {change.size}" if change.size else ""]


def _cut(before: str | None, after: str | None) -> tuple[str | None, str | None]:
    """Long texts from just before the place where they part."""
    if max(len(before or ""), len(after or "")) <= _LONGEST_TEXT * (1 + (None in (before, after))):
        return before, after
    pairs = enumerate(zip(before or "", after or "", strict=False))
    shared = min(len(before or ""), len(after or "")) * (before != after)
    start = max(next((at for at, (old, new) in pairs if old != new), shared) - 10, 0)

    def cut(text: str | None) -> str | None:
        end = start + _LONGEST_TEXT
        return text and "..." * bool(start) + text[start:end] + "..." * (len(text) > end)

    return cut(before), cut(after)
