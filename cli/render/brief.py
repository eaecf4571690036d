"""`scan` and `patch` on one screen: the verdict, before and after, what is left, the files."""

from collections import Counter
from collections.abc import Iterable, Sequence

from opcheck.cli.context.config import Config
from opcheck.cli.render import timing, wording
from opcheck.cli.render.accuracy import accuracy_lines
from opcheck.cli.render.console import VERDICT_STYLES, Part
from opcheck.cli.render.scan import basis_mark, settled_by_opset
from opcheck.cli.render.screen import Screen
from opcheck.cli.render.verification import failures, label_of
from opcheck.cli.text import counted, path_text, shell_text, shortened, some_of
from opcheck.core.plan.estimate import ms_words
from opcheck.core.plan.remedies import NEEDS_PATCH
from opcheck.core.results import AppliedFix, Detail, Finding, PatchResult, Report, ScanResult
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.steps import BIND_SHAPES, PIN, needs_consent
from opcheck.core.target.protocol import Verdict

# The ranks of what may be left out. Each further cause on a target ranks one lower.
_FIRST_CAUSE, _NOTE, _HINT = 1, 3, 2
_FIXES_NAMED = 6


def brief_scan(screen: Screen, result: ScanResult, config: Config) -> None:
    found = [f for report in result.targets for f in wording.open_findings(report, config)]
    all_accepted = not found and any(report.findings for report in result.targets)
    outlook = "every finding is accepted." if all_accepted else _outlook(found)
    screen.say((f"{path_text(result.model)}: {outlook}", "bold"))
    _verdicts(screen, result.targets)
    wanting = [finding for finding in found if finding.fix == BIND_SHAPES]
    for report in result.targets:
        screen.gap()
        if report.findings or report.estimate:
            screen.say((f"On {report.target}: ", "bold"), _standing(report))
        _findings(screen, report, config, says_sizes=len(wanting) == 1)
        if report.cut_at:
            screen.add(screen.wrapped(wording.cut_text(report), indent=2, most=9), _HINT, "hint")
    _notes(screen, (note for report in result.targets for note in report.notes))
    screen.count_the_rest_here()
    screen.gap()


def brief_patch(
    screen: Screen, result: PatchResult, config: Config, dry_run: bool, hints: Sequence[str] = ()
) -> None:
    reports = [each.after for each in result.targets]
    left = [f for report in reports for f in wording.open_findings(report, config)]
    screen.say((f"{path_text(result.model)}: ", "bold"), _patch_verdict(result, left))
    if not result.refused:
        _verdicts(screen, reports)
        screen.gap()
        _before_and_after(screen, result)
    if result.fixes:
        screen.say(("Fixes: ", "bold"), _fix_names(result.fixes), most=2)
    for line in accuracy_lines(result):
        screen.say(line, most=2)
    found = result.verification
    if result.fixes or result.output or result.refused:
        screen.say(label_of(found, "Refused"), wording.verification_text(found), most=6)
        for line in failures(found):
            screen.add(screen.wrapped(line, indent=2, most=1), _NOTE, "difference")
    if result.gain:
        screen.say(("Measured: ", "bold"), timing.gain_text(result.gain), most=2)
    screen.gap()
    for report in () if result.refused else reports:
        if len(reports) > 1 and wording.open_findings(report, config):
            screen.say((f"Left on {report.target}:", "bold"))
        _findings(screen, report, config)
    bounds = (f"{f.name}: {n}" for f in result.fixes if _is_bounded(f) for n in f.notes[:1])
    own = () if result.refused else (note for report in reports for note in report.notes)
    _notes(screen, (*result.notes, *found.notes, *bounds, *own))
    for hint in hints:
        screen.add(screen.wrapped(hint, most=9), _HINT, "hint")
    if result.refused and found.passed is None:
        screen.say("--unverified writes the patch even though it could not be checked.")
    screen.count_the_rest_here()
    screen.gap()
    if result.output:
        files = ", ".join(map(path_text, (result.output, *result.other_files)))
        screen.say("Wrote ", (files, "bold"), most=9)
    elif result.fixes or result.refused or left:
        screen.say("Dry run: nothing was written." if dry_run else "Nothing was written.")
    for program, arguments in () if result.fixes or result.output else (result.build or {}).items():
        screen.command("Build on the device", shell_text(program, *arguments), _HINT)


