"""The screen of `scan`: a verdict for each target, and then the findings, the gravest first."""

from collections.abc import Sequence

from opcheck.cli.context.config import Config
from opcheck.cli.render import wording
from opcheck.cli.render.findings import (
    add_findings,
    add_notes,
    add_pins,
    add_time,
    add_verdicts,
    standing_text,
)
from opcheck.cli.render.screen import FALLBACK_CAUSE, HINT, Screen
from opcheck.cli.text import counted, path_text
from opcheck.core.results import Finding, Report, ScanResult
from opcheck.core.rewrite.steps import BIND_SHAPES, needs_consent
from opcheck.core.target.protocol import Verdict


def add_scan(screen: Screen, result: ScanResult, config: Config) -> None:
    for part in result.parts:
        add_scan(screen, part, config)
    if result.parts:
        add_notes(screen, result.notes, ())
        return
    reports, several = result.targets, len(result.targets) > 1
    # A sum over several targets would say little, since a user has only some of them.
    summary = counted(reports[0].nodes, "node") if several else _outlook(reports[0], config)
    screen.say((f"{path_text(result.model)}: {summary}.", "bold"))
    add_verdicts(screen, reports)
    if screen.uncut:
        screen.gap()
        titles = [f"{report.target} {report.version}" for report in reports]
        screen.add(screen.out.columns(["", *titles], [*wording.figures(reports)]))
    found = [finding for report in reports for finding in wording.open_findings(report, config)]
    says_sizes = sum(finding.fix == BIND_SHAPES for finding in found) == 1
    for report in sorted(reports, key=lambda each: wording.outcome(each)[1] is not Verdict.FAILS):
        screen.gap()
        outlook = _outlook(report, config) * (several and bool(report.findings))
        standing = standing_text(report) * bool(report.findings or report.estimate)
        if outlook or standing:
            is_repeated = [each.target for each in reports].count(report.target) > 1
            name = report.target + f" {report.version}" * is_repeated
            screen.say((f"On {name}: ", "bold"), f"{outlook or standing}.")
        if outlook and standing:
            screen.add(screen.wrapped(f"{standing}.", indent=2), FALLBACK_CAUSE, "note")
        add_pins(screen, report)
        add_findings(screen, report, config, says_sizes)
        add_time(screen, report)
        if report.cut_at:
            screen.add(screen.wrapped(wording.cut_text(report), indent=2, most=9), HINT, "hint")
    add_notes(screen, (), reports)
    screen.count_the_rest_here()
    screen.gap()


def _outlook(report: Report, config: Config) -> str:
    """How many findings there are, and how many of them `patch` settles."""
    findings: Sequence[Finding] = wording.open_findings(report, config)
    if not findings:
        return "every finding is accepted" if report.findings else "no findings"
    found = counted(len(findings), "finding")
    if any(finding.fix == BIND_SHAPES for finding in findings):
        return f"{found}, some of which depend on its free sizes"
    fixed = sum(bool(f.fix) and not needs_consent(f.fix, f.exactness) for f in findings)
    loosely = sum(needs_consent(f.fix, f.exactness) for f in findings)
    share = {0: "none", len(findings): "all" if findings[1:] else "it"}.get(fixed, f"{fixed:,}")
    more = f", and {loosely:,} with --allow-approximate" * bool(loosely)
    return f"{found}; patch settles {share}{more}"
