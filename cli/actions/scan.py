"""Scan one model or several, and show the results."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opcheck.cli.actions import next_step
from opcheck.cli.actions.accepted import hidden_failures, stale_entries, write_accepted
from opcheck.cli.context.config import config_for
from opcheck.cli.context.task import Task, remember_unless_known
from opcheck.cli.progress import show_progress
from opcheck.cli.render.documents import scan_json
from opcheck.cli.render.wording import open_findings
from opcheck.cli.streams import is_interactive, print_error, print_json, remark
from opcheck.cli.text import command_text, counted, path_text
from opcheck.core.errors import InputError
from opcheck.core.io.folder import shapes_by_part, shapes_for_each_model
from opcheck.core.results import ScanResult
from opcheck.targets import api

Scanned = tuple[Task, ScanResult]


def run_scan(
    tasks: Sequence[Task],
    as_json: bool = False,
    report: Path | None = None,
    verbose: bool = False,
    everything: bool = False,
) -> int:
    """One bad file among several does not hide the others' findings."""
    if report:
        from opcheck.cli.report.files import check_report_path, write_scan_report

        check_report_path(report, tasks, asks=not as_json and is_interactive())
    scanned, errors = _scan_each(tasks)
    judged = [(task.config, each) for task, result in scanned for each in result.targets]
    stale = () if errors else stale_entries(judged)  # it may be for the model that was not read
    warnings = list(dict.fromkeys((*hidden_failures(judged), *stale)))
    task, result = max(scanned, key=_count_open)
    if not errors:
        remember_unless_known(task)
    advice = next_step.after_scan(task, result)
    for note in (note for _, each in scanned for note in each.notes):
        remark(f"note: {note}")
    files = [part for each in scanned for part in _by_file(*each)]
    if report:
        write_scan_report(report, files, errors, advice.command, warnings)
    if as_json:
        reports = [fields for task, result in files for fields in scan_json(result, task.config)]
        failed = {"error": "\n".join(errors)} if errors else {}
        print_json({"targets": reports, "warnings": warnings, **failed})
    else:
        _print(files, advice, verbose, everything)
    for warning in warnings:
        remark(f"warning: {warning}")
    for message in errors:
        print_error(message)
    return InputError.exit_code if errors else int(any(map(_count_open, scanned)))


def run_accept(tasks: Sequence[Task], typed: Sequence[str]) -> int:
    from opcheck.cli.render.console import Output

    scanned, errors = _scan_each(tasks)
    if errors:
        raise InputError("\n".join(errors))
    file, added, removed = write_accepted(scanned)
    if added or removed:
        gone = f", {counted(removed, 'stale entry', 'stale entries')} removed" * bool(removed)
        Output().say(f"Wrote {path_text(file)}: {counted(added, 'finding')} accepted{gone}.")
    else:
        Output().say("No finding is left to accept, so nothing was written.")
    models = (path_text(task.model) for task in tasks)
    Output().command("The scan that now passes", command_text("scan", *models, *typed))
    judged = [(config_for(task.model), each) for task, result in scanned for each in result.targets]
    for warning in dict.fromkeys((*hidden_failures(judged), *stale_entries(judged))):
        remark(f"warning: {warning}")
    return 0


def _scan_each(tasks: Sequence[Task]) -> tuple[list[Scanned], list[str]]:
    scanned: list[Scanned] = []
    errors: list[str] = []
    with show_progress() as progress:
        sizes = shapes_for_each_model(
            [task.model for task in tasks], [task.shapes for task in tasks]
        )
        for task in (each.with_flags(shapes=own) for each, own in zip(tasks, sizes, strict=True)):
            try:
                result = api.scan(
                    task.model,
                    task.targets,
                    shapes=task.shapes,
                    options=task.options,
                    progress=progress,
                )
            except InputError as error:
                named = len(tasks) == 1 or task.model.name in str(error)
                errors.append(str(error) if named else f"{path_text(task.model)}: {error}")
            else:
                scanned.append((task, result))
    if not scanned:
        raise InputError("\n".join(errors))
    return scanned, errors


def _by_file(task: Task, result: ScanResult) -> list[Scanned]:
    sizes = shapes_by_part([part.model for part in result.parts], task.shapes)
    tasks = (replace(task, model=file).with_flags(shapes=own) for file, own in sizes.items())
    return list(zip(tasks, result.parts, strict=True)) or [(task, result)]


def _count_open(scanned: Scanned) -> int:
    task, result = scanned
    return sum(len(open_findings(report, task.config)) for report in result.targets)


def _print(scanned: Sequence[Scanned], advice: next_step.Advice, uncut: bool, nodes: bool) -> None:
    """A screen for each model."""
    from opcheck.cli.render.console import Output
    from opcheck.cli.render.scan import add_scan
    from opcheck.cli.render.screen import Screen

    for task, result in scanned:
        add_scan(screen := Screen(Output(), uncut, nodes), result, task.config)
        if is_last := result is scanned[-1][1]:
            if advice.caveat:
                screen.say((advice.caveat, "yellow"))
            if advice.command:
                screen.command("Next", advice.command)
        screen.show()
        if not is_last:
            screen.out.print()
