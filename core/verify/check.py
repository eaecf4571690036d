"""Gather the evidence on whether another model keeps the original's answers, and weigh it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from opcheck.core.graph.values import element_count, static_shape
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.samples import Inputs, as_samples
from opcheck.core.progress import Counted, Progress
from opcheck.core.results import Comparison, Verification
from opcheck.core.run import jobs
from opcheck.core.run.arithmetic import Precision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.runner import Runner, Subject, fit_feeds_to
from opcheck.core.run.runs import REFERENCE, Engine, Run
from opcheck.core.shapes.bind import fed_inputs
from opcheck.core.verify.blank_outputs import inputs_for_blank_outputs
from opcheck.core.verify.compare import Difference, is_informative
from opcheck.core.verify.evidence import OutputEvidence
from opcheck.core.verify.exercise import (
    bytes_of,
    exercise,
    in_batches,
    run_samples,
    shapes_in_words,
)
from opcheck.core.verify.local import Checked, LocalCheck
from opcheck.core.verify.whole import Reference, run_each

REAL_DATA = "Pass real data with --inputs."


@dataclass(frozen=True)
class Weighed:
    """What the judge of loss has found for a model in a narrower type."""

    verification: Verification
    reordered: Collection[str] = ()  # outputs that cannot be compared value by value


class Check:
    """Collects what the comparisons of one pair of models show."""

    def __init__(
        self,
        runner: Runner,
        original: Subject,
        inputs: Inputs,
        progress: Progress,
        weighed: Weighed | None = None,
    ) -> None:
        self._weighed = weighed
        self._skipped = weighed.reordered if weighed else ()
        self._runner, self._original, self._progress = runner, original, progress
        self._samples = as_samples(inputs)
        progress("Running the original")
        found = exercise(runner, original, self._samples)
        self._later = found.later
        self._references = found.references
        self.local = LocalCheck(runner, original, found.inputs, progress)
        self.mismatches: list[str] = []
        self.gaps = [found.failure] if found.failure else []  # what could not be compared
        self.notes = found.notes
        self._outputs: dict[str, OutputEvidence] = {}
        self._compared: set[int | None] = set()  # the samples
        self._replacements: list[Comparison] = []
        self._in_place = False  # every change was shown right where it stands
        self._behind_idle: set[str | None] = set()  # outputs of changes that met no numbers
        self._changed_on_runtime: dict[str, None] = {}
        self._engine = found.references[0].run.engine if found.references else None
        self._informative = _is_hollow(original.model) or weighed is not None

    @property
    def outputs(self) -> dict[str, Difference]:
        return {name: each.verdict(self._in_place) for name, each in self._outputs.items()}

    def weigh(self, checked: Sequence[Checked], named: bool) -> None:
        """Note the replacements' outcomes, all but their failures. `named`: fixes made them."""
        gaps = len(self.gaps)
        for each in checked:
            found, tensor = each.difference, each.replaced.old.name or ""
            fix = " + ".join(each.fixes) if named else None
            where = f"{fix} at node '{each.node}'" if named else f"Tensor '{tensor}'"
            if found is None:
                self.gaps.append(f"{where} could not be compared: {each.problem}.")
                continue
            if found.passed is None:
                self.gaps.append(f"{where} {unsteady_output_text(found)}")
            self._replacements.append(
                Comparison(tensor, found.error, found.allowed, found.passed, fix, each.node)
            )
            self._informative |= any(outcome.informative for outcome in each.outcomes)
            if any(outcome.used_reference for outcome in each.outcomes):
                self._engine = self._engine or REFERENCE
        self._in_place = len(self.gaps) == gaps
        shown = (
            {e.tensor for e in self._weighed.verification.outputs if e.passed}
            if self._weighed
            else set()
        )
        if not named and shown.issuperset(v.name for v in self._original.model.graph.outputs):
            del self.gaps[gaps:]  # a conversion needs no more than that every output is right
        idle = [each.replaced.old for each in checked if not each.is_informative]
        graph = self._original.model.graph
        in_a_body = any(value.graph is not graph for value in idle)
        self._behind_idle = {v.name for v in (graph.outputs if in_a_body else _reached_by(idle))}
        self.notes += _not_reached(checked, self.local)

    def compare_outputs(
        self, other: Subject, precision: Precision, every_sample: bool = True
    ) -> None:
        """On every sample, until one differs."""
        self._progress("Comparing the outputs")
        if not self._references:
            return
        self._compare_batch(other, self._references, precision)
        if not self.mismatches:
            self._run_the_file_itself(other, fit_feeds_to(self._references[0].feeds, other.model))
        for batch in self._more_references() if every_sample else ():
            self._compare_batch(other, batch, precision)
        for index in (i for each in self._outputs.values() for i in each.doubts):
            self._recheck_in_place(index)

    def conclude(self, advice: str = "", first_difference: str | None = None) -> Verification:
        """`advice` is the next step after a mismatch."""
        outputs = self.outputs
        weighed = (
            {each.tensor for each in self._weighed.verification.outputs} if self._weighed else ()
        )
        unsure = {name: found for name, found in outputs.items() if found.passed is None}
        doubts = {name: each.doubts for name, each in self._outputs.items() if each.doubts}
        if not self._informative:
            self.gaps.append(f"Every result was NaN or empty. {REAL_DATA}")
        for name in doubts:
            output = f"Output '{name}'{self._where_unsure(name)}"
            if name in weighed:
                continue
            if name in unsure and not self._in_place:
                self.gaps.append(f"{output} {unsteady_output_text(unsure[name])}")
            else:
                self.notes.append(f"{output} was not compared: rounding alone moves it as much.")
        for name in (n for n, each in self._outputs.items() if each.is_void and n not in weighed):
            void = f"Output '{name}' was not compared: it is empty or NaN on these inputs."
            is_covered = self._in_place and name not in self._behind_idle
            (self.notes if is_covered else self.gaps).append(f"{void} {REAL_DATA}")
        skipped = {index for name in doubts.keys() - unsure.keys() for index in doubts[name]}
        errors = [each.error for each in outputs.values() if each.passed is not None]
        errors = errors or [each.max_abs_error for each in self._replacements if not each.passed]
        errors = errors or [found.error for found in unsure.values()]
        problem = f"{self.mismatches[0]} {advice}".strip() if self.mismatches else None
        found = Verification(
            passed=False if self.mismatches else None if self.gaps else True,
            max_abs_error=max(errors, default=None),
            reference=self._engine,
            problem=problem or next(iter(self.gaps), None),
            outputs=tuple(
                Comparison(name, each.error, each.allowed, each.passed)
                for name, each in outputs.items()
            ),
            replacements=tuple(self._replacements),
            notes=tuple(dict.fromkeys(self.notes)),
            changed_on_runtime=tuple(self._changed_on_runtime),
            first_difference=first_difference,
            samples=len(self._compared - skipped - {None}),
        )
        return with_loss(found, self._weighed.verification) if self._weighed else found

    def _more_references(self) -> Iterator[list[Reference]]:
        """The later samples, of which few are in memory at once. Else inputs for blank outputs."""
        first, samples = self._references[0], self._samples
        if samples is None and not self.mismatches:
            yield from filter(
                None, [inputs_for_blank_outputs(self._runner, self._original, first, self._outputs)]
            )
        for indices in in_batches(self._later, bytes_of(first.feeds, *[first.run.outputs] * 4)):
            if self.mismatches or samples is None:
                return
            self._progress(Counted("Comparing the outputs", indices[0], self._later.stop))
            batch, failure = run_samples(
                self._runner, self._original, samples, indices, [first.engine]
            )
            self.gaps += filter(None, [failure])
            if batch:
                yield batch
            batch.clear()

    def _compare_batch(
        self, other: Subject, references: Sequence[Reference], precision: Precision
    ) -> None:
        """With the optimizer off, and at the default level, where users will run it."""
        results = (data for each in references for data in each.run.outputs.values())
        self._informative = self._informative or any(map(is_informative, results))
        inputs = [fit_feeds_to(each.feeds, other.model) for each in references]
        for engine in other.engines:
            runs = run_each(self._runner, other, engine, inputs)
            # Where ONNX Runtime runs the original, it must run the other model too.
            if isinstance(runs[0], Run) or references[0].engine is engine:
                break
        tries = [("does not run", runs)]
        if engine is not Engine.PLAIN and isinstance(runs[0], Run):
            self.notes.append(
                f"The installed ONNX Runtime cannot be relied on for the second model; it ran on "
                f"{runs[0].engine}."
            )
        elif isinstance(runs[0], Run):
            optimized = run_each(self._runner, other, Engine.OPTIMIZED, inputs)
            tries.append(("fails at the default optimization level", optimized))
        for number, reference in enumerate(references):
            for fails, each in tries:
                self._compare_run(other, reference, each[number], precision, fails)
                if self.mismatches:
                    self._recheck_in_place(reference.sample)
                    return
            reference.forget_trials()
        if self._original.distrusted:
            self._compare_with_runtime(other, references, precision)

    def _compare_run(
        self,
        other: Subject,
        reference: Reference,
        run: Run | RunFailed,
        precision: Precision,
        fails: str,
    ) -> None:
        at = f" at {shapes_in_words(reference.feeds)}" if self._references[1:] else ""
        if self._samples and reference.sample is not None:
            at = f" on {self._samples.each[reference.sample]}"
        if isinstance(run, RunFailed):
            # An optimizer that breaks the original too is not the other model's fault.
            plain = fails == "does not run" or reference.engine is not Engine.PLAIN
            if plain or reference.optimized is not None:
                self.mismatches.append(f"The second model {fails}{at}: {run}.")
            return
        self._compared.add(reference.sample)
        outputs = self._as_the_original(run, other, reference, precision)
        declared = {value.name: value for value in self._original.model.graph.outputs}
        for name, found in reference.compare(outputs, precision, self._skipped).items():
            is_hollow = element_count(declared[name]) == 0 or _is_hollow(self._original.model)
            seen = self._outputs.setdefault(name, OutputEvidence(is_void=not is_hollow))
            seen.add(found, reference.run.outputs[name], reference.sample, precision)
            if found.passed is False:
                self.mismatches.append(f"Output '{name}' differs{at}: {found}.")

    def _recheck_in_place(self, sample: int | None) -> None:
        """Have every change compared where it stands on this sample too, as on the first."""
        if sample is not None and sample != self._references[0].sample:
            model = self._original.model
            self.local.doubtful[sample] = partial(make_feeds, model, self._samples, sample)

    def _where_unsure(self, name: str) -> str:
        unsure = [index for index in self._outputs[name].doubts if index is not None]
        if not (self._samples and 0 < len(unsure) < len(self._samples.each)):
            return ""
        return f" on {self._samples.each[unsure[0]]}" + f" and {len(unsure) - 1} more" * (
            len(unsure) > 1
        )

    def _as_the_original(
        self, run: Run, other: Subject, reference: Reference, precision: Precision
    ) -> dict[str, object]:
        old = {value.name: value for value in self._original.model.graph.outputs}
        reshaped = {
            new.name: run.outputs[new.name]
            for new in other.model.graph.outputs
            if new.name and new.name in old
            if is_reshape_of(new, old[new.name])
            or (precision.eps and is_retyped(new, old[new.name]))
        }
        return run.outputs | reference.reshaped(reshaped)

    def _compare_with_runtime(
        self, other: Subject, references: Sequence[Reference], precision: Precision
    ) -> None:
        """Users have had ONNX Runtime's answer so far, even where it is not the standard's."""
        inputs = [each.feeds for each in references]
        before = run_each(self._runner, self._original, Engine.PLAIN, inputs)
        inputs = [fit_feeds_to(feeds, other.model) for feeds in inputs]
        after = run_each(self._runner, other, Engine.PLAIN, inputs)
        for reference, was, now in zip(references, before, after, strict=True):
            if isinstance(was, Run) and isinstance(now, Run):
                old = reference.compare(was.outputs, precision)
                outputs = self._as_the_original(now, other, reference, precision)
                new = reference.compare(outputs, precision)
                for name in (n for n in old if old[n].passed is False and new[n].passed):
                    if name not in self._changed_on_runtime:
                        self.notes.append(
                            f"Output '{name}' changes on ONNX Runtime. It now follows the ONNX "
                            f"standard; {was.engine} computes the original wrongly: {old[name]}."
                        )
                    self._changed_on_runtime[name] = None

    def _run_the_file_itself(self, other: Subject, feeds: dict[str, object]) -> None:
        """A copy was run if its values are random, but the file too must load and run."""
        if other.file and other.file.suffix != ".onnxtxt" and other.is_random:
            try:
                self._runner.child.call(jobs.run, other.file, Engine.OPTIMIZED, feeds)
            except RunFailed as failure:
                self.mismatches.append(f"The second model does not run: {failure}.")


