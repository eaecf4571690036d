"""`opcheck patch`."""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.commands import options
from opcheck.cli.commands.declared import given


def patch(
    context: typer.Context,
    model: options.OptionalModel = None,
    target: options.PatchTargets = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Ask no questions.")] = False,
    verbose: options.Verbose = False,
    as_json: options.AsJson = False,
    report: options.ReportFile = None,
) -> int:
    """Repair a model for a target, check it, and write it.

    In a terminal it asks about each group of fixes. Exits with 0 if no findings are left, 1 if
    some are, and 3, with nothing written, if the outputs differ or could not be compared.
    """
    from opcheck.cli.actions.patch import run_patch
    from opcheck.cli.context.task import Task, choose_task, models_of_settings
    from opcheck.core.errors import InputError
    from opcheck.targets.patching import without_idle

    def task_for(path: Path | None) -> Task:
        task = choose_task(
            path, target, given(context, "options"), typed := given(context, "flags")
        )
        return without_idle(task, task.config.flags.keys() - typed)

    ask = not (yes or as_json)
    if model or len(models := models_of_settings()) < 2:
        return run_patch(task_for(model), ask, as_json, report, verbose)
    tasks = list(map(task_for, models))
    written = [task.flags["output"] for task in tasks if task.flags["output"]]
    if as_json or report or len(set(written)) < len(written):
        raise InputError(
            f"The settings name {len(models)} models, and --json, --report and an output are for "
            "one. Give its path."
        )
    return max([run_patch(each, ask, verbose=verbose, is_one_of_several=True) for each in tasks])
