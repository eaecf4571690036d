"""`opcheck reduce`."""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import options
from opcheck.cli.commands.declared import given


def reduce(
    context: typer.Context,
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="OUT", help="Its inputs go beside it, as .npz."),
    ],
    model: options.OptionalModel = None,
    target: options.OneTarget = None,
    as_json: options.AsJson = False,
) -> int:
    """Write the smallest part that a target still gets wrong, for a bug report.

    Weights and inputs become random numbers wherever it fails with those too. Exits with 2 if
    nothing fails.
    """
    from opcheck.cli.context.task import choose_task
    from opcheck.cli.progress import show_progress
    from opcheck.cli.render.console import Output
    from opcheck.cli.render.reduce import print_reduce
    from opcheck.cli.streams import jsonable, print_json
    from opcheck.targets.reducing import reduce_model

    task = choose_task(model, target, given(context, "options"), given(context, "flags"))
    with show_progress() as progress:
        result = reduce_model(task, output, progress)
    if as_json:
        print_json(jsonable(result))
    else:
        print_reduce(Output(), result)
    return 0
