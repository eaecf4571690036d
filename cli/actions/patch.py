"""Patch a model and show the result."""

import os
from pathlib import Path

from opcheck.cli.actions import next_step
from opcheck.cli.actions.accepted import hidden_failures
from opcheck.cli.context.job import remember, remember_unless_known
from opcheck.cli.context.patch_request import PatchRequest
from opcheck.cli.progress import IN_INSPECTOR, show_progress
from opcheck.cli.render.brief import brief_patch
from opcheck.cli.render.console import Output
from opcheck.cli.render.documents import patch_json
from opcheck.cli.render.patch import print_patch
from opcheck.cli.render.screen import Screen
from opcheck.cli.render.wording import open_findings
from opcheck.cli.streams import agrees_to, is_interactive, print_json, remark
from opcheck.cli.text import path_text
from opcheck.core.io.record import made_for_others
from opcheck.core.io.stamp import CACHE, SCRIPT, beside, not_replaced, own_files, users_files
from opcheck.core.patch import default_output
from opcheck.core.results import PatchResult
from opcheck.core.target.several import label, members_of, releases_of


def run_patch(
    request: PatchRequest,
    ask: bool = False,
    as_json: bool = False,
    report: Path | None = None,
    verbose: bool = False,
    is_one_of_several: bool = False,
) -> int:
    out, asks = Output(), ask and is_interactive()
    if report:
        from opcheck.cli.report.files import check_report_path, write_patch_report

        inputs = request.inputs and request.inputs.path
        check_report_path(report, [request.job], request.output, inputs, asks=asks)
    overwrites = _warn_of_overwriting(request)
    theirs = _users_files(request) if asks or request.has_output_of_settings else []
    if theirs and not asks:
        raise not_replaced(theirs[0], "-o")
    if asks:
        from opcheck.cli.actions.prompts import Quit, interview

        try:
            if overwrites and not agrees_to("Overwrite it?"):
                raise Quit
            for path in theirs:
                if not agrees_to(f"{path_text(path)} may hold work of yours. Overwrite it?"):
                    raise Quit
            request = interview(out, request)
        except Quit:
            out.say("Nothing was written.")
            return 1  # the findings remain
    job = request.job
    with show_progress() as progress:
        result = request.run(progress, theirs)
    remembered = bool(result.output and not is_one_of_several and remember(job, result.output))
    if not (result.output or request.dry_run or result.refused or is_one_of_several):
        remember_unless_known(job)
    if report:
        write_patch_report(report, request, result)
    if as_json:
        print_json(patch_json(result, job.config))
    else:
        command = next_step.after_patch(request, result, remembered)
        show = _print_in_full if verbose else _print_briefly
        show(out, request, result, None if IN_INSPECTOR in os.environ else command)
        if asks and any(each.before.findings for each in result.targets):
            out.command("To repeat this without questions", request.command())
    for warning in hidden_failures([(job.config, each.after) for each in result.targets]):
        remark(f"warning: {warning}")
    if result.refused:
        return result.exit_code
    return int(any(open_findings(each.after, job.config) for each in result.targets))


def _print_briefly(
    out: Output, request: PatchRequest, result: PatchResult, command: str | None
) -> None:
    screen = Screen(out)
    hints = [f"{why}: add {flags}" for why, flags, _ in next_step.other_patches(request, result)]
    brief_patch(screen, result, request.job.config, request.dry_run, hints)
    if command:
        screen.command("Next", command)
    screen.show()


def _print_in_full(
    out: Output, request: PatchRequest, result: PatchResult, command: str | None
) -> None:
    print_patch(out, result, request.job.config, request.dry_run, request.choices.allow_approximate)
    for why, _, other in next_step.other_patches(request, result):
        out.command(why, other)
    if command:
        out.command("Next", command)


def _users_files(request: PatchRequest) -> list[Path]:
    """Those that the patch would replace."""
    target = request.resolved()
    output = request.output or default_output(request.job.model, target)
    is_int8 = any(member.traits.takes_cache for member in members_of(target))
    written = [output] * (request.output is None or request.has_output_of_settings)
    written += [beside(output, CACHE)] * is_int8
    written += [beside(output, SCRIPT)] * any(m.traits.build_command for m in members_of(target))
    return [] if request.dry_run else users_files(written, own_files(output))


def _warn_of_overwriting(request: PatchRequest) -> bool:
    target = request.resolved()
    output = request.output or default_output(request.job.model, target)
    is_model = output.resolve() == request.job.model.resolve()  # which is refused later
    old = None if request.dry_run or is_model else made_for_others(output, releases_of(target))
    if old:
        remark(
            f"warning: {path_text(output)} was made for {old}, and a patch for {label(target)} "
            "overwrites it. Another name with -o keeps both."
        )
    return old is not None
