"""`opcheck scan`."""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import options


def scan(
    models: Annotated[
        list[Path],
        typer.Argument(metavar="MODEL...", help="One or more .onnx or .onnxtxt files."),
    ],
    target: options.TargetNames = None,
    shape: options.Shapes = None,
    everything: Annotated[bool, typer.Option("--all", help="List every cause and node.")] = False,
    as_json: options.AsJson = False,
    report: options.ReportFile = None,
    precision: options.Precision = None,
    device: options.Device = None,
    standalone: options.Standalone = False,
    log: options.BuildLog = None,
    lacks: options.Lacks = None,
) -> int:
    """Find the nodes that a target won't run.

    Exits with 0 if there are no findings, and 1 if there are.
    """
    from opcheck.cli.actions.scan import run_scan
    from opcheck.cli.context.job import choose_job, target_flags

    flags = target_flags(precision, device, standalone, log, lacks)
    jobs = [choose_job(model, target, shape, flags) for model in models]
    return run_scan(jobs, as_json, report, everything)
