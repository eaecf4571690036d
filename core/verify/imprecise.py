"""A `rounding` fix that is much worse than the original in float16 counts as approximate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opcheck.core.results import Comparison, Finding, Report, Verification
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step

Imprecise = Mapping[tuple[str, str], Comparison]  # by the fix and the node


def newly_imprecise(found: Verification, known: Imprecise) -> Imprecise:
    poor = {(each.fix or "", each.node or ""): each for each in found.imprecise}
    return {} if found.passed is False else {k: v for k, v in poor.items() if k not in known}


def demoted(steps: Sequence[Step], imprecise: Imprecise) -> list[Step]:
    return [
        replace(step, exactness=Exactness.APPROXIMATE)
        if (step.name, step.node) in imprecise
        else step
        for step in steps
    ]


def relabelled(report: Report, imprecise: Imprecise) -> Report:
    """The report with the imprecise fixes called approximate wherever it offers them."""

    def is_poor(finding: Finding) -> bool:
        node = finding.node or ""  # a new node's name is its origin's, and one part more
        return any((finding.fix, name) in imprecise for name in (node, node.rpartition("/")[0]))

    findings = (
        replace(each, exactness=Exactness.APPROXIMATE) if is_poor(each) else each
        for each in report.findings
    )
    return replace(report, findings=tuple(findings))


def imprecise_notes(imprecise: Imprecise) -> list[str]:
    return [
        f"{each.fix} at node '{each.node}' counts as approximate: in float16 (simulated on the "
        f"CPU) it is off by {each.max_abs_error:.3g}, where {each.tolerance:.3g} is allowed."
        for each in imprecise.values()
    ]