def with_loss(compared: Verification, weighed: Verification) -> Verification:
    """The verdict on a model that was compared value by value, and also held to `--max-loss`."""
    outputs = merged_outputs(compared.outputs, weighed.outputs)
    graver = min((compared, weighed), key=lambda each: (False, None, True).index(each.passed))
    errors = [each.max_abs_error for each in outputs if each.passed is not None]
    return replace(
        compared,
        passed=graver.passed,
        problem=graver.problem,
        outputs=outputs,
        replacements=(*compared.replacements, *weighed.replacements),
        max_abs_error=max(errors, default=compared.max_abs_error),
        notes=(*compared.notes, *weighed.notes),
        samples=max(compared.samples, weighed.samples),
    )


def merged_outputs(
    compared: Sequence[Comparison], weighed: Sequence[Comparison]
) -> tuple[Comparison, ...]:
    """An output fails if either check fails it, and else passes if either has shown it right."""
    found = {each.tensor: each for each in weighed}
    for each in compared:
        other = found.get(each.tensor)
        if other is None or (each.passed is not None and other.passed is not False):
            found[each.tensor] = each
    return tuple(found.values())


def _reached_by(values: Sequence[ir.Value]) -> set[ir.Value]:
    found, pending = set(values), list(values)
    while pending:
        for node in pending.pop().consumers():
            pending += (value for value in node.outputs if value not in found)
            found.update(node.outputs)
    return found


