"""Run a benchmark and show the result."""

from pathlib import Path

from opcheck.cli.bench_render import print_bench
from opcheck.cli.job import Job
from opcheck.cli.progress import show_progress
from opcheck.cli.render.console import Output
from opcheck.cli.streams import jsonable, print_json
from opcheck.core.bench.builder import BenchSettings
from opcheck.targets.benchmarking import bench


def run_bench(
    job: Job,
    patched: Path | None,
    settings: BenchSettings,
    inputs: Path | None,
    target_was_named: bool,
    as_json: bool,
    report: Path | None,
) -> int:
    with show_progress() as progress:
        result = bench(
            job.model,
            patched,
            target=job.target,
            shapes=job.shapes,
            inputs=inputs,
            options=job.options,
            settings=settings,
            cpu_stands_in=not target_was_named,
            progress=progress,
        )
    if as_json:
        print_json(jsonable(result))
    else:
        print_bench(Output(), result)
    return result.exit_code
