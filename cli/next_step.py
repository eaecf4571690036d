"""The command that a user most likely wants after a result."""

from opcheck.cli.job import Job
from opcheck.cli.wording import open_findings
from opcheck.core.results import Finding, PatchResult, ScanResult
from opcheck.core.rewrite.exactness import Exactness


def after_scan(job: Job, result: ScanResult) -> str:
    """Patch for the target with most to gain, else look at what remains, else time it."""
    names = job.targets if len(job.targets) == len(result.targets) else ()
    names = names or tuple(report.target for report in result.targets)
    found = {
        name: open_findings(report, job.config)
        for name, report in zip(names, result.targets, strict=True)
    }
    name = max(found, key=lambda n: (len(_fixable(found[n])), len(found[n])))
    job, fixable = job.for_target(name), _fixable(found[name])
    if fixable:
        exact = any(finding.exactness is not Exactness.APPROXIMATE for finding in fixable)
        return job.command("patch", *(() if exact else ("--allow-approximate",)))
    return job.command("inspect") if found[name] else job.bench_command()


def after_patch(job: Job, result: PatchResult) -> str | None:
    if result.output:
        return job.bench_command(result.output)
    if open_findings(result.after, job.config) and not result.refused:
        return job.command("inspect")
    return None


def _fixable(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.fix]
