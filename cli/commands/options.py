"""The models, the targets, and the flags that shape the output, as several commands take them."""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import completion

TARGET_HELP = "{names}, with an optional version: {examples}."  # `DeclaredCommand` fills it in


def _at_most_one(targets: list[str] | None) -> list[str] | None:
    if targets and len(targets) > 1:
        raise typer.BadParameter("give one target; this command cannot take several")
    return targets


OptionalModel = Annotated[
    Path | None,
    typer.Argument(
        metavar="MODEL",
        help="An .onnx or .onnxtxt file, or a model's folder. By default, the last one used here.",
        readable=False,
    ),
]
# A list, so that a second --target is refused and does not silently replace the first.
OneTarget = Annotated[
    list[str] | None,
    typer.Option(
        "--target",
        "-t",
        metavar="T",
        help=TARGET_HELP,
        autocompletion=completion.targets,
        callback=_at_most_one,
    ),
]
TargetNames = Annotated[
    list[str] | None,
    typer.Option(
        "--target",
        "-t",
        metavar="T",
        help=f"{TARGET_HELP} Repeatable; by default {{plain}}.",
        autocompletion=completion.targets,
    ),
]
PatchTargets = Annotated[
    list[str] | None,
    typer.Option(
        "--target",
        "-t",
        metavar="T",
        help=f"{TARGET_HELP} Repeat it for one file that suits them all.",
        autocompletion=completion.targets,
    ),
]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show the screen uncut, with every detail.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
ReportFile = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE", help="Also write a report: FILE.html or FILE.md."),
]
