"""The parts that the screens of `scan` and `patch` share: verdicts, findings, figures and notes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from opcheck.cli.context.config import Config
from opcheck.cli.render import timing, wording
from opcheck.cli.render.console import VERDICT_STYLES, Part
from opcheck.cli.render.screen import FALLBACK_CAUSE, GRAVE_CAUSE, NOTE, Screen
from opcheck.cli.render.wording import Cause
from opcheck.cli.text import counted, shortened
from opcheck.core.plan.estimate import ms_words
from opcheck.core.plan.remedies import NEEDS_PATCH
from opcheck.core.results import Detail, Report
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.steps import BIND_SHAPES, CONVERT_OPSET, PIN, needs_consent
from opcheck.core.target.protocol import Verdict
from opcheck.targets.registry import find

FIXES_NAMED = 6
_FEW_CAUSES = 3


def add_verdicts(screen: Screen, reports: Sequence[Report]) -> None:
    """A line for each target."""
    rows: list[list[Part]] = []
    for report in reports:
        words, verdict = wording.outcome(report)
        style = VERDICT_STYLES[verdict.value] if verdict else "bold green"
        said = f"{words} {_basis_mark(report)}".strip()
        rows.append([f"  {report.target}", (said, style), (report.title, "dim")])
    screen.add(screen.out.columns(["", "", ""], rows))
    for report in reports:
        screen.detail((f"The verdicts on {report.target} are {report.basis}.", "dim"), indent=2)


def _basis_mark(report: Report) -> str:
    backend = find(report.target)[0]
    is_asked = backend.asks or report.basis.startswith("asked")
    return "(asked)" if is_asked else "(predicted)" * backend.predicts


def standing_text(report: Report) -> str:
    """How much of the model is on the device, and its estimated time."""
    placed = [placement_text(report)] if report.fallback else []
    if timed := report.estimate:
        load = (
            f"{report.fallback} time {ms_words(timed.gpu_ms)} (the {report.fallback} alone: "
            f"{ms_words(timed.fallback_only_ms)}), latency "
        )
        placed.append(f"estimated {load * bool(report.fallback)}{timing.range_text(timed)}")
    return "; ".join(placed)


def placement_text(report: Report) -> str:
    placed = report.device_nodes + report.fallback_nodes
    refused = sum(bool(finding.node) for finding in report.findings)
    running = report.nodes if refused and not placed else max(placed, refused)
    # Around a fallback, the runtime may cut more finely than it has to.
    is_least = report.fallback_nodes and find(report.target)[0].predicts
    count = (
        f"{report.partitions}+ partitions" if is_least else counted(report.partitions, "partition")
    )
    pieces = f" in {count}" * bool(report.device_nodes)
    return f"{report.device_nodes:,} of {counted(running, 'node')}{pieces}"


def add_pins(screen: Screen, report: Report) -> None:
    """The regions that are left to the fallback on purpose, the largest first."""
    for number, region in enumerate(report.pinned_regions):
        label = (f"Pinned to the {report.fallback}: ", "bold")
        lines = screen.wrapped(label, f"{timing.region_text(region)}: {region.reason}.", most=2)
        screen.add(lines, FALLBACK_CAUSE + number, "pinned region")


def add_findings(screen: Screen, report: Report, config: Config, says_sizes: bool = False) -> None:
    """A paragraph for each rule, the gravest first.

    With `says_sizes`, the sizes that are missing are left to the line that names the next step.
    """
    findings = wording.open_findings(report, config)
    causes = wording.causes_of(findings)
    if report.headline:
        screen.add(screen.wrapped((report.headline, "yellow"), indent=2), GRAVE_CAUSE, "note")
    if settled := _settled_by_opset(report, causes):
        count = counted(sum(len(cause.findings) for cause in settled), "finding")
        fixes = screen.some_of(dict.fromkeys(c.first.fix or "" for c in settled), FIXES_NAMED)
        text = f"Converting the model to opset {report.to_opset} settles {count}"
        screen.say(text, ("; fix: ", "dim"), (fixes, "green"), indent=2)
    is_sized = all(finding.fix != BIND_SHAPES for finding in findings)
    by_rule: dict[object, list[Cause]] = {}
    for cause in (cause for cause in causes if screen.uncut or cause not in settled):
        key = cause.first.verdict, cause.label, bool(cause.first.fix)
        by_rule.setdefault(key, []).append(cause)
    for number, alike in enumerate(sorted(by_rule.values(), key=_urgency)):
        cause, first = alike[0], alike[0].first
        label = (f"{first.verdict.value}[{cause.label}] ", VERDICT_STYLES[first.verdict.value])
        remedy = _remedy(screen, alike, is_sized)
        lines = screen.wrapped(label, (_nodes(screen, alike), "bold"), *remedy, indent=2, most=2)
        if screen.uncut or not (says_sizes and first.fix == BIND_SHAPES):
            lines += screen.wrapped(cause.reason, indent=4, hang=0, most=2 + 2 * (not number))
        rank = GRAVE_CAUSE if first.verdict is Verdict.FAILS else FALLBACK_CAUSE + number
        screen.add(lines, rank, "cause")
        for each in alike if screen.uncut else ():
            _add_particulars(screen, each, report, says_reason=each.reason != cause.reason)
    if accepted := len(report.findings) - len(findings):
        screen.say(f"{counted(accepted, 'finding')} accepted in pyproject.toml.", indent=2)


def _add_particulars(screen: Screen, cause: Cause, report: Report, says_reason: bool) -> None:
    """Where a cause is, what it costs, and what its fix adds or why there is none."""
    first = cause.first
    place = f"{', first' * (len(cause.nodes) > 1)} at {first.node}" if cause.nodes else ""
    fix = f"{first.fix} ({cause.fix_terms})" if cause.fix_terms else first.fix
    facts = cause.reason * says_reason, cause.cost, fix or wording.no_fix_text(cause, report)
    if any(facts):
        screen.detail(f"- {cause.title}{place}: ", "; ".join(filter(None, facts)), indent=4)
    for finding in cause.findings[not first.tail :] if screen.lists_nodes else ():
        differs = "" if finding.reason == cause.reason else f": {finding.reason}"
        screen.detail((f"also {finding.node or 'the model'}{differs}", "dim"), indent=6)


def _settled_by_opset(report: Report, causes: list[Cause]) -> list[Cause]:
    """The causes that one sentence on the opset can stand for: all, if that patch leaves none."""
    converted = [cause for cause in causes if cause.first.fix == CONVERT_OPSET]
    leaves_none = all(
        f.fix not in (None, BIND_SHAPES) and not needs_consent(f.fix, f.exactness)
        for cause in causes
        for f in cause.findings
    )
    settled = causes if leaves_none and 2 * len(converted) >= len(causes) else converted
    return settled if report.to_opset and converted and len(settled) > _FEW_CAUSES else []


def _urgency(alike: Sequence[Cause]) -> tuple[bool, bool, bool]:
    """First what stops the model, then missing sizes, then what `patch` cannot settle."""
    first = alike[0].first
    return first.verdict is not Verdict.FAILS, first.fix != BIND_SHAPES, bool(first.fix)


def _nodes(screen: Screen, alike: Sequence[Cause]) -> str:
    if len(alike) == 1:
        only = alike[0].nodes[0] if len(alike[0].nodes) == 1 and not screen.uncut else None
        return alike[0].title + (f" at {shortened(only)}" if only else "")
    counts = Counter(finding.op or "whole model" for cause in alike for finding in cause.findings)
    return screen.some_of(op + f" x {count:,}" * (count > 1) for op, count in counts.items())


def _remedy(screen: Screen, alike: Sequence[Cause], is_sized: bool) -> list[Part]:
    if not alike[0].first.fix:
        is_settled = is_sized and alike[0].first.why_no_fix != NEEDS_PATCH
        return [("; no fix", "dim")] if is_settled else []
    if all(cause.first.fix == PIN for cause in alike):
        return [("; patch pins it to the fallback", "dim")]
    loose = {cause.first.fix: cause.exactness is Exactness.APPROXIMATE for cause in alike}
    names = screen.some_of((f"{fix}{' (approximate)' * asks}" for fix, asks in loose.items()), 2)
    return [("; fix: ", "dim"), (names, "yellow" if any(loose.values()) else "green")]


def add_time(screen: Screen, report: Report) -> None:
    """Where the estimated time goes."""
    for sentence in timing.sentences(report) if screen.uncut else ():
        screen.detail(sentence, indent=2)


def add_notes(screen: Screen, notes: Iterable[str], reports: Sequence[Report]) -> None:
    """Then the reports' own notes. Among several targets, one that is not for all names its own."""
    screen.gap()
    owners: dict[str, list[str]] = {note: [] for note in notes}
    for report in reports:
        for note in report.notes:
            owners.setdefault(note, []).append(report.target)
    for note, targets in owners.items():
        on = f" on {' and '.join(dict.fromkeys(targets))}" * (0 < len(targets) < len(reports))
        if wording.is_warning(note):
            screen.say((f"warning{on}: ", "bold red"), note)
        elif isinstance(note, Detail):
            screen.detail((f"note{on}: ", "cyan"), note)
        else:
            screen.add(screen.wrapped((f"note{on}: ", "cyan"), note, most=3), NOTE, "note")
