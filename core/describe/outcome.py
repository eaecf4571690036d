"""A report's verdict in a few words."""

from opcheck.core.passes.shared_scales import SHARED_SCALE
from opcheck.core.results import Report
from opcheck.core.run.overflow import LOSS, OVERFLOW
from opcheck.core.target.protocol import Verdict


def outcome(report: Report) -> tuple[str, Verdict | None]:
    """A few words on the whole report, and the gravest verdict in it."""
    verdicts = {finding.verdict for finding in report.findings}
    if failing := {f.rule for f in report.findings if f.verdict is Verdict.FAILS}:
        harms = {
            OVERFLOW.name: "overflows",
            LOSS.name: "loses accuracy",
            SHARED_SCALE.name: "loses its scores",
        }
        return harms[min(failing)] if failing <= harms.keys() else "won't run", Verdict.FAILS
    if Verdict.FALLBACK in verdicts:
        return f"falls back to {report.fallback or 'the host'}", Verdict.FALLBACK
    return ("undecided", Verdict.UNKNOWN) if verdicts else ("runs", None)
