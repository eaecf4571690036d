"""`opcheck patch`."""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import completion, options


def patch(
    model: options.OptionalModel = None,
    target: options.OneTarget = None,
    shape: options.Shapes = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help="By default, NAME.TARGET.onnx beside the model."
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Ask no questions.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Write no model.")] = False,
    inputs: options.Inputs = None,
    allow_approximate: Annotated[
        bool, typer.Option("--allow-approximate", help="Also apply fixes with an error bound.")
    ] = False,
    faster: Annotated[
        bool, typer.Option("--faster", help="Also apply fixes that only save time.")
    ] = False,
    unverified: Annotated[
        bool, typer.Option("--unverified", help="Write even if outputs cannot be compared.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIX,...", help="Apply these fixes alone.", autocompletion=completion.fixes
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIX,...", help="Leave these fixes out.", autocompletion=completion.fixes
        ),
    ] = None,
    as_json: options.AsJson = False,
    report: options.ReportFile = None,
    precision: options.Precision = None,
    device: options.Device = None,
    standalone: options.Standalone = False,
    log: options.BuildLog = None,
    lacks: options.Lacks = None,
) -> int:
    """Repair a model for a target, check it, and write it.

    In a terminal it asks about each group of fixes. Exits with 0 if no findings are left, 1 if
    some are, and 3, with nothing written, if the outputs differ or could not be compared.
    """
    from opcheck.cli.actions.patch import run_patch
    from opcheck.cli.context.job import choose_job, target_flags
    from opcheck.cli.context.patch_request import PatchRequest, fix_names

    job = choose_job(model, target, shape, target_flags(precision, device, standalone, log, lacks))
    request = PatchRequest(
        job,
        output=output,
        inputs=inputs,
        allow_approximate=allow_approximate,
        faster=faster,
        unverified=unverified,
        dry_run=dry_run,
        only=fix_names(only),
        skip=fix_names(skip),
    )
    return run_patch(request, ask=not (yes or as_json), as_json=as_json, report=report)
