"""`opcheck info`."""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import options
from opcheck.cli.commands.declared import given


def info(
    context: typer.Context,
    model: Annotated[
        Path | None,
        typer.Argument(
            metavar="MODEL",
            help="A model, or a folder of them. By default, the last one used in this folder.",
            readable=False,
        ),
    ] = None,
    verbose: options.Verbose = False,
    as_json: options.AsJson = False,
) -> int:
    """Say what a model is: its inputs, outputs, weights, operators and work.

    It reads no weights, and runs nothing.
    """
    from opcheck.cli.context.task import choose_task
    from opcheck.cli.render.console import Output
    from opcheck.cli.render.info import add_info
    from opcheck.cli.render.screen import Screen
    from opcheck.cli.streams import jsonable, print_json
    from opcheck.targets import api

    typed = given(context, "flags")
    if model is None:
        task = choose_task(None, typed=typed)
        model, typed = task.model, {"shapes": task.shapes}
    result = api.info(model, **typed)
    if as_json:
        print_json(jsonable(result))
    else:
        add_info(screen := Screen(Output(), verbose), result)
        screen.show()
    return result.exit_code
