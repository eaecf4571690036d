"""Run `compare`, and print each row as soon as it is ready."""

from collections.abc import Iterator
from pathlib import Path

from opcheck.cli.context.task import Task
from opcheck.cli.progress import show_progress
from opcheck.cli.render.comparison import add_commands, add_heading, add_row
from opcheck.cli.render.console import Output
from opcheck.cli.render.screen import Screen
from opcheck.cli.streams import is_interactive, jsonable, print_json
from opcheck.core.progress import Progress
from opcheck.targets.comparing import CompareResult, Deployment, deployments


def run_compare(task: Task, only: str | None, as_json: bool, report: Path | None) -> int:
    if report:
        from opcheck.cli.report.files import check_report_path, write_compare_report

        check_report_path(report, [task], asks=not as_json and is_interactive())
    rows: list[Deployment] = []
    for row in _with_progress(task, only):
        rows.append(row)
        if not as_json:
            screen = Screen(Output())
            if len(rows) == 1:
                add_heading(screen, task.model, task.judged)
            add_row(screen, len(rows), row, task.judged)
            screen.show()
    result = CompareResult(task.model, tuple(rows))
    if as_json:
        print_json(jsonable(result))
    else:
        (screen := Screen(Output(), uncut=True)).out.print()
        add_commands(screen, rows)
        screen.show()
    if report:
        write_compare_report(report, task, rows)
    return result.exit_code


def _with_progress(task: Task, only: str | None) -> Iterator[Deployment]:
    """The spinner is gone whenever a row is printed, since it would take the row to stderr."""
    shown: list[Progress] = []
    rows = deployments(task, only, lambda step: shown[-1](step), task.config.accepts)
    while True:
        # A spinner would draw over ssh's question for a password.
        with show_progress(spin=not task.flags.get("on")) as progress:
            shown.append(progress)
            row = next(rows, None)
        if row is None:
            return
        yield row
