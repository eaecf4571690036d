"""`--report`: gather what a command found, and write it as HTML or Markdown."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from opcheck.cli.context.task import Task
from opcheck.cli.render.comparison import HEADINGS, cells, remarks
from opcheck.cli.report.content import Content, Judged, Section
from opcheck.cli.report.diagram import draw
from opcheck.cli.report.pages import render
from opcheck.cli.report.tradeoff import panels
from opcheck.cli.streams import agrees_to, remark, write_whole
from opcheck.cli.text import path_text
from opcheck.core.bench.results import BenchResult
from opcheck.core.describe.entries import ModelInfo
from opcheck.core.errors import InputError
from opcheck.core.graph.walk import all_nodes
from opcheck.core.io.folder import shapes_by_part
from opcheck.core.io.stamp import not_replaced
from opcheck.core.plan.preview import open_model, preview
from opcheck.core.plan.scan import scan
from opcheck.core.results import PatchResult, Report, ScanResult
from opcheck.core.target.protocol import Target, judge
from opcheck.core.target.several import label, members_of
from opcheck.targets import api
from opcheck.targets.comparing import Deployment
from opcheck.targets.patching import choices_of, target_of
from opcheck.targets.registry import resolve

_FORMATS = {".html": "html", ".htm": "html", ".md": "md"}
_REPORT_START = re.compile(
    rb"\s*(> \*\*(Error|Warning):\*\* .*\s+)*(\Z|## opcheck \w+: )"
    rb"|\s*<!doctype html>(\r?\n<.*){0,8}\r?\n<title>opcheck \w+: "
)


def check_report_path(
    report: Path, tasks: Sequence[Task], *others: object, asks: bool = False
) -> None:
    """Refuse before the work, not after it. `others` are more files that the command uses."""
    if report.suffix.lower() not in _FORMATS:
        raise InputError(f"--report {report}: end the name in .html or .md, to choose the format.")
    if report.is_dir() or not os.access(report.parent, os.W_OK) or not report.parent.is_dir():
        raise InputError(
            f"--report {report}: cannot write there. Name a file in a writable folder."
        )
    used = [
        *others,
        *(p for task in tasks for p in (task.model, task.patched, *task.options.values())),
    ]
    if report.resolve() in {path.resolve() for path in used if isinstance(path, Path)}:
        raise InputError(f"--report {report} would overwrite a file in use. Give another name.")
    question = f"{path_text(report)} is no report of opcheck's. Overwrite it?"
    if report.exists() and not _is_report(report) and not (asks and agrees_to(question)):
        raise not_replaced(report, "--report")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_REPORT_START.match(file.read(2**20)))


def write_scan_report(
    report: Path,
    scanned: Sequence[tuple[Task, ScanResult]],
    errors: Sequence[str],
    command: str | None,
    warnings: Sequence[str],
) -> None:
    sections = []
    for task, result in scanned:
        model = open_model(task.model, task.shapes) if _is_drawn(report) else None
        targets = [resolve(name, task.options) for name in task.judged]
        columns = [
            _judged(f"{found.target} {found.version}", task, target, found, model)
            for target, found in zip(targets, result.targets, strict=True)
        ]
        sections.append(Section(task.model, _about(task), columns))
    _write(
        report,
        [task.model for task, _ in scanned],
        "report",
        content=Content("scan", sections, command, errors=errors, warnings=warnings),
    )


def write_patch_report(report: Path, task: Task, result: PatchResult) -> None:
    sizes = shapes_by_part([part.model for part in result.parts], task.shapes)
    tasks = [replace(task, model=file).with_flags(shapes=own) for file, own in sizes.items()]
    pairs = list(zip(tasks, result.parts, strict=True)) or [(task, result)]
    sections = [_patch_section(report, *pair) for pair in pairs]
    content = Content("patch", sections, task.command("patch", "--yes"), patch=result)
    _write(report, [section.model for section in sections], "report", content=content)


def _patch_section(report: Path, task: Task, result: PatchResult) -> Section:
    target = target_of(task)
    before = after = None
    if _is_drawn(report):
        before = open_model(task.model, task.shapes)
        written = result.output and open_model(result.output)
        after = written or preview(before, target, choices_of(task)).model
    columns = []
    for member, found in zip(members_of(target), result.targets, strict=True):
        on = f" on {label(member)}" * (member is not target)
        columns.append(_judged(f"before{on}", task, member, found.before, before))
        columns.append(_judged(f"after{on}", task, member, found.after, after, before))
    return Section(task.model, _about(task), columns, is_pair=True)


def write_bench_report(report: Path, task: Task, result: BenchResult) -> None:
    target = resolve(task.spec_of(result.target), task.options)
    sections = [_bench_section(report, task, target, part) for part in result.parts or [result]]
    models = [run.model for part in result.parts or [result] for run in part.runs]
    _write(report, models, "report", content=Content("bench", sections, bench=result))


def _bench_section(report: Path, task: Task, target: Target, result: BenchResult) -> Section:
    task = replace(task, model=result.runs[0].model)
    columns, original = [], None
    for run in result.runs:
        model = _open_as_timed(run.model, task.shapes)
        drawn = model if _is_drawn(report) else None
        columns.append(_judged(run.role, task, target, scan(model, target), drawn, original))
        original = model
    return Section(task.model, _about(task), columns, is_pair=len(columns) > 1)


def write_compare_report(report: Path, task: Task, rows: Sequence[Deployment]) -> None:
    shown = {"rows": rows, "headings": HEADINGS, "remarks": remarks(rows), "panels": panels(rows)}
    _write(
        report, [task.model], "compare", model=task.model, cells=cells, about=_about(task), **shown
    )


def _about(task: Task) -> ModelInfo:
    try:
        return api.info(task.model, shapes=task.shapes)
    except InputError:  # a patch has fixed these sizes, and their names are gone
        return api.info(task.model)


def _open_as_timed(path: Path, shapes: Sequence[str]) -> ir.Model:
    try:
        return open_model(path, shapes)
    except InputError:  # a patch has fixed these sizes, and their names are gone
        return open_model(path)


def _is_drawn(report: Path) -> bool:
    return _FORMATS[report.suffix.lower()] == "html"


def _judged(
    label: str,
    task: Task,
    target: Target,
    report: Report,
    model: ir.Model | None,
    original: ir.Model | None = None,
) -> Judged:
    old_names = frozenset(n.name or "" for n in all_nodes(original.graph)) if original else None
    diagram = draw(judge(model, target), old_names) if model else None
    return Judged(label, report, task.config, {rule.name: rule for rule in target.rules}, diagram)


def _write(report: Path, models: Sequence[Path], template: str, **values: object) -> None:
    write_whole(report, render(template, _FORMATS[report.suffix.lower()], **values), models)
    remark(f"Wrote {path_text(report)}")
