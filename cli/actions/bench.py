"""Run a benchmark and show the result."""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path

from opcheck.cli.context.job import Job
from opcheck.cli.progress import show_progress
from opcheck.cli.render.bench import print_bench
from opcheck.cli.render.bench_wording import DEVICE_NAMES
from opcheck.cli.render.console import Output
from opcheck.cli.streams import jsonable, print_json, remark
from opcheck.core.bench.builder import BenchSettings
from opcheck.core.progress import Progress
from opcheck.targets.benchmarking import bench
from opcheck.targets.options import TargetOptions


def run_bench(
    job: Job,
    settings: BenchSettings,
    *,
    inputs: Path | None,
    target_was_named: bool,
    precision_was_named: bool,
    as_json: bool,
    report: Path | None,
) -> int:
    if report:
        from opcheck.cli.report.files import check_report_path, write_bench_report

        check_report_path(report, job, inputs, settings.save_engine, settings.calibration)
    as_patched = job.options == TargetOptions() and not precision_was_named
    with _progress(settings) as progress:
        result = bench(
            job.model,
            job.patched,
            target=job.target,
            shapes=job.shapes,
            inputs=inputs,
            options=None if as_patched else job.options,
            settings=settings,
            cpu_stands_in=not target_was_named,
            progress=progress,
        )
    if report:
        write_bench_report(report, job, result)
    if as_json:
        print_json(jsonable(result))
        return result.exit_code
    out = Output()
    print_bench(out, result)
    if result.stand_in:
        again = replace(job, targets=(job.target or result.target,)).bench_command(job.patched)
        where = " --on USER@JETSON" if result.target == "dla" else ""
        out.command(f"To time {DEVICE_NAMES[result.target]}", again + where)
    return result.exit_code


def _progress(settings: BenchSettings) -> contextlib.AbstractContextManager[Progress]:
    """A spinner would draw over ssh's question for a password."""
    if settings.on and sys.stderr.isatty():
        return contextlib.nullcontext(lambda step: remark(f"{step[:1].upper()}{step[1:]}..."))
    return show_progress()
