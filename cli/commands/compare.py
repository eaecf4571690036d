"""`opcheck compare`."""

import typer

from opcheck.cli.commands import options
from opcheck.cli.commands.declared import given


def compare(
    context: typer.Context,
    model: options.OptionalModel = None,
    target: options.TargetNames = None,
    as_json: options.AsJson = False,
    report: options.ReportFile = None,
) -> int:
    """Set the ways to deploy a model side by side: a row for each target and precision.

    It writes no model. Exits with 0 if some row leaves no finding, and 1 if none does.
    """
    from opcheck.cli.actions.compare import run_compare
    from opcheck.cli.context.task import choose_task

    typed = given(context, "options")
    task = choose_task(model, target, typed, given(context, "flags"))
    return run_compare(task, typed.get("precision"), as_json, report)
