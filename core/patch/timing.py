"""Time a patched model beside another on this machine's CPU. No choice depends on the figures."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opcheck.core.errors import InputError
from opcheck.core.io.inputs import FreeSizes, make_feeds
from opcheck.core.patch.loading import Loaded
from opcheck.core.patch.planning import Patched
from opcheck.core.plan.estimate import NOTABLE
from opcheck.core.plan.planner import Planner
from opcheck.core.results import Alarm, BeforeAfter, Gain, MixedPrecision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.jobs import release_graphs, release_memory
from opcheck.core.run.runner import Subject, fit_feeds_to
from opcheck.core.run.runs import Engine
from opcheck.core.run.timing import least_ms
from opcheck.core.target.protocol import Target
from opcheck.core.target.several import label, members_of

# On the verifier's small sizes, most of the time is the runtime's overhead.
_SIZES = FreeSizes(length=64, side=224), None
_MEASURABLE, _LEAST_MS = 1.07, 0.05  # less may be noise
_WORTHWHILE = 0.9  # of the float model's time


def faster_gain(loaded: Loaded, saved: Subject) -> Gain | None:
    """What `--faster` has gained, if the CPU is a target."""
    space = loaded.space
    if not (space.choices.faster and space.on_host):
        return None
    space.progress("Timing both models")
    return _measured_gain(loaded, (space.original, saved))


def int8_time(
    loaded: Loaded, patched: Patched, saved: Subject, precision: MixedPrecision | None
) -> tuple[MixedPrecision | None, list[Alarm]]:
    """`precision` with the INT8 model's measured share of the float time, and any warnings.

    The float model is the original, or the repaired one if only that runs here.
    """
    space, unquantized = loaded.space, patched.narrowed.unquantized
    if not (precision and unquantized and space.on_host):
        return precision, []
    space.progress("Timing")
    if judge := patched.rewritten.start.judge:  # the runtime is about to hold both models
        judge.release()
        release_graphs()
    for floats in (space.original, space.subject(unquantized)):
        if gain := _measured_gain(loaded, (floats, saved)):
            ratio = round(gain.after_ms / max(gain.before_ms, 1e-6), 3)
            slow = Alarm(
                f"{precision.name.upper()} {'is slower' if ratio > 1 else 'gains little'} on this "
                f"CPU: it takes {ratio:.2f} times as long as the float model."
            )
            most = _WORTHWHILE if precision.macs_share else _MEASURABLE
            is_slow = ratio > most and gain.after_ms > _LEAST_MS
            return replace(precision, cpu_time=ratio), [slow] * is_slow
    return precision, []


def slowed_targets(
    loaded: Loaded, patched: Patched, reports: Sequence[BeforeAfter], saved: Subject
) -> Iterator[Alarm]:
    """A warning for each of several targets that is made slower by what the others need."""
    members, choices = members_of(loaded.space.target), loaded.space.choices
    for member, pair in zip(members, reports, strict=True) if members[1:] else ():
        before, after, figure = pair.before, pair.after, None
        if member.traits.integers:  # its time is told with its accuracy
            continue
        if member.name == loaded.space.installed.name:
            figure = _cpu_slowdown(loaded, member, saved)
        elif after.estimate:
            alone = Planner(loaded.to_plan(patched.rewritten.start), member, choices)
            ms = alone.cost(alone.plan(choices.prefer_time)).ms
            if after.estimate.ms > ms * NOTABLE:
                figure = f"an estimated {after.estimate.ms / ms:.2f} times as long"
        elif loaded.request.precision.float_type:  # its casts are the user's own choice
            continue
        elif before.work and after.work and not before.findings:
            grown = after.work.moved_bytes / max(before.work.moved_bytes, 1)
            figure = f"{grown:.2f} times the memory traffic" if grown > NOTABLE else None
        if figure:
            yield Alarm(
                f"What the other targets need slows {label(member)}: it takes {figure}. "
                "A file for each target avoids this."
            )


def _cpu_slowdown(loaded: Loaded, cpu: Target, saved: Subject) -> str | None:
    """Against what a patch for the CPU alone would make."""
    if loaded.request.precision.float_type:  # it would be converted all the same
        return None
    alone = Planner(loaded.model, cpu, loaded.space.choices).plan(False)
    own = loaded.runnable.subject(alone.model) if alone.steps else loaded.space.original
    gain = _measured_gain(loaded, (own, saved))
    if gain and gain.after_ms > max(gain.before_ms * _MEASURABLE, gain.before_ms + _LEAST_MS):
        return f"{1 / gain.ratio:.2f} times as long, as measured on this machine's CPU"
    return None


def _measured_gain(loaded: Loaded, subjects: Sequence[Subject]) -> Gain | None:
    """Of the second subject over the first. None if either does not run here."""
    runner = loaded.space.runner
    for sizes in _SIZES:
        with contextlib.suppress(RunFailed, InputError):
            feeds = make_feeds(loaded.model, loaded.space.samples, sizes=sizes)
            runs = [
                (runner.runnable(s, Engine.OPTIMIZED), fit_feeds_to(feeds, s.model))
                for s in subjects
            ]
            runner.child.call(release_memory)
            was, now = runner.child.call(least_ms, runs)
            shapes = (
                f"{name}={'x'.join(map(str, value.shape))}"
                for name, value in feeds.items()
                if isinstance(value, np.ndarray) and value.ndim
            )
            return Gain(round(was, 4), round(now, 4), round(was / now, 3), tuple(shapes))
    return None
