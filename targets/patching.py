"""Turn the flags of `patch` into a request to the core, and run it."""

from collections.abc import Iterable
from dataclasses import replace

from opcheck.core.errors import InputError
from opcheck.core.io.stamp import CACHE, side_file_path
from opcheck.core.patch import PatchRequest, default_output
from opcheck.core.patch.whole import patch_whole
from opcheck.core.plan.choices import Choices, prefers_time
from opcheck.core.progress import Progress
from opcheck.core.quantize.request import PrecisionRequest
from opcheck.core.results import Alarm, PatchResult
from opcheck.core.target.protocol import Target
from opcheck.core.target.several import device_of, members_of
from opcheck.targets.flags import flags_of
from opcheck.targets.invocation import Invocation, Self
from opcheck.targets.registry import HOST, resolve, resolve_all


def patch_model(
    asked: Invocation, progress: Progress, only_if_changed: bool = False
) -> PatchResult:
    request = replace(request_of(asked), only_if_changed=only_if_changed)
    return patch_whole(request, target_of(asked), resolve(HOST.name), progress)


def patch_in_memory(asked: Invocation, progress: Progress) -> PatchResult:
    """Patch a model in a temporary folder.

    The result holds the patched model, and names no file.
    """
    output = default_output(asked.model, target_of(asked))
    result = patch_model(replace(asked.with_flags(output=output), overwrite=(output,)), progress)
    if result.output is None:
        return result
    notes = result.notes
    if side_file_path(output, CACHE) in result.other_files:
        notes += (Alarm("This model needs its calibration cache. Give `output` to write both."),)
    return replace(result, output=None, other_files=(), notes=notes, proto=result.to_proto())


def request_of(asked: Invocation) -> PatchRequest:
    flags = asked.flags
    return PatchRequest(
        asked.model,
        shapes=asked.shapes,
        output=flags["output"],
        inputs=asked.samples,
        choices=choices_of(asked),
        unverified=flags["unverified"],
        dry_run=flags["dry_run"],
        precision=PrecisionRequest(
            flags["convert"], flags["keep_fp16"], flags["keep_fp32"], flags["max_loss"]
        ),
        outputs=flags["outputs"],
        check_shapes=flags["check_shapes"],
        values=flags["values"],
        share_weights=flags["share_weights"],
        overwrite=asked.overwrite,
    )


def choices_of(asked: Invocation) -> Choices:
    flags = asked.flags
    return Choices(
        flags["allow_approximate"],
        flags["faster"],
        frozenset(flags["only"]),
        frozenset(flags["skip"]),
        prefer_time=prefers_time(flags["prefer"]),
        pin=flags["pin"],
    )


def with_chosen_fixes(asked: Self, choices: Choices) -> Self:
    """The invocation, with flags for what the user chose at the prompts or in the inspector."""
    return asked.with_flags(
        allow_approximate=choices.allow_approximate,
        faster=choices.faster,
        skip=tuple(sorted(choices.skip)),
    )


def target_of(asked: Invocation) -> Target:
    """One target that stands for all that were named."""
    if not asked.targets:
        flags = " or ".join(f"--target {name}" for name in asked.judged)
        raise InputError(f"A patch needs a target. Add {flags}, or several.")
    return resolve_all(asked.targets, asked.options)


def without_idle(asked: Self, names: Iterable[str]) -> Self:
    """Reset those of the flags `names` that are meant for other targets or precisions."""
    known = flags_of("patch")
    limited = [known[name] for name in names if name in known and asked.flags[name]]
    if not (limited := [each for each in limited if each.only_for]) or not asked.targets:
        return asked
    traits = device_of(members_of(target_of(asked))).traits
    lacking = {
        "int8": not traits.integers,
        "conversion": not (asked.flags["convert"] or traits.needs_float16),
        "float16": not traits.float16,
        "pins": not traits.can_pin,
    }
    idle = (each for each in limited if all(map(lacking.get, each.only_for)))
    return asked.with_flags(**{each.name: each.default for each in idle})
