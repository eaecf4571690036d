"""Compare what a target computed with the original model's outputs on the CPU."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx_ir as ir

from opcheck.core.ask.symptoms import allowing_own_types
from opcheck.core.bench.builder import Build, Builder, Job, RunsSamples
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count
from opcheck.core.graph.walk import all_nodes
from opcheck.core.io.record import patches_of
from opcheck.core.io.samples import Samples
from opcheck.core.loss.judge import Candidates, Judge
from opcheck.core.results import Comparison, Verification
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.run import arithmetic
from opcheck.core.run.arithmetic import Precision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.runner import Runner, Subject, fit_feeds_to
from opcheck.core.run.runs import Engine, Feeds
from opcheck.core.verify.check import REAL_DATA, merged_outputs, unsteady_output_text
from opcheck.core.verify.compare import Difference, is_informative
from opcheck.core.verify.exercise import bytes_of, in_batches, run_samples
from opcheck.core.verify.pair import in_own_types
from opcheck.core.verify.whole import Reference

# The step of a device's arithmetic. Each is coarser than the type's own, since devices also use
# lookup tables and narrow sums; `benchmarks/bench/tolerance.py` checks them.
GPU_FLOAT32_EPS = 2.0**-13
FLOAT16_EPS = 2.0**-8
INT8_EPS = arithmetic.INT8_EPS


RunEach = Callable[[Sequence[Feeds]], list[Feeds]]


@dataclass(frozen=True)
class DeviceLimit:
    judge: Judge  # of the float original
    percent: float


@dataclass
class Agreement:
    outputs: dict[Build, list[Comparison]] = field(default_factory=dict)
    # False for a model that differs from the original, None for one that could not be compared.
    verdicts: dict[Build, bool | None] = field(default_factory=dict)
    reference: str | None = None
    problem: str | None = None
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Agreement") -> None:
        self.outputs |= other.outputs
        self.verdicts |= other.verdicts
        self.reference, self.problem = (
            self.reference or other.reference,
            self.problem or other.problem,
        )
        self.notes = list(dict.fromkeys((*self.notes, *other.notes)))


def compare(
    runner: Runner,
    original: Subject,
    feeds: Mapping[str, Any],
    builds: Sequence[Build],
    builder: Builder,
    precision: Precision,
    samples: Samples | None = None,
    limit: DeviceLimit | None = None,
) -> Agreement:
    """`precision.eps` is the device's step, or 0 if it computes as the reference does.

    A device that computes in a narrow type is held to a `limit` on its loss too.
    """
    try:
        reference = Reference(runner, original, dict(feeds))
    except RunFailed as failure:
        return Agreement(problem=f"The original does not run on the CPU reference: {failure}.")
    found = Agreement(reference=reference.run.engine)
    empty = all(element_count(value) == 0 for value in original.model.graph.outputs)
    if not empty and not any(map(is_informative, reference.run.outputs.values())):
        found.problem = "Every output is NaN or empty. Pass real data with --inputs."
        return found
    ran: dict[Build, Job] = {}
    skipped = limit.judge.terms.reordered if limit else set()
    hollow = {value.name for value in original.model.graph.outputs if element_count(value) == 0}
    void = {n for n, data in reference.run.outputs.items() if not is_informative(data)} - hollow
    for build in builds:
        ran[build] = build.job
        subject = Subject(build.job.model, build.job.path)
        changes = ["the random draws fixed"] * subject.is_random
        if (unrounded := _without_accuracy_level(subject.model)) is not None:
            subject = Subject(unrounded)
            changes.append("no accuracy_level, which lets MatMulNBits round its input")
        if changed := " and ".join(changes):
            found.notes.append(f"Outputs come from a second build, with {changed}.")
            path = runner.runnable(subject, Engine.PLAIN)
            repeatable = builder.build(build.job.at(path))
            if repeatable.error is not None:
                found.problem = f"A copy with {changed} failed: {repeatable.error}"
                continue
            build.outputs, ran[build] = repeatable.outputs, repeatable.job
        if missing := {v.name for v in build.job.model.graph.outputs} - build.outputs.keys():
            found.problem = f"The runtime did not give back the output {min(map(str, missing))}."
            continue
        differences = check(reference, build.outputs, build.job, precision, skipped)
        found.outputs[build] = [
            Comparison(name, d.error, d.allowed, None if d.passed and name in void else d.passed)
            for name, d in differences.items()
        ]
        found.verdicts[build] = _verdict(found.outputs[build])
        for name in (each.tensor for each in found.outputs[build] if each.passed is None):
            why = (
                f"is empty or NaN. {REAL_DATA}"
                if name in void
                else unsteady_output_text(differences[name])
            )
            found.problem = f"Output '{name}' {why}"
    device = builder if isinstance(builder, RunsSamples) and samples else None
    if device and samples:
        size = 2 * bytes_of(dict(feeds), reference.run.outputs)
        for indices in in_batches(range(1, len(samples.files)), size):
            if not (agreeing := [b for b in found.verdicts if found.verdicts[b] is not False]):
                break
            later, unrun = run_samples(runner, original, samples, indices, [reference.engine])
            for build in agreeing:
                worst = {each.tensor: each for each in found.outputs[build]}
                differs = _compare_each(worst, ran[build], device, later, precision, skipped)
                found.outputs[build] = list(worst.values())
                if differs:
                    found.verdicts[build] = False
                    found.problem = f"On {samples.each[differs[0]]}, {differs[1]}."
                elif unrun:
                    found.verdicts[build], found.problem = None, unrun
    if samples and (count := len(samples.files)) > 1:
        first = f"{samples.each[0]}, the first of {count:,} samples."
        on_the_cpu = "A patched model is compared on all of them on the CPU."
        found.notes.append(
            f"Timed on {first}" if device else f"The device ran {first} {on_the_cpu}"
        )
    for build in [b for b in found.verdicts if found.verdicts[b] is not False]:
        if limit:
            _hold_to(limit, found, build, partial(device.run_each, ran[build]) if device else None)
    if all(found.verdicts.get(build) for build in builds):
        found.problem = None
    return found


def _verdict(outputs: Sequence[Comparison]) -> bool | None:
    return min((each.passed for each in outputs), key=(False, None, True).index, default=True)


def _hold_to(limit: DeviceLimit, found: Agreement, build: Build, run_each: RunEach | None) -> None:
    """Weigh what the device gave, on every sample if it can run others than the first."""

    def run(samples: Sequence[Feeds]) -> list[list[Feeds]]:
        inputs = [fit_feeds_to(feeds, build.job.model) for feeds in samples]
        return [[each] for each in (run_each(inputs) if run_each else [build.outputs])]

    judge, compared = limit.judge, found.outputs[build]
    try:
        (losses,) = judge.weigh(Candidates(1, run), None if run_each else [0])
    except RunFailed as failure:
        found.verdicts[build], found.problem = None, f"The loss cannot be measured: {failure}."
        return
    weighed = judge.rule(losses, limit.percent, f"On the device, {build.job.source.name}")
    if weighed.passed is False and judge.data.samples is None:  # noise is not what it was made for
        outputs = tuple(replace(each, passed=None) for each in weighed.outputs)
        weighed = replace(weighed, outputs=outputs, problem=f"{weighed.problem} {REAL_DATA}")
    was_unrun = found.verdicts[build] is None and _verdict(compared) is not None
    found.outputs[build] = list(merged_outputs(compared, weighed.outputs))
    if not was_unrun:
        found.verdicts[build] = verdict = _verdict(found.outputs[build])
        found.problem = found.problem if verdict else weighed.problem or found.problem


def _compare_each(
    worst: dict[str, Comparison],
    job: Job,
    builder: RunsSamples,
    references: Sequence[Reference],
    precision: Precision,
    skipped: Collection[str],
) -> tuple[int, str] | None:
    """Keeps each output's `worst` comparison. Gives the first sample that differs, and how."""
    if not references:
        return None
    try:
        runs = builder.run_each(job, [fit_feeds_to(each.feeds, job.model) for each in references])
    except RunFailed as failure:
        return references[0].sample or 0, f"or a later sample, the model fails: {failure}"
    for reference, outputs in zip(references, runs, strict=True):
        for name, found in check(reference, outputs, job, precision, skipped).items():
            if found.passed is False or (found.passed and found.error > worst[name].max_abs_error):
                worst[name] = Comparison(name, found.error, found.allowed, found.passed)
            if found.passed is False:
                return reference.sample or 0, f"output '{name}' is {found}"
        reference.forget_trials()
    return None


