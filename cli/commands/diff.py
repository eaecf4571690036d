"""`opcheck diff`."""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import options


def diff(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The earlier version.")],
    other: Annotated[Path, typer.Argument(metavar="OTHER", help="The later one, from any tool.")],
    verbose: options.Verbose = False,
    as_json: options.AsJson = False,
) -> int:
    """List what changed between two versions of a model.

    New names for nodes and inner tensors, and another order of the nodes, are no change. Exits
    with 0 if nothing changed, and 1 if anything did. `verify` says whether the answers did.
    """
    from opcheck.cli.render.console import Output
    from opcheck.cli.render.diff import add_diff
    from opcheck.cli.render.screen import Screen
    from opcheck.cli.streams import jsonable, print_json
    from opcheck.core.describe.changes import diff_files

    result = diff_files(model, other)
    if as_json:
        print_json(jsonable(result))
    else:
        add_diff(screen := Screen(Output(), verbose), result)
        screen.show()
    return result.exit_code
