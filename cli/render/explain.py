"""An explanation as text."""

import textwrap
from itertools import zip_longest

from opcheck.cli.explanation import Explanation
from opcheck.cli.render.console import EXACTNESS_STYLES, Output, Part, styled
from opcheck.cli.render.listing import listings
from opcheck.cli.text import EXACTNESS_WORDS, command_text, some_of
from opcheck.core.plan.preview import SideBySide, worked_example
from opcheck.core.rewrite.fix import Fix
from opcheck.core.target.protocol import Rule

LINES_SHOWN = 16


def print_explanation(out: Output, found: Explanation) -> None:
    if found.kind == "fix":
        _print_repair(out, found.repairs[0])
        return
    of_domain = f" of {found.domain}" if found.domain and "." not in found.name else ""
    out.say((found.name, "bold"), f" ({found.kind}{of_domain})")
    if found.namesakes:
        out.say(f"Other operators of that name: {', '.join(found.namesakes)}.")
    for each in found.targets:
        out.print()
        out.heading(each.target.name, each.target.title, each.target.basis)
        for sentence in each.support:
            out.say(sentence, indent=2, hang=2)
        for rule in each.rules:
            print_rule(out, rule, with_ops=found.kind == "rule")
        if (lacking := each.if_lacking) and not each.rules:
            out.say(("rule for a missing operator: ", "dim"), (lacking.name, "yellow"), indent=2)
            _print_source(out, lacking, indent=2)
    out.print()
    if not found.repairs:
        if found.kind == "operator":
            out.say("No fix is written for it alone; `opcheck scan` names any general one.")
        return
    for_ops = found.kind == "rule" and any(repair.ops for repair in found.repairs)
    out.say(("Fixes for its operators" if for_ops else "Fixes", "bold"))
    for repair in found.repairs:
        out.say(*_title(repair), indent=2)
        out.say(repair.paragraphs[0], indent=4)
    out.print()
    out.command("More", command_text("explain", found.repairs[0].name))


def print_rule(out: Output, rule: Rule, with_ops: bool = False) -> None:
    out.say((rule.name, "yellow"), f": {rule.summary}", indent=2, hang=2)
    facts = {
        "operators": (", ".join(rule.ops) or "any") if with_ops else "",
        "versions": rule.versions,
        "evidence": rule.evidence.value,
        "sources differ": rule.conflict,
    }
    for label, text in facts.items():
        if text:
            out.say((f"{label}: ", "dim"), text, indent=4, hang=2)
    _print_source(out, rule, indent=4)


def _print_source(out: Output, rule: Rule, indent: int) -> None:
    """An address is never folded, so that it stays one link."""
    room = max(out.width - indent - 2, 20)
    first, *more = textwrap.wrap(
        rule.source, room - len("source:"), break_long_words=False, break_on_hyphens=False
    )
    out.print(styled(" " * indent, ("source: ", "dim"), first), soft_wrap=True)
    for text in more:
        out.print(styled(" " * (indent + 2), text), soft_wrap=True)


def print_side_by_side(out: Output, nodes: SideBySide) -> None:
    before, after = listings(*nodes)
    if before == after:  # such as a pin, which changes only the place
        return
    if len(after) > LINES_SHOWN + 1:
        after = [*after[: LINES_SHOWN - 1], f"... {len(after) - LINES_SHOWN} more", after[-1]]
    pairs = zip_longest(before, after or ["(nothing)"], fillvalue="")
    out.table(["", "Original", "Replacement"], [["", *pair] for pair in pairs])


def _title(repair: Fix) -> list[Part]:
    label = repair.exactness.value
    return [(repair.name, f"bold {EXACTNESS_STYLES[label]}"), f" ({EXACTNESS_WORDS[label]})"]


def _print_repair(out: Output, fix: Fix) -> None:
    out.say(*_title(fix))
    for paragraph in fix.paragraphs:
        out.print()
        out.say(paragraph, indent=2)
    out.print()
    if fix.rewrite is None:
        out.say("It works on the whole graph.", indent=2)
        return
    out.say(("starts from: ", "dim"), some_of(fix.ops, 20) or "any operator", indent=2, hang=2)
    if fix.bound:
        out.say(("largest error: ", "dim"), f"{fix.bound:g} of max(1, |result|)", indent=2)
    if fix.saves_time:
        out.say("`patch --faster` also applies it to nodes that already run.", indent=2)
    if fix.run:
        out.say("Only `patch --faster` applies it, and only for the CPU.", indent=2)
    if example := worked_example(fix):
        out.print()
        print_side_by_side(out, example)