def _without_accuracy_level(model: ir.Model) -> ir.Model | None:
    """The reference ignores it, and room for int8's rounding would hide most faults."""
    if not any(attribute(node, "accuracy_level", 0) > 1 for node in all_nodes(model.graph)):
        return None
    copy = copy_model(model)
    for node in all_nodes(copy.graph):
        node.attributes.pop("accuracy_level", None)
    return copy


def check(
    reference: Reference,
    outputs: Mapping[str, Any],
    job: Job,
    precision: Precision,
    skipped: Collection[str] = (),
) -> dict[str, Difference]:
    own = in_own_types(precision, job.model)
    if own != precision:  # a GPU computes float16 as such, where the CPU widens it
        precision = replace(own, eps=max(own.eps, FLOAT16_EPS if precision.eps else 0))
    if any(record.standalone for record in patches_of(job.model)):
        outputs = reference.reshaped(outputs)
    found = reference.compare(outputs, precision, skipped)
    if reference.drop_wrong_optimizer(allowing_own_types(precision, job.model), skipped):
        return reference.compare(outputs, precision, skipped)
    return found


def weigh_pair(
    found: Agreement, last: Build, pair: Verification, on_host: bool, is_needed: bool = False
) -> None:
    """One input on the device shows less than `verify` does on the CPU.

    `is_needed`: the build was compared with its own model, so only `pair` ties it to the original.
    """
    if is_needed and last in found.outputs:
        errors = {each.tensor: each.max_abs_error for each in pair.outputs}
        found.outputs[last] = [
            replace(each, max_abs_error=errors[each.tensor], tolerance=None)
            if errors.get(each.tensor, 0) > each.max_abs_error
            else each
            for each in found.outputs[last]
        ]
    if last in found.verdicts and (pair.passed is False or (is_needed and not pair.passed)):
        found.verdicts[last], found.problem = pair.passed, pair.problem
    elif found.verdicts.get(last, False) is None and pair.passed and on_host:
        found.verdicts[last], found.problem = True, None
        found.notes += pair.notes
    elif is_needed:
        found.notes += pair.notes
