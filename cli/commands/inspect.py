"""`opcheck inspect`."""

import typer

from opcheck.cli.commands import options
from opcheck.cli.commands.declared import given


def inspect(
    context: typer.Context,
    model: options.OptionalModel = None,
    target: options.OneTarget = None,
) -> int:
    """Browse the graph and its findings, and choose fixes.

    A full-screen program; ? lists its keys. With no terminal it prints the summary.
    """
    from opcheck.cli.context.task import choose_task
    from opcheck.cli.inspector.launch import run_inspector

    return run_inspector(
        choose_task(model, target, given(context, "options"), given(context, "flags"))
    )
