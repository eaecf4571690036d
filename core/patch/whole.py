"""Patch a folder part by part, or a decoder on its real steps, and judge the text that results."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from opcheck.core.errors import InputError
from opcheck.core.generate.rehearsal import Rehearsal, may_generate, rehearse
from opcheck.core.generate.verdict import with_tokens_judged
from opcheck.core.io.folder import ModelFolder, errors_naming_part, shapes_by_part
from opcheck.core.io.in_memory import relocated
from opcheck.core.io.samples import as_samples
from opcheck.core.io.save_folder import StagedFolder, staged_folder
from opcheck.core.io.weights import data_locations
from opcheck.core.loss.limit import loss_percent
from opcheck.core.of_parts import patch_of_parts
from opcheck.core.patch import PatchRequest, default_output, patch
from opcheck.core.progress import Progress, progress_of_part
from opcheck.core.results import PatchResult
from opcheck.core.run.jobs import release_graphs
from opcheck.core.target.protocol import Target

_ADVICE = "Raise --max-loss, or take a wider precision."
_NO_TEXT = "No text was generated. To judge the parts together, give real samples with --inputs."


def patch_whole(
    request: PatchRequest, target: Target, installed: Target, progress: Progress
) -> PatchResult:
    """Patch whatever was named. `installed` is the runtime here, which does the verifying."""
    samples = as_samples(request.inputs)
    if request.model.is_dir():
        return _patch_folder(request, target, installed, progress)
    if may_generate(request.model, samples) and not (request.outputs or request.values):
        with rehearse(request.model, samples, request.shapes, progress) as rehearsal:
            if rehearsal.decodes(request.model):
                steps = rehearsal.samples_for(request.model)
                check = partial(_judged_alone, request, rehearsal)
                asked = replace(request, inputs=steps, last_check=check)
                return patch(asked, target, installed, progress)
            rehearsal.refuse_made_up_states(request.model)
    return patch(request, target, installed, progress)


def _judged_alone(
    request: PatchRequest, rehearsal: Rehearsal, result: PatchResult, file: Path
) -> PatchResult:
    return _judged(request, rehearsal, result, {request.model: file})


def _judged(
    request: PatchRequest, rehearsal: Rehearsal, result: PatchResult, files: dict[Path, Path]
) -> PatchResult:
    if result.is_changed or result.precision:
        verdicts = rehearsal.judge(files, loss_percent(request.precision.max_loss))
        result = with_tokens_judged(result, verdicts, _ADVICE * bool(result.precision))
        for passed in (each.verification.passed for each in verdicts):
            if not (request.unverified if passed is None else passed):
                result = replace(result, refused=True)
    unjudged = [_NO_TEXT] * bool(rehearsal.chains and result.precision and not request.inputs)
    return replace(result, notes=(*result.notes, *dict.fromkeys(rehearsal.notes), *unjudged))


def _patch_folder(
    request: PatchRequest, target: Target, installed: Target, progress: Progress
) -> PatchResult:
    folder, samples = ModelFolder.at(request.model), as_samples(request.inputs)
    for_a_file = {
        "--outputs": request.outputs,
        "--value": request.values,
        "--share-weights": request.share_weights,
    }
    for flag in filter(for_a_file.get, for_a_file):
        raise InputError(f"{flag} is for one file. Name one, such as {folder.parts[0]}.")
    output = request.output or default_output(request.model, target)
    apart = samples.paths if samples else ()
    with (
        staged_folder(folder, output, request.overwrite, request.dry_run, apart) as new,
        rehearse(folder, samples, request.shapes, progress) as rehearsal,
    ):
        checked = shapes_by_part(folder.parts, request.check_shapes)
        inputs = {part: rehearsal.samples_for(part) for part in folder.parts}
        encoders = {chain.encoder for chain in rehearsal.chains}
        parts: list[PatchResult] = []
        for part in folder.parts:
            asked = replace(
                request,
                model=part,
                shapes=rehearsal.parts.shapes[part],
                check_shapes=checked[part],
                output=new.place_of(part),
                inputs=inputs[part],
                precision=replace(request.precision, feeds_a_decoder=part in encoders),
                dry_run=False,
                overwrite=(),
                data_name=_data_name(rehearsal, part),
            )
            with errors_naming_part(part):
                parts.append(patch(asked, target, installed, progress_of_part(progress, part.name)))
            release_graphs()  # they would keep this part's weights and samples
            if parts[-1].refused:
                break
        result = patch_of_parts(folder, parts)
        if not result.refused:
            files = {part: new.place_of(part) for part in folder.parts}
            result = _judged(request, rehearsal, result, files)
        return _published(request, result, new, progress)


def _data_name(rehearsal: Rehearsal, part: Path) -> str | None:
    """transformers.js fetches a model's weights by the name that they had, unless it is shared."""
    every = {file: data_locations(model) for file, model in rehearsal.parts.as_stored.items()}
    shared = {name for file, names in every.items() if file != part for name in names}
    return next((n for n in every[part][:1] if n == Path(n).name and n not in shared), None)


def _published(
    request: PatchRequest, result: PatchResult, new: StagedFolder, progress: Progress
) -> PatchResult:
    is_wanted = result.is_changed or result.precision or request.output
    if is_wanted and not (result.refused or request.dry_run):
        progress("Saving")
        new.publish()
        result = replace(result, output=new.output, notes=(*result.notes, *new.notes()))
    else:
        unwritten = (replace(part, output=None, other_files=()) for part in result.parts)
        result = replace(result, parts=tuple(unwritten))
    return relocated(result, new.path, new.output)
