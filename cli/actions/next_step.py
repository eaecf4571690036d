"""The command that a user most likely wants after a result."""

from typing import NamedTuple

from opcheck.cli.context.task import Task
from opcheck.cli.render.wording import cut_flags, open_findings
from opcheck.cli.text import command_text, shell_text
from opcheck.core.io.stamp import CACHE, beside
from opcheck.core.plan.estimate import ms_words
from opcheck.core.results import Finding, PatchResult, ScanResult
from opcheck.core.rewrite.steps import BIND_SHAPES, STRIP_QUANTIZATION, needs_consent
from opcheck.core.target.invalid import RUNTIME_REFUSAL
from opcheck.core.target.rule import Verdict


class Advice(NamedTuple):
    command: str
    caveat: str | None = None  # said just before it


def after_scan(task: Task, result: ScanResult, remembered: bool) -> Advice:
    """Patch for the target with most to gain, else look at what remains, else time it."""
    names = task.targets if len(task.targets) == len(result.targets) else ()
    names = names or tuple(report.target for report in result.targets)
    found = {
        name: open_findings(report, task.config)
        for name, report in zip(names, result.targets, strict=True)
    }
    name = max(found, key=lambda n: (len(_fixable(found[n])), len(found[n])))
    together, task, fixable = task, task.for_target(name), _fixable(found[name])
    samples = _missing_samples(task, name, found[name])
    if fixable or samples:
        if together.targets:  # those that were named are to run one file
            task, fixable = together, [f for each in found.values() for f in _fixable(each)]
        asks = {needs_consent(f.fix, f.exactness) for f in fixable if f.fix != BIND_SHAPES}
        if asks == {True}:
            task = task.with_flags(allow_approximate=True)
        command = task.command("patch")
        return Advice(
            command, " ".join(filter(None, (_missing_sizes(found[name]), samples))) or None
        )
    if found[name]:
        return Advice(task.command("inspect"))
    return Advice(command_text(*task.bench_words(None, remembered)))


def _missing_samples(task: Task, target: str, findings: list[Finding]) -> str | None:
    """INT8 needs scales, from Q/DQ nodes, from an earlier patch or from samples."""
    int8 = target.lower().startswith("dla") and task.options.get("precision") == "int8"
    quantized = any(finding.fix == STRIP_QUANTIZATION for finding in findings)
    if not int8 or quantized or task.flags["inputs"] or beside(task.model, CACHE).is_file():
        return None
    return "INT8 needs samples: add --inputs FOLDER, and for images --mean and --std."


def _missing_sizes(findings: list[Finding]) -> str | None:
    """A command with letters for sizes would not run, so they are said beside it."""
    flags = dict.fromkeys(flag for finding in findings for flag in finding.sizes or ())
    if not flags:
        return None
    return f"It needs sizes: add {' '.join(flags)} with your numbers. In a terminal, patch asks."


def after_patch(task: Task, result: PatchResult, remembered: bool) -> str | None:
    left = [finding for each in result.targets for finding in each.after.findings]
    stops = any(f.verdict is Verdict.FAILS or f.rule == RUNTIME_REFUSAL.name for f in left)
    if result.output and not stops and not any(finding.sizes for finding in left):
        return command_text(*task.bench_words(result.output, remembered))
    if result.refused:
        return None
    if result.fixes and not result.output:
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
        aim = "For the least time" if other == "time" else "Slower, with the most on the device"
        if (ms := result.other_preference_ms) is not None:
            aim += f" (estimated {ms_words(ms)}, not {ms_words(result.after.estimate.ms)})"
        hints.append(f"{aim}: add --prefer {other}")
    if result.after.cut_at and result.before.cut_at and not task.flags["outputs"]:
        hints.append(f"Without the tail: add {shell_text(*cut_flags(result.before))}")
    return hints


def _fixable(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.fix]
