"""A scan as text: the targets side by side, then each one's findings."""

from collections import Counter
from collections.abc import Sequence

from opcheck.cli.context.config import Config
from opcheck.cli.render import timing, wording
from opcheck.cli.render.console import EXACTNESS_STYLES, VERDICT_STYLES, Output, Part, styled
from opcheck.cli.text import counted, path_text, some_of
from opcheck.core.results import Report, ScanResult
from opcheck.core.rewrite.steps import BIND_SHAPES, CONVERT_OPSET, needs_consent
from opcheck.targets.registry import find

GROUPS_SHOWN = 12
FEW_CAUSES = 3


def print_scan(out: Output, result: ScanResult, config: Config, everything: bool = False) -> None:
    reports = result.targets
    out.say((path_text(result.model), "bold"), f": {counted(reports[0].nodes, 'node')}")
    out.print()
    print_figures(out, [f"{report.target} {report.version}" for report in reports], reports)
    for report in reports:
        out.print()
        out.heading(report.target, report.title, report.basis)
        print_findings(out, report, config, everything)
        print_estimate(out, report, indent=2)


def print_figures(out: Output, titles: Sequence[str], reports: Sequence[Report]) -> None:
    verdicts: list[Part] = ["Verdict"]
    for words, verdict in map(wording.outcome, reports):
        verdicts.append((words, VERDICT_STYLES[verdict.value] if verdict else "bold green"))
    bases = list(map(basis_mark, reports))
    marks: list[Part] = ["", *((basis, "dim") for basis in bases)]
    out.table(["", *titles], [verdicts, *[marks] * any(bases), *wording.figures(reports)])


def basis_mark(report: Report) -> str:
    backend = find(report.target)[0]
    is_asked = backend.asks or report.basis.startswith("asked")
    return "(asked)" if is_asked else "(predicted)" * backend.predicts


def print_findings(out: Output, report: Report, config: Config, everything: bool = False) -> None:
    findings = wording.open_findings(report, config)
    groups = wording.groups_of(findings)
    settled = [] if everything else settled_by_opset(report, groups)
    groups = [group for group in groups if group not in settled]
    shown = groups if everything or len(groups) <= GROUPS_SHOWN + 1 else groups[:GROUPS_SHOWN]
    if report.headline:
        out.say((report.headline, "bold yellow"), indent=2)
    if not report.findings:
        out.say(("No findings.", "green"), indent=2)
    if settled:
        _print_settled(out, report, settled, is_all=not groups)
    for group in shown:
        out.print()
        _print_group(out, group, report, everything)
    hidden, accepted = groups[len(shown) :], len(report.findings) - len(findings)
    if shown and (hidden or accepted or report.notes):
        out.print()
    if hidden:
        count = counted(sum(len(group.findings) for group in hidden), "finding")
        out.say(f"{len(hidden)} more causes ({count}) cost less; --all lists them.", indent=2)
    if accepted:
        out.say(f"{counted(accepted, 'finding')} accepted in pyproject.toml.", indent=2)
    for note in (
        filter(wording.is_warning, report.notes) if settled and not groups else report.notes
    ):
        out.note(note, indent=2)
    if report.cut_at:
        out.print(styled("  ", wording.cut_text(report)), soft_wrap=True)


def settled_by_opset(report: Report, groups: list[wording.Cause]) -> list[wording.Cause]:
    """The causes that one sentence can stand for: all, if the same patch leaves none."""
    converted = [group for group in groups if group.first.fix == CONVERT_OPSET]
    leaves_none = all(
        f.fix not in (None, BIND_SHAPES) and not needs_consent(f.fix, f.exactness)
        for group in groups
        for f in group.findings
    )
    settled = groups if leaves_none and 2 * len(converted) >= len(groups) else converted
    return settled if report.to_opset and converted and len(settled) > FEW_CAUSES else []


def _print_settled(out: Output, report: Report, groups: list[wording.Cause], is_all: bool) -> None:
    findings = [finding for group in groups for finding in group.findings]
    which = f"{'all' if is_all else 'these'} {counted(len(findings), 'finding')}"
    ops = Counter(finding.op or "the whole model" for finding in findings)
    fixes = dict.fromkeys(finding.fix or "" for finding in findings)
    out.print()
    helped = f", with {counted(len(fixes) - 1, 'more fix', 'more fixes')}," * (len(fixes) > 1)
    sentence = f"Converting the model to opset {report.to_opset}{helped} settles {which}."
    out.say((sentence, "bold"), indent=2)
    out.say(some_of((f"{op} x {count:,}" for op, count in ops.most_common()), 6), indent=4)
    out.say(
        ("fix: ", "dim"), ", ".join(fixes), ("; --all lists each cause", "dim"), indent=4, hang=5
    )


def print_estimate(out: Output, report: Report, indent: int = 0) -> None:
    for sentence in timing.sentences(report):
        out.say(sentence, indent=indent, hang=2)


def _print_group(out: Output, group: wording.Cause, report: Report, everything: bool) -> None:
    first = group.first
    place = f", {'first ' if len(group.nodes) > 1 else ''}at {first.node}" if group.nodes else ""
    label = (f"{first.verdict.value}[{group.label}]", VERDICT_STYLES[first.verdict.value])
    out.say(label, "  ", (group.title, "bold"), place, indent=2, hang=4)
    out.say(group.reason, indent=4)
    for finding in group.findings[not first.tail :] if everything else ():
        differs = "" if finding.reason == group.reason else f": {finding.reason}"
        out.say((f"also {finding.node or 'the model'}{differs}", "dim"), indent=4, hang=2)
    if group.cost:
        out.say(("cost: ", "dim"), group.cost, indent=4)
    if first.fix:
        name = (first.fix, EXACTNESS_STYLES[group.exactness.value])
        terms = f" ({group.fix_terms})" if group.fix_terms else ""
        out.say(("fix: ", "dim"), name, terms, indent=4, hang=5)
    elif no_fix := wording.no_fix_text(group, report):
        out.say((no_fix, "dim"), indent=4)
