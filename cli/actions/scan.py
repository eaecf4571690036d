"""Scan one model or several, and show the results."""

from collections.abc import Sequence
from pathlib import Path

from opcheck.cli.actions import next_step
from opcheck.cli.context.job import Job, remember_unless_known
from opcheck.cli.context.shared_shapes import share_out_shapes
from opcheck.cli.progress import show_progress
from opcheck.cli.render.documents import scan_json
from opcheck.cli.render.wording import open_findings
from opcheck.cli.streams import print_error, print_json
from opcheck.cli.text import counted, path_text
from opcheck.core.errors import InputError
from opcheck.core.results import ScanResult
from opcheck.targets import api

Scanned = tuple[Job, ScanResult]


def run_scan(
    jobs: Sequence[Job], as_json: bool = False, report: Path | None = None, everything: bool = False
) -> int:
    """One bad file among several does not hide the others' findings."""
    if report:
        from opcheck.cli.report.files import check_report_path, write_scan_report

        for job in jobs:
            check_report_path(report, job)
    scanned: list[Scanned] = []
    errors: list[str] = []
    with show_progress() as progress:
        for job in share_out_shapes(jobs):
            try:
                result = api.scan(
                    job.model,
                    job.targets,
                    shapes=job.shapes,
                    options=job.options,
                    progress=progress,
                )
            except InputError as error:
                named = len(jobs) == 1 or job.model.name in str(error)
                errors.append(str(error) if named else f"{path_text(job.model)}: {error}")
            else:
                scanned.append((job, result))
    if not scanned:
        raise InputError("\n".join(errors))
    job, result = max(scanned, key=_count_open)
    remembered = not errors and remember_unless_known(job)
    advice = next_step.after_scan(job, result, remembered)
    if report:
        write_scan_report(report, scanned, errors, advice.command)
    if as_json:
        reports = [fields for job, result in scanned for fields in scan_json(result, job.config)]
        print_json({"targets": reports, **({"error": "\n".join(errors)} if errors else {})})
    else:
        _print(scanned, everything, advice)
    for message in errors:
        print_error(message)
    return InputError.exit_code if errors else int(any(map(_count_open, scanned)))


def _count_open(scanned: Scanned) -> int:
    job, result = scanned
    return sum(len(open_findings(report, job.config)) for report in result.targets)


def _print(scanned: Sequence[Scanned], everything: bool, advice: next_step.Advice) -> None:
    from opcheck.cli.render.console import Output
    from opcheck.cli.render.scan import print_scan

    out = Output()
    for job, result in scanned:
        print_scan(out, result, job.config, everything)
        out.print()
    if len(scanned) > 1:
        rows = [[path_text(s[0].model), counted(_count_open(s), "finding")] for s in scanned]
        out.table(["", ""], rows)
        out.print()
    if advice.caveat:
        out.say((advice.caveat, "yellow"))
    out.command("Next", advice.command)
