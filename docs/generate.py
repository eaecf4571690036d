"""Write rules.md and fixes.md in docs/reference/ from the rules and fixes themselves.

python docs/generate.py            rewrite both
python docs/generate.py --check    exit with 1 if either is stale
"""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from opcheck.core.passes.shared_scales import SHARED_SCALE
from opcheck.core.plan.catalogue import catalogue
from opcheck.core.run.overflow import LOSS, OVERFLOW
from opcheck.core.target import invalid
from opcheck.core.target.protocol import Evidence
from opcheck.targets.registry import BUILT_IN, resolve

HEADER = "<!-- Written by `python docs/generate.py`. Edit the source, not this page. -->"


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    titles = list(header)
    yield f"| {' | '.join(titles)} |"
    yield "|---" * len(titles) + "|"
    for row in rows:
        yield f"| {' | '.join(map(cell, row))} |"


def cell(text: str) -> str:
    """Escape what Markdown would read, except in the code spans that the text has."""
    pieces = re.split(r"(`[^`]*`)", text)
    escaped = (p if n % 2 else re.sub(r"[*<]", r"\\\g<0>", p) for n, p in enumerate(pieces))
    return "".join(escaped).replace("|", "\\|")


def rules_page() -> Iterator[str]:
    yield from ("# Rules", "", HEADER, "")
    yield "A rule is one cause of findings. `opcheck explain RULE` prints the same facts."
    yield "The evidence for a rule is one of these, strongest first:"
    yield ""
    yield from (f"- **{kind.name.lower()}**: {kind.value}" for kind in Evidence)
    own = {backend.name: resolve(backend.name).rules for backend in BUILT_IN}
    for title, held in {
        "Every target": (*invalid.RULES, OVERFLOW, LOSS, SHARED_SCALE),
        **own,
    }.items():
        rules = sorted(set(held), key=lambda rule: rule.name)
        sources = list(dict.fromkeys(rule.source for rule in rules))
        yield from ("", f"## {title}", "")
        yield from table(
            ("Rule", "What it says", "Operators", "Versions", "Evidence", "Source"),
            (
                (
                    f"`{rule.name}`",
                    rule.summary + (f" Sources differ: {rule.conflict}" if rule.conflict else ""),
                    ", ".join(rule.ops) or "any",
                    rule.versions,
                    rule.evidence.name.lower(),
                    str(sources.index(rule.source) + 1),
                )
                for rule in rules
            ),
        )
        yield from ("", "Sources:", "")
        yield from (f"{number}. {cell(source)}" for number, source in enumerate(sources, start=1))


def fixes_page() -> Iterator[str]:
    yield from ("# Fixes", "", HEADER, "")
    yield "`opcheck explain FIX` gives a fix's conditions and a worked example. `--only` and"
    yield "`--skip` take these names. One use of a fix can be less exact than its label here, and"
    yield "`patch` then says so. An approximate use needs `--allow-approximate`."
    yield from ("", "## Local fixes", "")
    rows = []
    for fix in catalogue().values():
        if fix.rewrite:
            bound = f", to {fix.bound:g} of max(1, |result|)" if fix.bound else ""
            faster = " Also applied by `--faster`." if fix.saves_time else ""
            faster = " Only with `--faster`, for the CPU." if fix.run else faster
            ops = ", ".join(fix.ops) or "any"
            rows.append((f"`{fix.name}`", ops, fix.exactness.value + bound, fix.summary + faster))
    yield from table(("Fix", "Starts from", "Exactness", "What it does"), rows)
    yield from ("", "## Whole-graph steps", "")
    steps = [fix for fix in catalogue().values() if fix.rewrite is None]
    yield from table(("Step", "What it does"), ((f"`{s.name}`", s.paragraphs[0]) for s in steps))


def main() -> int:
    parser = argparse.ArgumentParser(description="Write the reference's rules and fixes.")
    parser.add_argument("--check", action="store_true", help="only say whether they are stale")
    check = parser.parse_args().check
    stale = False
    for name, lines in (("rules.md", rules_page()), ("fixes.md", fixes_page())):
        path, text = Path(__file__).with_name("reference") / name, "\n".join(lines) + "\n"
        if not check:
            path.write_text(text, encoding="utf-8", newline="\n")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            print(f"{name} is stale: run `python docs/generate.py`.", file=sys.stderr)
            stale = True
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