def _outlook(findings: Sequence[Finding]) -> str:
    if not findings:
        return "no findings."
    found = counted(len(findings), "finding")
    if any(finding.fix == BIND_SHAPES for finding in findings):
        return f"{found}, some of which depend on its free sizes."
    fixed = sum(bool(f.fix) and not needs_consent(f.fix, f.exactness) for f in findings)
    loosely = sum(needs_consent(f.fix, f.exactness) for f in findings)
    share = {0: "none", len(findings): "all" if findings[1:] else "it"}.get(fixed, f"{fixed:,}")
    more = f", and {loosely:,} with --allow-approximate" * bool(loosely)
    return f"{found}; patch settles {share}{more}."


def _patch_verdict(result: PatchResult, left: Sequence[Finding]) -> Part:
    if result.refused:
        return "the patch did not pass its check.", "bold red"
    remain = f"{counted(len(left), 'finding')} {'remain' if left[1:] else 'remains'}."
    if not result.fixes:
        unchanged = wording.unchanged_text(result)
        return (f"{remain} {unchanged}", "bold yellow") if left else (unchanged, "bold green")
    if left:
        return f"patched, but {remain}", "bold yellow"
    return "patched, and no finding remains.", "bold green"


def _verdicts(screen: Screen, reports: Sequence[Report]) -> None:
    rows: list[list[Part]] = []
    for report in reports:
        words, verdict = wording.outcome(report)
        style = VERDICT_STYLES[verdict.value] if verdict else "bold green"
        said = f"{words} {basis_mark(report)}".strip()
        rows.append([f"  {report.target}", (said, style), (report.title, "dim")])
    screen.add(screen.out.columns(["", "", ""], rows))


def _standing(report: Report) -> str:
    placed = _placement(report) if report.fallback else counted(len(report.findings), "finding")
    if report.estimate is None:
        return f"{placed}."
    alone = f", the {report.fallback} alone {ms_words(report.estimate.fallback_only_ms)}"
    return (
        f"{placed}; estimated {timing.range_text(report.estimate)}{alone * bool(report.fallback)}."
    )


def _placement(report: Report) -> str:
    running = max(
        report.device_nodes + report.fallback_nodes, sum(bool(f.node) for f in report.findings)
    )
    pieces = f" in {counted(report.partitions, 'partition')}" * bool(report.device_nodes)
    return f"{report.device_nodes:,} of {counted(running, 'node')}{pieces}"


def _before_and_after(screen: Screen, result: PatchResult) -> None:
    rows: list[list[Part]] = []
    for each in result.targets if result.fixes else ():
        before, after = pair = each.before, each.after
        on = f" on {after.target}" * (len(result.targets) > 1)
        if on and not (before.findings or after.findings or after.estimate):
            continue
        if not after.fallback or not on:
            rows.append([f"Findings{on}", *(f"{len(report.findings):,}" for report in pair)])
        if after.fallback:
            rows.append([f"On {after.target}", *map(_placement, pair)])
        if after.estimate:
            was = ms_words(before.estimate.ms) if before.estimate else "-"
            alone = f", {after.fallback} alone {ms_words(after.estimate.fallback_only_ms)}"
            now = timing.range_text(after.estimate) + alone * bool(after.fallback)
            rows.append(["Estimated time", was, now])
    if rows:
        screen.add(screen.out.columns(["", ("before", "dim"), ("after", "dim")], rows))
    for each in () if result.fixes else result.targets:
        if each.after.findings or each.after.estimate:
            screen.say((f"On {each.after.target}: ", "bold"), _standing(each.after))


