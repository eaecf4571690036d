"""Patch a model and show the result."""

import os
from dataclasses import replace
from pathlib import Path

from opcheck.cli.actions import next_step
from opcheck.cli.actions.accepted import hidden_failures
from opcheck.cli.context.task import Task, remember, remember_unless_known
from opcheck.cli.progress import IN_INSPECTOR, show_progress
from opcheck.cli.render.console import Output
from opcheck.cli.render.documents import patch_json
from opcheck.cli.render.patch import add_patch
from opcheck.cli.render.screen import Screen
from opcheck.cli.render.wording import open_findings
from opcheck.cli.streams import agrees_to, is_interactive, print_json, remark
from opcheck.cli.text import path_text
from opcheck.core.io.record import other_targets_served
from opcheck.core.io.stamp import CACHE, SCRIPT, own_files, side_file_path, users_files
from opcheck.core.patch import default_output
from opcheck.core.target.several import label, members_of, releases_of
from opcheck.targets.patching import patch_model, target_of


def run_patch(
    task: Task,
    ask: bool = False,
    as_json: bool = False,
    report: Path | None = None,
    verbose: bool = False,
    is_one_of_several: bool = False,
) -> int:
    out, asks = Output(), ask and is_interactive() and not task.model.is_dir()
    if report:
        from opcheck.cli.report.files import check_report_path, write_patch_report

        inputs = task.samples and task.samples.path
        check_report_path(report, [task], task.flags["output"], inputs, asks=asks)
    overwrites = _warn_of_overwriting(task)
    theirs = _users_files(task) if asks else []
    if asks:
        from opcheck.cli.actions.prompts import Quit, interview

        try:
            if overwrites and not agrees_to("Overwrite it?"):
                raise Quit
            for path in theirs:
                if not agrees_to(f"{path_text(path)} may hold work of yours. Overwrite it?"):
                    raise Quit
            task = interview(out, task)
        except Quit:
            out.say("Nothing was written.")
            return 1  # the findings remain
    with show_progress() as progress:
        result = patch_model(replace(task, overwrite=(*task.overwrite, *theirs)), progress)
    if result.output and not is_one_of_several:
        remember(task, result.output)
    if not (result.output or task.flags["dry_run"] or result.refused or is_one_of_several):
        remember_unless_known(task)
    if report:
        write_patch_report(report, task, result)
    if as_json:
        print_json(patch_json(result, task.config))
    else:
        screen, hints = Screen(out, verbose), next_step.other_patches(task, result)
        add_patch(screen, result, task.config, task.flags["dry_run"], hints)
        command = next_step.after_patch(task, result)
        if command and IN_INSPECTOR not in os.environ:
            screen.command("Next", command)
        screen.show()
        if asks and any(each.before.findings for each in result.targets):
            out.command("To repeat this without questions", task.command("patch", "--yes"))
    for warning in hidden_failures([(task.config, each.after) for each in result.targets]):
        remark(f"warning: {warning}")
    if result.refused:
        return result.exit_code
    return int(any(open_findings(each.after, task.config) for each in result.targets))


def _output_of(task: Task) -> Path:
    return task.flags["output"] or default_output(task.model, target_of(task))


def _users_files(task: Task) -> list[Path]:
    """The files that the patch would replace, and for which it needs consent."""
    output, traits = _output_of(task), [each.traits for each in members_of(target_of(task))]
    written = [output] + [side_file_path(output, CACHE)] * any(each.takes_cache for each in traits)
    written += [side_file_path(output, SCRIPT)] * any(each.build_command for each in traits)
    theirs = [] if task.flags["dry_run"] else users_files(written, task.overwrite)
    return theirs and users_files(theirs, own_files(output))


def _warn_of_overwriting(task: Task) -> bool:
    target, output = target_of(task), _output_of(task)
    is_model = output.resolve() == task.model.resolve()  # which is refused later
    old = (
        None
        if task.flags["dry_run"] or is_model
        else other_targets_served(output, releases_of(target))
    )
    if old:
        remark(
            f"warning: {path_text(output)} was made for {old}, and a patch for {label(target)} "
            "overwrites it. Another name with -o keeps both."
        )
    return old is not None
