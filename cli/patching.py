"""Patch a model and show the result."""

from pathlib import Path

from opcheck.cli import next_step
from opcheck.cli.documents import patch_json
from opcheck.cli.job import remember, remember_unless_known
from opcheck.cli.patch_request import PatchRequest
from opcheck.cli.progress import show_progress
from opcheck.cli.render.console import Output
from opcheck.cli.render.patch import print_patch
from opcheck.cli.streams import print_json
from opcheck.cli.wording import open_findings


def run_patch(
    request: PatchRequest, ask: bool = False, as_json: bool = False, report: Path | None = None
) -> int:
    job, out = request.job, Output()
    with show_progress() as progress:
        result = request.run(progress)
    if result.output:
        remember(job, result.output)
    elif not (request.dry_run or result.refused):
        remember_unless_known(job)
    if as_json:
        print_json(patch_json(result, job.config))
    else:
        print_patch(out, result, job.config, request.dry_run)
        if command := next_step.after_patch(job, result):
            out.command("Next", command)
    if result.refused:
        return result.exit_code
    return int(bool(open_findings(result.after, job.config)))
