"""The last stage of a change of precision: what the saved file has lost."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from opcheck.core.io.inputs import make_feeds
from opcheck.core.loss.dataset import Dataset
from opcheck.core.loss.judge import MEASURING, Judge
from opcheck.core.loss.limit import Losses
from opcheck.core.passes.float_types import widen
from opcheck.core.passes.shared_scales import coarse_quantizers
from opcheck.core.quantize.float16.stand_ins import (
    ended_at,
    ends_before,
    post_processing,
    suppressed_outputs,
)
from opcheck.core.quantize.nodes import engine_for
from opcheck.core.quantize.simulation import Simulation, release
from opcheck.core.quantize.stages import Goal, Narrowed, PrecisionChange, Start, Workspace
from opcheck.core.quantize.start import edited, judge_of
from opcheck.core.quantize.stripping import Stripping
from opcheck.core.results import Accuracy, Verification
from opcheck.core.run import jobs
from opcheck.core.run.arithmetic import FLOAT16_EPS, Precision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.runner import Subject, fit_feeds_to
from opcheck.core.run.runs import Engine
from opcheck.core.run.tensors import is_float
from opcheck.core.verify.check import Check, Weighed, with_loss
from opcheck.core.verify.whole import run_on_any_engine

_IN_FLOAT32 = "The original overflows, so the reference is the original computed in float32."


@dataclass(frozen=True)
class FileLoss:
    """What the judge has found for the saved file."""

    weighed: Weighed
    accuracy: tuple[Accuracy, ...] = ()


def weigh_file(
    space: Workspace, goal: Goal, start: Start, narrowed: Narrowed, saved: Subject
) -> FileLoss | None:
    """What the saved file loses against the original. None if no layer has become narrower."""
    if narrowed.problem:
        return FileLoss(Weighed(Verification(False, problem=narrowed.problem)))
    if start.judge is None or narrowed.precision is None:
        return None
    try:
        if goal.in_integers:
            return _of_int8(space, goal, start.judge, narrowed, saved)
        return _of_float16(goal, start.judge, narrowed, saved)
    except RunFailed as failure:
        problem = f"The model does not run in {narrowed.precision.name}: {failure}."
        return FileLoss(Weighed(Verification(False, problem=problem)))
    finally:
        release(space.runner)


def _of_int8(
    space: Workspace, goal: Goal, judge: Judge, narrowed: Narrowed, saved: Subject
) -> FileLoss:
    """The search has held its choice to the limit on every sample. The file meets the held-out."""
    split, searched = narrowed.split, narrowed.searched
    assert split is not None and searched is not None
    is_measured = space.on_host and narrowed.rounding is None
    if narrowed.rounding is not None:
        candidate = Simulation(judge, saved).rounded(narrowed.rounding)
    else:
        _load_as_users_do(space, judge, narrowed, saved)
        candidate = judge.running([saved], engine_for(is_measured))
    (held_out,) = judge.weigh(candidate, split.held_out)
    name = f"{'Run on the CPU' if is_measured else 'Simulated'}, INT{goal.bits}"
    found = judge.rule(
        held_out if held_out.breach(goal.max_loss) else searched, goal.max_loss, name
    )
    return FileLoss(Weighed(found), held_out.accuracy(split.is_apart, not is_measured))


def _load_as_users_do(space: Workspace, judge: Judge, narrowed: Narrowed, saved: Subject) -> None:
    """Raises RunFailed if the optimizer fails on the file, and not on its float model."""
    if saved.file and not saved.distrusted and narrowed.unquantized:
        call, feeds = space.runner.child.call, fit_feeds_to(judge.data.feeds(0), saved.model)
        if failure := call(jobs.failure_of, saved.file, feeds):
            floats = space.runner.runnable(space.subject(narrowed.unquantized), Engine.OPTIMIZED)
            if not call(jobs.failure_of, floats, feeds):
                raise RunFailed(failure)


def _of_float16(goal: Goal, judge: Judge, narrowed: Narrowed, saved: Subject) -> FileLoss:
    """Node by node, since ONNX Runtime would compute most of the file in float32."""

    def weigh(by: Judge, subject: Subject) -> Losses:
        return by.weigh(by.running([subject], Engine.MIXED))[0]

    name, stand_ins = "Simulated, float16", narrowed.stand_ins
    excused = stand_ins.outputs if stand_ins else ()
    losses = weigh(judge, saved).without(excused)
    found = judge.rule(losses, goal.max_loss, name, excused)
    if stand_ins and found.passed:
        ended = Subject(ended_at(saved.model, stand_ins.ends), distrusted=saved.distrusted)
        inner = stand_ins.judge.rule(weigh(stand_ins.judge, ended), goal.max_loss, name)
        note = (
            f"The inputs do not bring out '{stand_ins.outputs[0]}', so the tensors before it were "
            "compared, and the nodes after those are left as they were."
        )
        found = replace(found, passed=inner.passed, problem=inner.problem)
        found = replace(found, replacements=inner.outputs, notes=(note, *found.notes))
    if found.passed is False:
        advice = "Keep more nodes in float32 with --keep-fp32, or raise --max-loss."
        found = replace(found, problem=f"{found.problem} {advice}")
    reordered = {*judge.terms.reordered, *suppressed_outputs(judge.original.model.graph)}
    return FileLoss(Weighed(found, reordered), losses.accuracy(False, True))


def with_int8_loss(fixes: Verification, loss: Verification) -> Verification:
    """`fixes` is the verdict on all that the patch did before it rounded anything."""
    found = with_loss(fixes, loss)
    return replace(found, max_abs_error=fixes.max_abs_error, before_quantizing=True)


def check_start_against_original(
    space: Workspace, goal: Goal, start: Start, saved: Subject, found: Verification
) -> Verification:
    """The fixes were checked against the start. This checks what made that from the original."""
    if found.passed is False or not start.steps:
        return found
    if start.stripping:
        return _without_quantization(space, goal, start, start.stripping, saved, found)
    if found.passed and goal.change is PrecisionChange.UNSHARE:
        return _unshared(space, start, found)
    if found.passed and start.overflowed and not goal.in_integers:
        wide = Subject(edited(space, widen).model, distrusted=space.original.distrusted)
        found = _within_float16(space, wide, saved, found)
        return replace(found, notes=(*found.notes, _IN_FLOAT32))
    if found.passed and goal.change is PrecisionChange.FLOAT32:
        return _within_float16(space, space.original, saved, found)
    return found


def gained_by_float32(space: Workspace, start: Start) -> tuple[Accuracy, ...]:
    """What the original loses beside the model that it has become."""
    with contextlib.suppress(RunFailed):
        if space.samples:
            judge = judge_of(space, start, Dataset(space.original.model, space.samples))
            (losses,) = judge.weigh(judge.running([space.original], Engine.MIXED), step=MEASURING)
            return losses.accuracy(held_out=False, simulated=True)
    return ()


def _within_float16(
    space: Workspace, reference: Subject, saved: Subject, fixes: Verification
) -> Verification:
    check = Check(space.runner, reference, space.samples, space.progress)
    check.compare_outputs(saved, Precision(FLOAT16_EPS))
    return replace(check.conclude(), replacements=fixes.replacements)


def _without_quantization(
    space: Workspace,
    goal: Goal,
    start: Start,
    stripping: Stripping,
    saved: Subject,
    found: Verification,
) -> Verification:
    """A model that is very sensitive to noise would excuse any change by its own rounding."""
    found = stripping.weigh(found, saved.model, space.choices.allow_approximate)
    if not found.passed or space.choices.allow_approximate or start.judge is None:
        return found
    judge = Judge(space.runner, space.original, start.judge.data, space.progress)
    forms = [space.subject(model) for model in stripping.forms]
    with contextlib.suppress(RunFailed):
        losses = judge.weigh(judge.running(forms, Engine.MIXED), step="Comparing with Q/DQ")
        if all(breaches := [each.breach(goal.max_loss) for each in losses]) and breaches[-1]:
            said = judge.in_words(breaches[-1], goal.max_loss, "Simulated, removing Q/DQ")
            return replace(found, passed=False, problem=f"{said} --allow-approximate accepts that.")
    return found


def _unshared(space: Workspace, start: Start, found: Verification) -> Verification:
    """That repair is meant to change the answers: by half a step of each scale at most."""
    before = space.original
    graph, feeds = before.model.graph, make_feeds(before.model, space.samples)
    ends = ends_before(graph, post_processing(graph, [v.name or "" for v in graph.outputs]))
    try:
        was, now = (
            run_on_any_engine(space.runner, space.subject(cut), fit_feeds_to(feeds, cut))[1].outputs
            for cut in (ended_at(before.model, ends), ended_at(start.model, ends))
        )
    except RunFailed as failure:
        return replace(found, passed=None, problem=f"The model does not run: {failure}.")
    pairs = [(data, now[name]) for name, data in was.items() if is_float(data) and data.size]
    change = max((np.abs(b.clip(a.min(), a.max()) - a).max() for a, b in pairs), default=0)
    allowed = sum(coarse_quantizers(before.model).values()) / 2
    note = (
        f"Without the shared scale, one input's results move by {change:.3g}, where its rounding "
        f"explains {allowed:.3g}. The error above is that of other fixes."
    )
    if change > allowed * 1.001:
        return replace(found, passed=False, problem=note)
    return replace(found, notes=(*found.notes, note))
