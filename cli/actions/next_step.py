"""The command that a user most likely wants after a result."""

from typing import NamedTuple

from opcheck.cli.context.task import Task
from opcheck.cli.render.wording import cut_flags, open_findings
from opcheck.cli.text import shell_text
from opcheck.core.io.stamp import CACHE, side_file_path
from opcheck.core.plan.estimate import ms_words
from opcheck.core.plan.scan import is_unsuited
from opcheck.core.results import Finding, PatchResult, Report, ScanResult
from opcheck.core.rewrite.steps import BIND_SHAPES, STRIP_QUANTIZATION, needs_consent
from opcheck.core.target.invalid import RUNTIME_REFUSAL
from opcheck.core.target.rule import Verdict

_SIZES_NAMED = 3


class Advice(NamedTuple):
    command: str | None = None
    caveat: str | None = None  # said just before it


def after_scan(task: Task, result: ScanResult) -> Advice:
    """Patch for the first target that it mends or the one with most to gain, else look closer."""
    reports = dict(zip(task.judged, result.targets, strict=True))
    found = {name: open_findings(report, task.config) for name, report in reports.items()}
    gains = {
        name: _fixable(findings) if task.targets or _is_promising(reports[name]) else []
        for name, findings in found.items()
    }

    broken = (name for name in gains if any(f.verdict is Verdict.FAILS for f in gains[name]))
    name = next(broken, None) or max(found, key=lambda n: (len(gains[n]), len(found[n])))
    together, task, fixable = task, task.for_target(name), gains[name]
    samples = _missing_samples(task, name, found[name])
    if not (fixable or samples):
        return Advice(task.command("inspect") if found[name] and together.targets else None)
    if together.targets:  # those that were named are to run one file
        task, fixable = together, [finding for each in gains.values() for finding in each]
    if {needs_consent(f.fix, f.exactness) for f in fixable if f.fix != BIND_SHAPES} == {True}:
        task = task.with_flags(allow_approximate=True)
    caveats = _missing_sizes(name, found[name]), samples
    return Advice(task.command("patch"), " ".join(filter(None, caveats)) or None)


def _is_promising(report: Report) -> bool:
    """Whether to suggest a target that was not named: it suits the model, and can run it."""
    stops = any(finding.verdict is Verdict.FAILS and not finding.fix for finding in report.findings)
    return not (stops or is_unsuited(report))


def _missing_samples(task: Task, target: str, findings: list[Finding]) -> str | None:
    """INT8 needs scales, from Q/DQ nodes, from an earlier patch or from samples."""
    int8 = target.lower().startswith("dla") and task.options.get("precision") == "int8"
    quantized = any(finding.fix == STRIP_QUANTIZATION for finding in findings)
    if not int8 or quantized or task.flags["inputs"] or side_file_path(task.model, CACHE).is_file():
        return None
    return "INT8 needs samples: add --inputs FOLDER, and for images --mean and --std."


def _missing_sizes(target: str, findings: list[Finding]) -> str | None:
    """A command with letters for sizes would not run, so they are said beside it."""
    flags = list(dict.fromkeys(flag for finding in findings for flag in finding.sizes or ()))
    if not flags:
        return None
    more = f" and {len(flags) - _SIZES_NAMED} more" * (len(flags) > _SIZES_NAMED)
    named = " ".join(flags[:_SIZES_NAMED]) + more
    return f"{target} needs sizes: add {named} with your numbers. In a terminal, patch asks."


def after_patch(task: Task, result: PatchResult) -> str | None:
    """The next command, if the patch is not done."""
    left = [finding for each in result.targets for finding in each.after.findings]
    stops = any(f.verdict is Verdict.FAILS or f.rule == RUNTIME_REFUSAL.name for f in left)
    if result.output and not stops and not any(finding.sizes for finding in left):
        return None
    if result.refused:
        return None
    if result.is_changed and not result.output:
        return task.with_flags(dry_run=False).command("patch", "--yes")
    remaining = [f for each in result.targets for f in open_findings(each.after, task.config)]
    approximate = any(needs_consent(f.fix, f.exactness) for f in remaining)
    if approximate and not task.flags["allow_approximate"]:
        return task.with_flags(allow_approximate=True).command("patch", "--yes")
    if not remaining:
        return None
    if len(task.targets) > 1:
        worst = max((each.after for each in result.targets), key=lambda r: len(r.findings))
        task = task.for_target(f"{worst.target}@{worst.version}")
    return task.command("inspect")


def other_patches(task: Task, result: PatchResult) -> list[str]:
    """A hint on each patch that is worth a look: with the other `--prefer`, or without the tail."""
    hints = []
    if result.other_preference_differs and result.after.estimate and not result.refused:
        other = "device" if task.flags["prefer"] == "time" else "time"
        aim = "Slower, with the most on the device"
        aim = "Quicker, with more on the fallback" if other == "time" else aim
        if (ms := result.other_preference_ms) is not None:
            aim += f" (estimated {ms_words(ms)}, not {ms_words(result.after.estimate.ms)})"
        hints.append(f"{aim}: add --prefer {other}")
    if result.after.cut_at and result.before.cut_at and not task.flags["outputs"]:
        hints.append(f"Without the tail: add {shell_text(*cut_flags(result.before))}")
    return hints


def _fixable(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.fix]
