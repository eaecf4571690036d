"""`opcheck explain`."""

from typing import Annotated

import typer

from opcheck.cli.commands import completion, options


def explain(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="An operator (Round), a rule or a fix, in any letter case.",
            autocompletion=completion.topics,
        ),
    ],
    target: options.TargetNames = None,
    as_json: options.AsJson = False,
) -> int:
    """Show the rules and fixes for an operator, with sources."""
    from opcheck.cli.explanation import explanation_json, look_up
    from opcheck.cli.render.console import Output
    from opcheck.cli.render.explain import print_explanation
    from opcheck.cli.streams import print_json

    found = look_up(name, target or ())
    if as_json:
        print_json(explanation_json(found))
    else:
        print_explanation(Output(), found)
    return 0
