"""`opcheck accept`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import options
from opcheck.cli.commands.declared import given


def accept(
    context: typer.Context,
    models: Annotated[
        list[Path],
        typer.Argument(metavar="MODEL...", help="One or more .onnx or .onnxtxt files."),
    ],
    target: options.TargetNames = None,
) -> int:
    """Write today's findings to pyproject.toml as accepted, so that only new ones fail a scan."""
    from opcheck.cli.actions.scan import run_accept
    from opcheck.cli.context.task import choose_task

    typed = given(context, "flags")
    tasks = [choose_task(model, target, given(context, "options"), typed) for model in models]
    as_typed = replace(tasks[0], targets=tuple(target or ()), flags=typed)
    return run_accept(tasks, as_typed.flag_words("scan"))
