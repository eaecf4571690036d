"""A patch from top to bottom: load, plan, narrow, cure, check, save. Nothing is left unchecked."""

from contextlib import AbstractContextManager
from dataclasses import replace

from opcheck.core.ask.installed import python_of
from opcheck.core.io.record import other_targets_served
from opcheck.core.io.save import Staged, staged
from opcheck.core.patch.checking import check_file
from opcheck.core.patch.curing import ask_about_file, cure, needs_a_cure
from opcheck.core.patch.loading import Loaded, load_request
from opcheck.core.patch.loading import PatchRequest as PatchRequest
from opcheck.core.patch.loading import default_output as default_output
from opcheck.core.patch.planning import Patched, add_record, make_patch
from opcheck.core.patch.reporting import Reported, report_file, report_unwritten
from opcheck.core.progress import Progress, silent
from opcheck.core.quantize.request import goal_of
from opcheck.core.quantize.stages import PrecisionChange
from opcheck.core.quantize.start import starting_point
from opcheck.core.results import Detail, PatchResult
from opcheck.core.run.runner import open_runner
from opcheck.core.target.protocol import Target
from opcheck.core.target.several import releases_of
from opcheck.core.verify.imprecise import Imprecise, newly_imprecise


def patch(
    request: PatchRequest, target: Target, installed: Target, progress: Progress = silent
) -> PatchResult:
    """Patch a model for a target. `installed` is the runtime here, which does the verifying."""
    with open_runner(python_of(target)) as runner:
        return patch_loaded(load_request(request, target, installed, runner, progress))


def patch_loaded(loaded: Loaded) -> PatchResult:
    """Patch a loaded model, check the result and report on it.

    The patch is made again without a fix that the check finds to be poor in float16, and again with
    a cure if the runtime's optimizer breaks the result.
    """
    request = loaded.request
    goal = goal_of(loaded.space, request.precision)
    if goal.change is PrecisionChange.PRODUCTS:  # its weights are most of the memory
        mapped = loaded.space.runner.mapped(loaded.space.original)
        loaded = replace(loaded, space=replace(loaded.space, original=mapped))
    start = starting_point(loaded.space, goal)
    imprecise: Imprecise = {}
    is_suspect = loaded.answer.symptom is not None
    while True:
        patched = cure(loaded, make_patch(loaded, goal, start, imprecise), is_suspect)
        is_wanted = patched.is_a_change or (request.output and not request.only_if_changed)
        if not (loaded.is_sound and is_wanted):
            return report_unwritten(loaded, patched)
        if patched.is_a_change:
            add_record(loaded, patched)
        with _staged(loaded, patched) as file:
            checked = ask_about_file(loaded, check_file(loaded, patched, file.path), is_suspect)
            if not is_suspect and needs_a_cure(loaded, checked):
                is_suspect = True
            elif poor := newly_imprecise(checked.verification, imprecise):
                imprecise = {**imprecise, **poor}
            else:
                return _save(loaded, report_file(loaded, patched, checked), file)


def _staged(loaded: Loaded, patched: Patched) -> AbstractContextManager[Staged]:
    """The file under a temporary name, so that the check sees the very bytes that are kept."""
    request, space = loaded.request, loaded.space
    space.progress("Saving")
    destination = space.runner.folder / loaded.output.name if request.dry_run else loaded.output
    shares = request.share_weights and not request.dry_run
    return staged(
        patched.model, destination, request.model, shares, request.overwrite, request.data_name
    )


def _save(loaded: Loaded, reported: Reported, file: Staged) -> PatchResult:
    result, output = reported.result, loaded.output
    if loaded.request.last_check and not result.refused:
        result = loaded.request.last_check(result, file.path)
    if result.refused or loaded.request.dry_run:
        return result
    old = other_targets_served(output, releases_of(loaded.space.target))
    replaced = [Detail(f"The earlier {output.name} was made for {old}.")] if old else []
    written, *others = file.publish(reported.side_files)
    notes = (*result.notes, *replaced, *file.notes)
    return replace(result, output=written, other_files=tuple(others), notes=notes)
