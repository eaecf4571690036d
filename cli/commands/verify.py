"""`opcheck verify`."""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import options
from opcheck.cli.commands.declared import given


def verify(
    context: typer.Context,
    original: Annotated[Path, typer.Argument(metavar="ORIGINAL", help="The model to trust.")],
    other: Annotated[
        Path, typer.Argument(metavar="OTHER", help="A model made from it, by hand or by any tool.")
    ],
    as_json: options.AsJson = False,
) -> int:
    """Check that two models give the same answers, and name the first tensor where they part.

    Exits with 0 if they agree, and 3 if they differ or could not be compared.
    """
    from opcheck.cli.context.config import config_for
    from opcheck.cli.context.task import with_settings
    from opcheck.cli.progress import show_progress
    from opcheck.cli.render.console import Output
    from opcheck.cli.render.verify import print_verify
    from opcheck.cli.streams import jsonable, print_json
    from opcheck.targets import api
    from opcheck.targets.invocation import Invocation

    typed, config = given(context, "flags"), config_for(original)
    asked = Invocation(original, flags=with_settings(typed, config), preset=config.flags)
    flags = {**typed, "inputs": asked.samples}  # of the settings, it takes only the samples
    with show_progress() as progress:
        result = api.verify(original, other, progress=progress, **flags)
    if as_json:
        print_json(jsonable(result))
    else:
        print_verify(Output(), result)
    return result.exit_code