def _fix_names(fixes: Sequence[AppliedFix]) -> str:
    """The approximate ones come first, since they are the user's decision."""

    def name(fix: AppliedFix) -> str:
        loose = " (approximate)" * (fix.exactness is Exactness.APPROXIMATE)
        return fix.name + f" x {fix.count:,}" * (fix.count > 1) + loose

    ranked = sorted(fixes, key=lambda fix: fix.exactness is not Exactness.APPROXIMATE)
    return some_of(map(name, ranked), _FIXES_NAMED)


def _is_bounded(fix: AppliedFix) -> bool:
    return fix.name not in (BIND_SHAPES, PIN)


def _findings(screen: Screen, report: Report, config: Config, says_sizes: bool = False) -> None:
    """`says_sizes`: the next step names the sizes that are missing."""
    findings = wording.open_findings(report, config)
    groups = wording.groups_of(findings)
    if report.headline:
        screen.add(screen.wrapped((report.headline, "yellow"), indent=2), _FIRST_CAUSE, "note")
    if settled := settled_by_opset(report, groups):
        count = counted(sum(len(group.findings) for group in settled), "finding")
        fixes = some_of(dict.fromkeys(group.first.fix or "" for group in settled), _FIXES_NAMED)
        text = f"Converting the model to opset {report.to_opset} settles {count}"
        screen.say(text, ("; fix: ", "dim"), (fixes, "green"), indent=2)
    is_sized = all(finding.fix != BIND_SHAPES for finding in findings)
    causes: dict[object, list[wording.Cause]] = {}
    for group in (group for group in groups if group not in settled):
        cause = group.first.verdict, group.label, bool(group.first.fix)
        causes.setdefault(cause, []).append(group)
    for number, alike in enumerate(sorted(causes.values(), key=_urgency)):
        group, first = alike[0], alike[0].first
        label = (f"{first.verdict.value}[{group.label}] ", VERDICT_STYLES[first.verdict.value])
        lines = screen.wrapped(
            label, (_nodes(alike), "bold"), *_remedy(alike, is_sized), indent=2, most=2
        )
        if not (says_sizes and first.fix == BIND_SHAPES):
            lines += screen.wrapped(group.reason, indent=4, hang=0, most=2 + 2 * (not number))
        screen.add(lines, _FIRST_CAUSE + number, "cause")
    if accepted := len(report.findings) - len(findings):
        screen.say(f"{counted(accepted, 'finding')} accepted in pyproject.toml.", indent=2)


def _urgency(alike: Sequence[wording.Cause]) -> tuple[bool, bool, bool]:
    """What stops the model, what it waits for, and then what `patch` cannot settle."""
    first = alike[0].first
    return first.verdict is not Verdict.FAILS, first.fix != BIND_SHAPES, bool(first.fix)


def _nodes(alike: Sequence[wording.Cause]) -> str:
    if len(alike) == 1:
        only = alike[0].nodes[0] if len(alike[0].nodes) == 1 else None
        return alike[0].title + (f" at {shortened(only)}" if only else "")
    counts = Counter(finding.op or "whole model" for group in alike for finding in group.findings)
    return some_of(op + f" x {count:,}" * (count > 1) for op, count in counts.items())


def _remedy(alike: Sequence[wording.Cause], is_sized: bool) -> list[Part]:
    if not alike[0].first.fix:
        is_settled = is_sized and alike[0].first.why_no_fix != NEEDS_PATCH
        return [("; no fix", "dim")] if is_settled else []
    loose = {group.first.fix: group.exactness is Exactness.APPROXIMATE for group in alike}
    names = some_of((f"{fix}{' (approximate)' * asks}" for fix, asks in loose.items()), 2)
    return [("; fix: ", "dim"), (names, "yellow" if any(loose.values()) else "green")]


def _notes(screen: Screen, notes: Iterable[str]) -> None:
    screen.gap()
    for note in dict.fromkeys(notes):
        if wording.is_warning(note):
            screen.say(("warning: ", "bold red"), note)
        elif not isinstance(note, Detail):
            screen.add(screen.wrapped(("note: ", "cyan"), note, most=3), _NOTE, "note")
