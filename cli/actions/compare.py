"""Patch a model for each target and precision in a temporary folder, and tabulate the results."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from opcheck.cli.context.task import Task
from opcheck.cli.progress import show_progress
from opcheck.cli.render.comparison import Deployment, print_comparison
from opcheck.cli.render.console import Output
from opcheck.cli.render.wording import open_findings, outcome
from opcheck.cli.streams import is_interactive, print_json
from opcheck.core.errors import InputError
from opcheck.core.io.described import described_shapes
from opcheck.core.io.load import load
from opcheck.core.io.scratch import scratch_folder
from opcheck.core.io.weights import data_files
from opcheck.core.patch import default_output
from opcheck.core.plan.preview import open_model
from opcheck.core.progress import Counted, Progress
from opcheck.core.quantize.simulation import sharing_surveys
from opcheck.core.results import PatchResult
from opcheck.core.target.protocol import Verdict
from opcheck.targets import benchmarking, registry
from opcheck.targets.options import narrowed
from opcheck.targets.patching import patch_model, target_of, without_idle

_SECONDS_TIMED = 1.0


def run_compare(task: Task, only: str | None, as_json: bool, report: Path | None) -> int:
    host = task.flags.get("on")
    if report:
        from opcheck.cli.report.files import check_report_path, write_compare_report

        check_report_path(report, [task], asks=not as_json and is_interactive())
    specs = tuple(dict.fromkeys(task.judged))
    if host and not any(map(_is_remote, specs)):
        owners = " or ".join(registry.owners("on", "settings"))
        raise InputError(f"--on is for --target {owners}. Add one of those, or leave it out.")
    if not task.shapes:  # INT8 takes these sizes, and the rows must be of one size
        said = described_shapes(open_model(task.model)).values()
        task = task.with_flags(shapes=tuple(said))
    ways, rows = list(_ways(task, specs, only)), []
    # A spinner would draw over ssh's question for a password.
    with show_progress(spin=not host) as progress, sharing_surveys():
        for number, (precision, is_usual, way) in enumerate(ways):
            told = partial(_tell, progress, f"{way.targets[0]} in {precision}", number, len(ways))
            row = Deployment(way.targets[0], precision, ("opcheck", *way.words("patch")))
            try:
                way = without_idle(way, ("max_loss", *way.config.flags))
                row = replace(row, command=("opcheck", *way.words("patch")))
                rows.append(_filled(row, way, host, told))
            except InputError as error:
                if is_usual or len(ways) == 1:  # then another precision is no way out
                    raise
                rows.append(replace(row, problem=str(error)))
    if report:
        write_compare_report(report, task, rows)
    if as_json:
        print_json({"model": task.model, "rows": rows})
    else:
        print_comparison(Output(), task.model, rows)
    return int(not any(row.findings == 0 and not row.problem for row in rows))


def _tell(progress: Progress, way: str, done: int, total: int, step: str) -> None:
    progress(Counted(f"{way}: {step[:1].lower()}{step[1:]}", done, total))


def _ways(task: Task, specs: tuple[str, ...], only: str | None) -> Iterator[tuple[str, bool, Task]]:
    """Each with its precision, and whether that is the first for its target."""
    for spec in specs:
        backend, task_reads = registry.find(spec)[0], task.for_target(spec).reads("precision")
        offered = backend.precisions[: None if task_reads else 1]
        for precision in (narrowed(only) or "fp32",) if only and task_reads else offered:
            is_usual = precision == backend.precisions[0]
            options = {**task.options, "precision": precision}
            if is_usual and "precision" not in task.config.options:
                del options["precision"]
            way = replace(task.for_target(spec), options=options)
            yield precision, is_usual, way.with_flags(output=None)


def _filled(row: Deployment, way: Task, host: str | None, progress: Progress) -> Deployment:
    target = target_of(way)
    with scratch_folder() as folder:
        output = folder / default_output(way.model, target).name
        result = patch_model(way.with_flags(output=output, share_weights=False), progress)
        row = replace(row, title=result.after.title, accuracy=result.accuracy)
        if result.refused:
            return replace(row, verdict="refused", problem=result.verification.problem)
        after, file = result.after, output if result.fixes or result.precision else way.model
        running = after.device_nodes + after.fallback_nodes
        row = replace(
            row,
            verdict=outcome(after)[0],
            findings=len(open_findings(after, way.config)),
            device_share=after.device_nodes / running if running else None,
            bytes=sum(path.stat().st_size for path in (file, *data_files(load(file)))),
        )
        if flags := [flag for finding in after.findings for flag in finding.sizes or ()]:
            row = replace(row, problem=f"It needs sizes: add {' '.join(dict.fromkeys(flags))}.")
        if timed := after.estimate:
            spread = timed.low_ms, timed.high_ms
            row = replace(row, ms=timed.ms, timed="estimated", range_ms=spread, basis=timed.basis)
        return _measured(row, way, result, host, progress)


def _is_remote(spec: str) -> bool:
    return registry.name_of(spec) in registry.owners("on", "settings")


def _measured(
    row: Deployment, way: Task, result: PatchResult, host: str | None, progress: Progress
) -> Deployment:
    """On the board, or on this machine if the row is for the very runtime that is installed."""
    spec, after = way.targets[0], result.after
    here = registry.resolve(registry.HOST.name)
    is_here = (after.target, after.version) == (here.name, here.version)
    fails = any(finding.verdict is Verdict.FAILS for finding in after.findings)
    if fails or not (is_here or (host and _is_remote(spec))):
        return row
    assert result.output
    timed = benchmarking.bench(
        result.output,
        target=spec,
        shapes=way.flags["check_shapes"],
        inputs=way.samples,
        options=way.options,
        settings={"duration": _SECONDS_TIMED, **({} if is_here else {"on": host})},
        progress=progress,
    )
    run = timed.runs[0]
    if timed.exit_code or run.median_ms is None:
        problem = run.error or "Its outputs on the target differ from those on the CPU."
        return replace(row, verdict="fails when built", ms=None, timed=None, problem=problem)
    basis = f"measured on {'this machine' if is_here else host}, with {timed.runtime}"
    return replace(row, ms=run.median_ms, timed="measured", range_ms=None, basis=basis)
