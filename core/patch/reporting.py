"""The last stage of a patch: gather what the others found into its result."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from opcheck.core.graph.walk import all_nodes
from opcheck.core.io.inputs import feeds_to_build_for
from opcheck.core.io.stamp import SCRIPT, side_file_path
from opcheck.core.passes.edges import edge_changes
from opcheck.core.patch.checking import CheckedFile
from opcheck.core.patch.loading import Loaded
from opcheck.core.patch.planning import Patched
from opcheck.core.patch.script import build_script, preprocessing
from opcheck.core.patch.timing import faster_gain, int8_time, slowed_targets
from opcheck.core.plan.catalogue import summarise
from opcheck.core.plan.each_target import scans_after
from opcheck.core.plan.estimate import NOTABLE, grown_weights, growth_warnings, with_added_work
from opcheck.core.plan.scan import FreesLittle
from opcheck.core.quantize.float16.float32_layers import with_overflows
from opcheck.core.quantize.stages import PrecisionChange
from opcheck.core.results import (
    AppliedFix,
    BeforeAfter,
    MixedPrecision,
    PatchResult,
    Report,
    Verification,
)
from opcheck.core.rewrite.steps import PIN
from opcheck.core.target.protocol import Built, Target, Verdict
from opcheck.core.target.several import members_of
from opcheck.core.verify.imprecise import imprecise_notes, relabelled

_UNCHANGED = Verification(None, problem="Nothing was changed.")
_UNGAUGED = "The model did not run here, so no tensor was checked for float16 overflow."
_NO_FLOAT16 = "No node was converted: none computes in float16."


@dataclass(frozen=True)
class Reported:
    result: PatchResult
    side_files: Mapping[Path, bytes]


@dataclass(frozen=True)
class _BuildAdvice:
    """How the device builds a model."""

    arguments: Mapping[str, tuple[str, ...]] | None = None
    notes: tuple[str, ...] = ()
    files: Mapping[Path, bytes] = field(default_factory=dict)


def report_unwritten(loaded: Loaded, patched: Patched) -> PatchResult:
    """The result of a patch that changes nothing, or whose first steps failed their check."""
    after, notes = patched.before, list[str]()
    if loaded.is_sound and after[1:]:  # conflicts may be why nothing changed
        after, notes = _rescanned(loaded, patched, loaded.model, loaded.space.target)
    targets = _reports(loaded, patched, after)
    built = Built(loaded.model, loaded.request.model)
    recipe = _recipe(loaded, targets, built) if loaded.is_sound else _BuildAdvice()
    verification = _UNCHANGED if loaded.is_sound else loaded.verification
    differs, other_ms = _other_preference(loaded, patched, targets)
    return PatchResult(
        loaded.request.model,
        None,
        targets,
        _fixes(loaded, patched),
        replace(verification, imprecise=tuple(patched.imprecise.values())),
        (*_notes(patched), *notes, *recipe.notes),
        refused=not loaded.is_sound,
        accuracy=patched.rewritten.repair.accuracy,
        build=recipe.arguments,
        other_preference_ms=other_ms,
        other_preference_differs=differs,
        is_changed=bool(patched.narrowed.editor.steps),
    )


def report_file(loaded: Loaded, patched: Patched, checked: CheckedFile) -> Reported:
    """The `after` reports are fresh scans of the saved file."""
    answer = checked.answer
    target = answer.corrected(loaded.rules) if answer else loaded.rules
    after, notes = _rescanned(loaded, patched, checked.model, target)
    after = tuple(map(answer.reported, after)) if answer else after
    targets, fixes = _reports(loaded, patched, after), _fixes(loaded, patched)
    passed = checked.verification.passed
    is_excused = loaded.request.unverified or not patched.is_a_change
    refused = not (is_excused if passed is None else passed)
    precision, recipe, gain = _precision(patched), _BuildAdvice(), None
    if not refused:
        precision, slow = int8_time(loaded, patched, checked.subject, precision)
        notes += [*slow, *slowed_targets(loaded, patched, targets, checked.subject)]
        gain = faster_gain(loaded, checked.subject) if fixes else None
        built = Built(checked.model, loaded.output, patched.narrowed.scales)
        recipe = _recipe(loaded, targets, built)
    differs, other_ms = _other_preference(loaded, patched, targets)
    result = PatchResult(
        loaded.request.model,
        None,
        targets,
        fixes,
        replace(checked.verification, imprecise=tuple(patched.imprecise.values())),
        (*_notes(patched), *notes, *recipe.notes),
        refused,
        accuracy=checked.accuracy,
        precision=precision,
        build=recipe.arguments,
        other_preference_ms=other_ms,
        other_preference_differs=differs,
        is_changed=bool(patched.narrowed.editor.steps),
        gain=gain,
    )
    return Reported(result, recipe.files)


def _fixes(loaded: Loaded, patched: Patched) -> tuple[AppliedFix, ...]:
    """Without the pins, which the reports list."""
    steps = (step for step in patched.narrowed.editor.steps if step.name != PIN)
    return with_added_work(summarise(steps), loaded.model, patched.model)


def _notes(patched: Patched) -> Iterator[str]:
    rewritten = patched.rewritten
    yield from rewritten.plan.notes
    yield from edge_changes(rewritten.editor.model, patched.model)
    yield from (*rewritten.repair.notes, *patched.narrowed.notes)
    yield from imprecise_notes(patched.imprecise)
    repaired = (each.finding for each in (*rewritten.settled, *rewritten.repair.overflows))
    if probed := next((f for f in repaired if f.fix and "--inputs" in f.reason), None):
        yield f"Real samples may make {probed.fix} needless: {probed.reason}."
    if patched.goal.change is PrecisionChange.FLOAT32 and not rewritten.start.steps:
        yield _NO_FLOAT16
    if not (rewritten.repair.ran or rewritten.repair.overflows):
        yield _UNGAUGED


def _precision(patched: Patched) -> MixedPrecision | None:
    start = patched.rewritten.start
    if patched.goal.change is PrecisionChange.FLOAT32 and start.steps:
        return MixedPrecision("float32", (), len(list(all_nodes(start.model.graph))), None, 0)
    return patched.narrowed.precision


def _rescanned(
    loaded: Loaded, patched: Patched, model: ir.Model, target: Target
) -> tuple[tuple[Report, ...], list[str]]:
    """A report for each target, and notes on what the patch has made worse."""
    scans, conflicts = scans_after(model, target, loaded.space.choices.skip)
    after = tuple(map(loaded.sized.reported, scans))
    grown = growth_warnings(patched.before[0], after[0], _fixes(loaded, patched))
    # A scan of the result cannot tell if repairs have made the model slow on the fallback.
    advice = [note for note in patched.before[0].notes if isinstance(note, FreesLittle)]
    is_told = not after[0].device_nodes or any(isinstance(n, FreesLittle) for n in after[0].notes)
    return after, [
        *(() if is_told else advice),
        *conflicts,
        *grown,
        *grown_weights(loaded.model, model, loaded.space.target),
    ]


def _reports(loaded: Loaded, patched: Patched, after: Sequence[Report]) -> tuple[BeforeAfter, ...]:
    """With what only running the model has shown: overflow, and fixes that are poor in float16."""
    rewritten, precision = patched.rewritten, patched.narrowed.precision
    overflows = rewritten.repair.overflows
    if (
        precision and patched.goal.change is PrecisionChange.INT8_CACHE
    ):  # INT8 has a scale for any range
        overflows = [o for o in overflows if o.finding.fix or o.names & set(precision.wide_nodes)]
    pairs = [
        BeforeAfter(*(relabelled(report, patched.imprecise) for report in pair))
        for pair in zip(patched.before, after, strict=True)
    ]
    return tuple(with_overflows(loaded.space, pairs, (*rewritten.settled, *overflows)))


def _other_preference(
    loaded: Loaded, patched: Patched, targets: Sequence[BeforeAfter]
) -> tuple[bool, float | None]:
    """Whether the other `--prefer` gives a notably different time, and that time if it is sure.

    A check may take back a repair, so it is sure only if this patch has made them all too, and
    no later step has changed its own estimate.
    """
    planner, plan = patched.rewritten.planner, patched.rewritten.plan
    clock = planner.traits.clock
    if not (planner.is_timed and planner.traits.can_pin and clock and clock.spread):
        return False, None
    prefer_time = loaded.space.choices.prefer_time
    if prefer_time and planner.leaves_out_most(plan):  # planning all that again would be dear
        return True, None
    other = planner.plan(not prefer_time)
    own_ms, other_ms = (planner.cost(each).ms for each in (plan, other))
    if max(own_ms, other_ms) <= min(own_ms, other_ms) * NOTABLE:
        return False, None
    made = {(step.name, step.node) for step in plan.steps}
    timed = targets[loaded.device_index].after.estimate
    is_sure = (
        all(step.name == PIN or (step.name, step.node) in made for step in other.steps)
        and not (patched.goal.in_integers or patched.imprecise)
        and timed is not None
        and math.isclose(timed.ms, own_ms, rel_tol=1e-3)
    )
    return True, round(other_ms, 4) if is_sure else None


def _recipe(loaded: Loaded, targets: Sequence[BeforeAfter], built: Built) -> _BuildAdvice:
    members = members_of(loaded.space.target)
    builders = (m for m in (members[loaded.device_index], *members) if m.traits.build_command)
    builder = next(builders, None)
    if builder is None or (make := builder.traits.build_command) is None:
        return _BuildAdvice()
    built = replace(built, example=partial(feeds_to_build_for, loaded.model, loaded.space.samples))
    command = make(built)
    if any(f.verdict is Verdict.FAILS for f in targets[members.index(builder)].after.findings):
        return _BuildAdvice(files=command.files)  # it would not build
    if not command.arguments:
        return _BuildAdvice(notes=tuple(command.notes), files=command.files)
    said = preprocessing(loaded.model, loaded.space.samples)
    script = build_script(make(replace(built, path=Path(built.path.name))), builder.title, said)
    files = {**command.files, side_file_path(built.path, SCRIPT): script}
    return _BuildAdvice({command.program: command.arguments}, tuple(command.notes), files)
