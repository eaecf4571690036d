"""`opcheck bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import options
from opcheck.cli.commands.declared import given


def bench(
    context: typer.Context,
    model: options.OptionalModel = None,
    patched: Annotated[
        Path | None,
        typer.Argument(metavar="PATCHED", help="The model to set against it.", readable=False),
    ] = None,
    target: options.OneTarget = None,
    as_json: options.AsJson = False,
    report: options.ReportFile = None,
) -> int:
    """Build models on the real target, check their outputs, and time them.

    After `patch`, it sets the patched model against the original. Exits with 3 if the outputs
    differ, and 4 if the target named in --target is not here or refuses the last model.
    """
    from opcheck.cli.context.task import choose_task
    from opcheck.cli.progress import show_progress
    from opcheck.cli.render.bench import print_bench
    from opcheck.cli.render.console import Output
    from opcheck.cli.streams import is_interactive, jsonable, print_json
    from opcheck.targets import benchmarking
    from opcheck.targets.folders import bench_whole

    typed, settings = given(context, "options"), given(context, "settings")
    task = choose_task(model, target, typed, given(context, "flags"))
    task, samples = replace(task, patched=patched or task.patched), task.samples
    if report:
        from opcheck.cli.report.files import check_report_path, write_bench_report

        used = samples and samples.path, *settings.values()
        check_report_path(report, [task], *used, asks=not as_json and is_interactive())
    # A spinner would draw over ssh's question for a password.
    with show_progress(spin=not benchmarking.remote_machine(settings)) as progress:
        result = bench_whole(
            task.model,
            task.patched,
            target=task.target,
            shapes=task.shapes,
            inputs=samples,
            options=task.options if task.options or typed else None,  # else those of the patch
            settings=settings,
            cpu_stands_in=not target,
            progress=progress,
        )
    task = task.for_target(task.spec_of(result.target))
    if report:
        write_bench_report(report, task, result)
    if as_json:
        print_json(jsonable(result))
        return result.exit_code
    print_bench(Output(), result, task.bench_command())
    return result.exit_code