def is_reshape_of(new: ir.Value, old: ir.Value) -> bool:
    count = element_count(old)
    same_count = count is not None and count == element_count(new)
    return same_count and static_shape(new) != static_shape(old)


def is_retyped(new: ir.Value, old: ir.Value) -> bool:
    """Whether they are floats of different types."""
    return new.dtype != old.dtype and all(
        v.dtype and v.dtype.is_floating_point() for v in (new, old)
    )


def unsteady_output_text(found: Difference) -> str:
    return (
        f"could not be compared: it is {found}, but rounding alone moves the original's about as "
        f"far as its values reach. {REAL_DATA}"
    )


def _not_reached(checked: Sequence[Checked], local: LocalCheck) -> list[str]:
    notes = []
    if made_up := sum(bool(each.outcomes) and not each.on_real_tensors for each in checked):
        notes.append(
            f"{made_up} of the changes were compared on generated tensors, since the original "
            "does not run that far on these inputs."
        )
    for node, seen in local.conditions.items():
        for branch in sorted({"then", "else"} - {"then" if each else "else" for each in seen}):
            notes.append(
                f"No input took the {branch} branch of '{node.name}'; its changes, if any, were "
                "compared on their own."
            )
    return notes


def _is_hollow(model: ir.Model) -> bool:
    """Whether no data could give other results than the empty ones."""
    sides = fed_inputs(model), model.graph.outputs
    return any(all(element_count(value) == 0 for value in side) for side in sides)
