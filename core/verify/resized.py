"""Check the model that a patch starts from, where that is not the file's, and at named sizes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.budget import check_run_size
from opcheck.core.graph.values import byte_size, rank, shape_text
from opcheck.core.io.inputs import ENDS, FreeSizes, make_feeds
from opcheck.core.io.samples import Inputs
from opcheck.core.resize.axes import AxisRole, Root
from opcheck.core.resize.sized import Resizing, Sized, with_constants_folded
from opcheck.core.results import Verification
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.run.arithmetic import Precision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Engine, Feeds, Run
from opcheck.core.shapes.analyse import at_sizes
from opcheck.core.shapes.batches import BatchShapes
from opcheck.core.shapes.bind import CHECKED, fed_inputs, spans
from opcheck.core.shapes.contradictions import follows_standard_nodes, shape_fault
from opcheck.core.target.protocol import Target, judge
from opcheck.core.verify.batches import (
    GENERATED_SAMPLES,
    BatchCheck,
    Mixed,
    Unshown,
    check_all_are_read,
    feeds_like,
    shapes_of,
    without_noise,
)
from opcheck.core.verify.compare import is_informative
from opcheck.core.verify.exercise import settle_generated_sizes, shapes_in_words
from opcheck.core.verify.pair import verify_pair
from opcheck.core.verify.stacking import Batch
from opcheck.core.verify.whole import Reference, run_each, run_on, run_on_any_engine

_BATCH, _LARGEST_BATCH = 3, 8  # for a free batch, and the most samples that are compared one by one
_TAPPED_BYTES = 2**26  # of the inner tensors that are compared, for one sample
_PASSED = Verification(True)


class _Refused(Exception):
    def __init__(self, problem: str, passed: bool | None = False) -> None:
        self.verification = Verification(passed, problem=problem)


def checked_start(
    runner: Runner,
    installed: Target,
    sized: Sized,
    values: Sequence[str],
    ifs: bool,
    inputs: Inputs,
) -> tuple[Sized, Verification]:
    """The model that a patch starts from, and whether resizing and folding kept the answers."""
    found = check_resizing(runner, installed, sized, inputs)
    if found.passed is not True and not sized.was_asked:  # nobody needs it, so the finding stays
        why = (found.problem or "").removesuffix(".")
        sized, found = (
            replace(sized, model=sized.judged, steps=(), resizing=None, obstacle=why),
            _PASSED,
        )
    sized = with_constants_folded(sized, values, ifs)
    if sized.unfolded:
        first, second = (Subject.of(model, installed) for model in (sized.unfolded, sized.model))
        found = combined_verdict(found, verify_pair(runner, first, second, Precision(), inputs))
    return sized, found


def check_resizing(
    runner: Runner, installed: Target, sized: Sized | None, inputs: Inputs = None
) -> Verification:
    """The notes say what was compared."""
    try:
        resizing = sized and sized.resizing
        return _ResizeCheck(runner, installed, resizing, inputs).run() if resizing else _PASSED
    except _Refused as refusal:
        return refusal.verification


def combined_verdict(first: Verification, then: Verification) -> Verification:
    """The verdict on two steps in a row."""
    notes = tuple(dict.fromkeys((*first.notes, *then.notes)))
    sizes = tuple(dict.fromkeys((*first.uncompared_sizes, *then.uncompared_sizes)))
    if first.passed is False or (first.passed is None and then.passed):
        return replace(first, notes=notes, uncompared_sizes=sizes)
    errors = [error for error in (first.max_abs_error, then.max_abs_error) if error is not None]
    error = max(errors, default=None)
    return replace(then, notes=notes, max_abs_error=error, uncompared_sizes=sizes)


def check_named_sizes(runner: Runner, installed: Target, subject: Subject) -> Verification:
    """Run a model at `--check-shape`, and at both ends of its ranges."""
    model = subject.model
    ends = ENDS if spans(model) else [FreeSizes()] * (CHECKED in model.graph.meta)
    places = []
    for feeds in (make_feeds(model, None, 0, end) for end in ends):
        where = f"The model does not run at {shapes_in_words(feeds)}"
        arrays = {name: data for name, data in feeds.items() if isinstance(data, np.ndarray)}
        fed = {(name, i): n for name, data in arrays.items() for i, n in enumerate(data.shape)}
        check_run_size(there := at_sizes(model, fed))
        for node in there.graph:
            if (fault := shape_fault(node)) and follows_standard_nodes(node):
                return Verification(False, problem=f"{where}: at {node.name}, {fault}.")
        # The reference is lenient, so it stands in only where the runtime is known not to serve.
        known = judge(model, installed, is_trial=True)
        try:
            if known.reasons or known.model_reasons:
                run_on_any_engine(runner, subject, feeds)
            else:
                run_on(runner, subject, Engine.PLAIN, feeds)
        except RunFailed as failure:
            return Verification(None, problem=f"{where}: {str(failure).rstrip('.')}.")
        places.append(shapes_in_words(feeds))
    return Verification(True, notes=(f"Run at {' and at '.join(places)}.",) * bool(places))


@dataclass
class _ResizeCheck:
    runner: Runner
    installed: Target
    resizing: Resizing
    inputs: Inputs
    errors: list[float] = field(default_factory=list)

    def run(self) -> Verification:
        freed, notes = self.resizing.freed, list[str]()
        check_run_size(self.resizing.result)
        old = {place: root.old for root in freed.roots if root.baked for place in root.places}
        original = at_sizes(self.resizing.original, {**self.resizing.settled, **old})
        batch = next((r for r in freed.roots if r.baked and r.role is AxisRole.BATCH), None)
        taps = list(self._taps(original, batch))
        before, after = (self._tapped(model, taps) for model in (original, freed.model))
        if batch:
            notes.append(self._check_batch(before, after, batch))
            others = (v for v in fed_inputs(original) if v.name not in freed.outside_batch)
            if shared := [value.name or "" for value in others if (rank(value) or 0) > 1]:
                notes.append(
                    f"All samples share {', '.join(shared)}. --shape can give it a batch too."
                )
        else:
            reference = self._reference(before)
            self._compare(reference, self._run(after, reference.feeds).outputs, "at its own size")
        self._check_result()
        changed = {name for root in freed.roots if root.is_extent for name, _ in root.places}
        inputs = (value for value in fed_inputs(self.resizing.result) if value.name in changed)
        return Verification(
            True,
            max(self.errors, default=None),
            notes=tuple(notes),
            uncompared_sizes=tuple(f"{value.name}={shape_text(value)}" for value in inputs),
        )

    def _taps(self, original: ir.Model, batch: Root | None) -> Iterator[str]:
        """Rewritten tensors, since noise can leave an output blank whatever happens inside."""
        freed, room = self.resizing.freed, _TAPPED_BYTES
        values = {value.name: value for node in original.graph for value in node.outputs}
        kept = {value.name for node in freed.model.graph for value in node.outputs}
        for name in (name for name in reversed(freed.rewritten) if name in kept):
            size = byte_size(values[name])
            if size and size <= room and (batch is None or name in freed.outside_batch):
                room -= size
                yield name

    def _tapped(self, model: ir.Model, names: Sequence[str]) -> Subject:
        copy = copy_model(without_noise(model))
        made = [value for node in copy.graph for value in node.outputs if value.name in names]
        outputs = dict.fromkeys([*made, *copy.graph.outputs])
        copy.graph.outputs.clear()
        copy.graph.outputs.extend(outputs)
        return Subject.of(copy, self.installed)

    def _reference(self, subject: Subject) -> Reference:
        settle_generated_sizes(self.runner, subject, self.resizing.result)
        feeds, failure = make_feeds(subject.model), None
        for engine in subject.engines:
            (run,) = run_each(self.runner, subject, engine, [feeds])
            if isinstance(run, Run) and any(map(is_informative, run.outputs.values())):
                return Reference(self.runner, subject, feeds, (engine, run))
            failure = failure or (None if isinstance(run, Run) else run)
        why = f"does not run here: {str(failure).rstrip('.')}" if failure else "gives only NaN"
        raise _Refused(f"The resizing could not be checked, since the original {why}.", None)

    def _run(self, subject: Subject, feeds: Feeds) -> Run:
        try:
            return run_on_any_engine(self.runner, subject, feeds)[1]
        except RunFailed as failure:
            said = f"at {shapes_in_words(feeds)}: {str(failure).rstrip('.')}"
            raise _Refused(f"The resized model does not run {said}. Export it again.") from None

    def _compare(self, reference: Reference, outputs: Mapping[str, Any], when: str) -> None:
        differences = reference.compare(outputs, Precision()).items()
        for name, found in sorted(differences, key=lambda item: item[1].passed is not False):
            if not found.passed:
                raise _Refused(
                    f"Resized, the model gives another '{name}' {when}: {found}. "
                    "Export it again at the size that you need.",
                    found.passed,
                )
            self.errors.append(found.error)

    def _check_batch(self, before: Subject, after: Subject, root: Root) -> str:
        """Different samples together must give what the original gives for each."""
        freed, result = self.resizing.freed, self.resizing.result
        span = spans(result).get(root.name or "")
        count = min(root.number or (span and span.greatest) or _BATCH, _LARGEST_BATCH)
        count = count if count > 1 and count != root.old else _BATCH + (root.old == _BATCH)
        batch = Batch(root.places, count, root.old, freed.outside_batch)
        first = self._reference(before).feeds
        check = BatchCheck(self.runner, before, after, batch)
        others = [feeds_like(before.model, first, seed) for seed in range(1, GENERATED_SAMPLES)]
        shapes = BatchShapes(freed.model, shapes_of(first), root.places, count)
        try:
            check_all_are_read(shapes, count)
            check.with_generated([first, *others])
            if any(each.is_extent for each in freed.roots):  # samples have the new size
                check = replace(check, alone=after)
            used = check.with_samples(result, self.inputs)
            check.conclude(shapes)
        except Mixed as mixed:
            advice = "Run one sample at a time, or export the model with that batch."
            raise _Refused(f"With the new batch, {mixed}. {advice}") from None
        except Unshown as why:
            raise _Refused(f"The new batch could not be checked: {why}.", None) from None
        self.errors += check.errors
        return check.in_words(used)

    def _check_result(self) -> None:
        """With its sizes fixed and folded, it must give what the freed graph gives there."""
        freed, result = self.resizing.freed, self.resizing.result
        bounded = spans(result)
        free = {
            place: (2 if root.role is AxisRole.BATCH else root.new)
            for root in freed.roots
            if root.baked and not root.number and root.name not in bounded
            for place in root.places
        }
        feeds = make_feeds(at_sizes(result, free) if free else result)
        general, final = (Subject.of(model, self.installed) for model in (freed.model, result))
        engine, run = general.engines[0], self._run(general, feeds)
        reference = Reference(self.runner, general, feeds, (engine, run))
        self._compare(reference, self._run(final, feeds).outputs, "once its sizes are fixed")
