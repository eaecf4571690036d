"""`opcheck scan`."""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import options
from opcheck.cli.commands.declared import given


def scan(
    context: typer.Context,
    models: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="MODEL...",
            help=".onnx or .onnxtxt files, or models' folders. By default, the last one used here.",
        ),
    ] = None,
    target: options.TargetNames = None,
    everything: Annotated[bool, typer.Option("--all", help="List every cause and node.")] = False,
    verbose: options.Verbose = False,
    as_json: options.AsJson = False,
    report: options.ReportFile = None,
) -> int:
    """Find the nodes that a target won't run.

    Exits with 0 if there are no findings, and 1 if there are.
    """
    from opcheck.cli.actions.scan import run_scan
    from opcheck.cli.context.task import choose_task, models_of_settings

    named: list[Path | None] = [*(models or models_of_settings())] or [None]
    tasks = [
        choose_task(model, target, given(context, "options"), given(context, "flags"))
        for model in named
    ]
    return run_scan(tasks, as_json, report, verbose, everything)
