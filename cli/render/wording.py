"""The sentences about results that the terminal, the inspector and the reports share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opcheck.cli.context.config import Config
from opcheck.cli.render import timing
from opcheck.cli.text import (
    EXACTNESS_WORDS,
    byte_text,
    counted,
    error_text,
    layers_text,
    macs_text,
    path_text,
    shell_text,
    some_of,
)
from opcheck.core.describe.outcome import outcome as outcome
from opcheck.core.plan.remedies import DO_NOT_PAY
from opcheck.core.results import (
    Alarm,
    AppliedFix,
    Finding,
    PatchResult,
    Report,
    Verification,
    group_by_cause,
)
from opcheck.core.rewrite.exactness import Exactness, weakest
from opcheck.core.rewrite.steps import BIND_SHAPES, needs_consent
from opcheck.core.target.protocol import Verdict
from opcheck.targets.flags import flags_of

CUT_EFFECT = "ends the model before its tail, which your own code then computes."


@dataclass(frozen=True)
class Cause:
    """Findings with one cause."""

    findings: Sequence[Finding]

    @property
    def first(self) -> Finding:
        return self.findings[0]

    @property
    def nodes(self) -> list[str]:
        return [finding.node for finding in self.findings if finding.node is not None]

    @property
    def label(self) -> str:
        return "tail" if self.first.tail else self.first.rule

    @property
    def reason(self) -> str:
        if not self.first.tail:
            return self.first.reason
        ops = dict.fromkeys(finding.op or "" for finding in self.findings)
        return f"the model ends in steps that the target does not run: {some_of(ops, 8)}"

    @property
    def title(self) -> str:
        if self.first.tail:
            return counted(len(self.findings), "node")
        if self.first.op is None:
            return "whole model"
        return self.first.op + (f" x {len(self.findings):,}" if len(self.findings) > 1 else "")

    @property
    def exactness(self) -> Exactness:
        return weakest(*(f.exactness for f in self.findings if f.exactness))

    @property
    def cost(self) -> str:
        """Empty if the group copies nothing of its own."""
        count = sum(finding.hand_overs for finding in self.findings)
        size = sum(finding.transfer_bytes for finding in self.findings)
        copied = f", {byte_text(size)} copied" if size else ""
        return counted(count, "hand-over") + copied if count else ""

    @property
    def fix_terms(self) -> str:
        """How exact the fix is and what it adds."""
        terms = [EXACTNESS_WORDS[self.exactness.value]] if self.first.exactness else []
        added = [f.added_nodes for f in self.findings if f.added_nodes is not None]
        if added:
            each = len(added) > 1 and len(set(added)) == 1 and added[0] != 0
            terms.append(layers_text(added[0]) + " each" if each else layers_text(sum(added)))
        return ", ".join(terms)


def causes_of(findings: Sequence[Finding]) -> list[Cause]:
    return [Cause(group) for group in group_by_cause(list(findings))]


def open_findings(report: Report, config: Config) -> list[Finding]:
    """The findings that the project has not accepted."""
    return [f for f in report.findings if not config.accepts(report, f)]


def no_fix_text(group: Cause, report: Report) -> str:
    if group.first.tail:
        return "no fix that pays; --all gives each node's reason"
    if not group.nodes and group.first.verdict is not Verdict.FAILS:
        return ""  # it goes with the fixes for its nodes, or its reason says what to do
    if any(finding.fix == BIND_SHAPES for finding in report.findings):
        return "no fix while sizes are free; --shape may give one"
    whys = list(dict.fromkeys(f.why_no_fix for f in group.findings if f.why_no_fix))
    why = f": {whys[0]}{' (at the first)' * (len(whys) > 1)}" if whys else ""
    if group.first.verdict is not Verdict.FALLBACK or not report.fallback:
        return f"no fix{why}"
    stays = "they stay" if len(group.nodes) > 1 else "it stays"
    return f"no fix, so {stays} on the {report.fallback}{why}"


def copied_text(report: Report) -> str:
    """Bytes copied between the device and its fallback in one run."""
    if all(transfer.bytes is not None for transfer in report.transfers):
        return byte_text(report.transfer_bytes)
    return f"over {byte_text(report.transfer_bytes)}" if report.transfer_bytes else "size not fixed"


def figures(reports: Sequence[Report]) -> list[list[str]]:
    """Rows of a table with a column for each report, without those that are all zero."""
    return placement_figures(reports) + _telling(timing.figures(reports))


def _telling(rows: list[list[str]]) -> list[list[str]]:
    return [row for row in rows if set(row[1:]) - {"0", "0 B", "-"}]


def placement_figures(reports: Sequence[Report]) -> list[list[str]]:
    rows = [
        ["Findings", *(f"{len(r.findings):,}" for r in reports)],
        ["Nodes on the target", *(f"{r.device_nodes:,}" for r in reports)],
    ]
    free = [
        r.nodes
        - r.device_nodes
        - max(r.fallback_nodes, len({*r.pinned, *(f.node for f in r.findings)} - {None}))
        for r in reports
    ]
    if any(report.pinned for report in reports):
        rows.append(["Nodes pinned", *(f"{len(r.pinned):,}" for r in reports)])
    if any(free):
        rows.append(["Nodes folded or free", *(f"{max(count, 0):,}" for count in free)])
    if any(report.fallback for report in reports):
        cells = [
            (f"{r.fallback_nodes:,}", f"{r.partitions:,}", f"{len(r.transfers):,}", copied_text(r))
            if r.fallback
            else ("-",) * 4
            for r in reports
        ]
        labels = ("Nodes that fall back", "Partitions", "Hand-overs", "Copied in each run")
        rows += map(list, zip(labels, *cells, strict=True))
    return [rows[0], *_telling(rows[1:])]


def cut_flags(report: Report) -> list[str]:
    return flags_of("patch")["outputs"].words(report.cut_at)


def cut_command(report: Report) -> str:
    return shell_text("patch", *cut_flags(report))


def cut_text(report: Report) -> str:
    return f"`{cut_command(report)}` {CUT_EFFECT}"


def applied_terms(fix: AppliedFix) -> str:
    return f"{EXACTNESS_WORDS[fix.exactness.value]}, {added_text(fix)}"


def added_text(fix: AppliedFix) -> str:
    terms = [layers_text(fix.added_nodes)]
    if fix.added_macs:
        terms.append(
            f"{'+' if fix.added_macs > 0 else '-'}{macs_text(abs(fix.added_macs))} multiply-adds"
        )
    if fix.added_bytes:
        terms.append(
            f"{'+' if fix.added_bytes > 0 else '-'}{byte_text(abs(fix.added_bytes))} moved"
        )
    return ", ".join(terms)


def verification_text(verification: Verification) -> str:
    """What was compared, against what, and with what result."""
    if verification.passed is None:
        return verification.problem or "Nothing was compared."
    against = f" against {verification.reference}" if verification.reference else ""
    if not verification.passed:
        return f"{verification.problem or 'The outputs differ.'} Compared{against}."
    if sizes := verification.uncompared_sizes:
        later = verification_text(replace(verification, uncompared_sizes=()))
        return (
            f"nothing gives the right answers for {' and '.join(sizes)}, so test it on real data. "
            f"At the old size, the graph gives the original's. After the resizing, {later}"
        )
    outputs = sum(each.passed is True for each in verification.outputs)
    tensors = counted(len(verification.replacements), "replaced tensor")
    on = f" on {counted(verification.samples, 'sample')}" * bool(verification.samples)
    if (
        outputs
        and not verification.replacements
        and all(each.tolerance is None for each in verification.outputs)
    ):
        on = on or " on generated inputs"
        return f"{counted(outputs, 'output')}{on}, within --max-loss of the original."
    if verification.outputs and not (outputs or verification.replacements):
        return "only that it runs; rounding alone moves each output too far to compare it closely."
    if verification.outputs and not outputs:
        return f"only {tensors}, each where it stands, checked{against}; no output was compared."
    compared = counted(outputs, "output") + on + f" and {tensors}" * bool(verification.replacements)
    error = error_text(verification.max_abs_error)
    rest = len(verification.outputs) - outputs
    skipped = f" {counted(rest, 'output')} could not be compared." * bool(rest)
    found = f"largest output error {error}"
    if verification.before_quantizing:
        found = f"loss within --max-loss, and {found} before quantizing"
    return f"{compared} checked{against}; {found}.{skipped}"


def changes(before: Report, after: Report) -> list[list[str]]:
    """The rows of `figures` that a patch sets out to lower, where they have changed."""
    rows = figures([before, after])
    return [row for row in rows if not row[0].startswith("Nodes") and row[1] != row[2]]


def is_warning(note: str) -> bool:
    return isinstance(note, Alarm)


def patch_outcome(result: PatchResult) -> str:
    if result.output:
        checked = "Verified and written" if result.verification.passed else "Written unverified"
        if result.verification.passed and result.verification.uncompared_sizes:
            checked = "Written, with its new size not compared"
        return f"{checked}: {path_text(result.output)}."
    if result.refused:
        return "Refused: nothing was written."
    if result.is_changed:
        return "Dry run: nothing was written."
    return unchanged_text(result)


def unchanged_text(result: PatchResult) -> str:
    found = any(each.before.findings for each in result.targets)
    found |= any(is_warning(note) for each in result.targets for note in each.after.notes)
    return unpaid_text(result) or ("No fix applies." if found else "Nothing to fix.")


def unpaid_text(result: PatchResult) -> str | None:
    found = [finding for each in result.targets for finding in each.before.findings]
    if any(needs_consent(finding.fix, finding.exactness) for finding in found):
        return "Fixes exist, but none pays without an approximate one."
    if any(finding.why_no_fix in DO_NOT_PAY for finding in found):
        return "Fixes exist, but none pays: each would cost more than it saves."
    if any(finding.fix and finding.fix != BIND_SHAPES for finding in found):
        return "Fixes exist, but none pays with these options."
    return None
