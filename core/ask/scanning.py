"""Scan a file for several targets, while the runtime of one that is installed loads it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from opcheck.core.ask.installed import InstalledRuntime, asked_member, python_of
from opcheck.core.ask.workload import Effort
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.scan import scan
from opcheck.core.progress import Progress
from opcheck.core.resize.sized import load_sized
from opcheck.core.results import Report
from opcheck.core.run.runner import open_runner
from opcheck.core.target.protocol import Target

_PATIENCE = 20.0  # seconds for one answer, after which the rules have to do


def scan_file(
    path: Path,
    shapes: Sequence[str],
    targets: Sequence[Target],
    installed: Target,
    progress: Progress,
) -> tuple[Report, ...]:
    """`installed` has the rules of opcheck's own runtime."""
    here = next(filter(asked_member, targets), None)
    with ExitStack() as stack:
        if here:  # first, so that it starts while the model is read
            runner = stack.enter_context(open_runner(python_of(here), light=True))
            stack.enter_context(runner.shipped.waiting(_PATIENCE))
        sized = load_sized(path, shapes, approximate=True)
        model, reports = sized.judged, {}
        if here:
            runtime = InstalledRuntime(runner, here, installed, Choices(), None)
            file = runner.scratch.write(model) if sized.is_resized else path
            answered = runtime.begin(model, file, Effort.GLANCE)
        for target in (target for target in targets if not asked_member(target)):
            progress(f"Scanning for {target.name}")
            reports[id(target)] = scan(model, target)
        if here:
            progress(f"Scanning for {here.name}")
            answer = answered()
            report = answer.reported(scan(model, answer.corrected(here), answer.placement))
    found = (sized.reported(reports.get(id(target)) or report) for target in targets)
    return tuple(replace(each, notes=(*sized.notes, *each.notes)) for each in found)
