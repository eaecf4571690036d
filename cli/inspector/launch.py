"""Open the inspector, or print its summary where there is no screen for it."""

import gc
import os
import sys

from opcheck.cli.context.task import Task, remember_unless_known
from opcheck.cli.inspector.analyst import Analyst
from opcheck.cli.inspector.browser import Browser
from opcheck.cli.progress import show_progress
from opcheck.cli.render.console import Output
from opcheck.cli.render.info import add_info
from opcheck.cli.render.scan import add_scan
from opcheck.cli.render.screen import Screen
from opcheck.cli.streams import is_interactive, remark
from opcheck.cli.text import path_text
from opcheck.core.errors import InputError
from opcheck.core.results import ScanResult
from opcheck.targets.registry import name_of, plain_names


def open_browser(task: Task) -> tuple[Analyst, Browser]:
    """Start on the task's target, else on the one with most findings."""
    analyst = Analyst(task.model, task.options)
    named = {name_of(spec): spec for spec in (*plain_names(), *task.targets)}
    judged = [analyst.judge(task.shapes, spec) for spec in task.targets or task.judged[::-1]]
    first = max(judged, key=lambda judgement: len(judgement.report.findings))
    named[first.report.target] = first.spec
    return analyst, Browser(task, named, first)


def run_inspector(task: Task) -> int:
    if (
        inputs := task.samples
    ) and not inputs.path.exists():  # it is read once the sizes have been chosen
        raise InputError(f"--inputs {inputs.path}: there is no such file. Check the path.")
    with show_progress() as progress:
        progress(f"reading {task.model.name}")
        analyst, browser = open_browser(task)
    remember_unless_known(task)
    out = Output()
    if not _has_screen():
        reports = [analyst.judge(task.shapes, spec).report for spec in task.judged]
        add_scan(screen := Screen(out, True), ScanResult(task.model, tuple(reports)), task.config)
        screen.gap()
        add_info(screen, analyst.describe(task.shapes))
        screen.show()
        remark("note: this is the summary. The full inspector needs a UTF-8 terminal.")
        return 0
    os.environ.setdefault("ESCDELAY", "30")  # Textual waits this many ms to be sure of an Esc
    from opcheck.cli.inspector.app import Inspector

    # The planner's thread must hand the interpreter back promptly, and a collection must not
    # walk the whole graph between a key and its answer.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    app = Inspector(analyst, browser)
    app.run()
    if app.failure:
        raise app.failure
    for done, output in app.written.values():
        out.say("Wrote ", (path_text(output), "bold"))
        out.command("To repeat this", done.command("patch", "--yes"))
    return app.return_code or 0


def _has_screen() -> bool:
    if not (is_interactive() and sys.stderr.isatty()):  # Textual draws on stderr
        return False
    return sys.stderr.encoding.lower().startswith("utf") and os.getenv("TERM") != "dumb"
