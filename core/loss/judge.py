"""Weigh candidates against the original, sample by sample. Every command does so through this."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add

import numpy as np

from opcheck.core.graph.values import element_count, rank, static_shape
from opcheck.core.io.read_sample import copies_in
from opcheck.core.io.samples import spread_over
from opcheck.core.loss.dataset import HELD_BYTES, Dataset
from opcheck.core.loss.limit import Losses, Measured
from opcheck.core.loss.measures import measure
from opcheck.core.loss.parts import Outputs, as_array
from opcheck.core.loss.recognise import Terms, as_values, is_attention, recognise
from opcheck.core.loss.tally import BROKEN, Pooling, Tally
from opcheck.core.progress import Counted, Progress, silent
from opcheck.core.results import Alarm, Comparison, Verification
from opcheck.core.run import jobs
from opcheck.core.run.child import RunFailed
from opcheck.core.run.runner import Runner, Subject, first_that_runs, fit_feeds_to
from opcheck.core.run.runs import Engine, Feeds
from opcheck.core.run.tensors import thinned_map
from opcheck.core.shapes.bind import fed_inputs
from opcheck.core.verify.check import REAL_DATA
from opcheck.core.verify.detections import NOTHING_FOUND
from opcheck.core.verify.exercise import bytes_of

MEASURING = "Measuring the accuracy"
_LOOKED_AT, _FEWEST_LOOKED_AT = 32, 2  # samples, from which the outputs' meanings are worked out
_BATCH_BYTES, _MOST_IN_A_BATCH = 2**25, 16
_ENOUGH_SAMPLES = 10


@dataclass(frozen=True)
class Candidates:
    """Models, simulations or devices that are run on the same samples."""

    count: int
    run: Callable[[Sequence[Feeds]], list[list[Feeds]]]  # outputs by sample, then by candidate


class Judge:
    """Weighs what candidate models lose against the original, on the same samples.

    Its methods raise RunFailed if the original or a candidate does not run. With `inner`, the
    outputs are tensors from inside a model, and are judged as plain values.
    """

    def __init__(
        self,
        runner: Runner,
        original: Subject,
        data: Dataset,
        progress: Progress = silent,
        inner: bool = False,
    ) -> None:
        self.runner, self.original, self.data, self.progress = runner, original, data, progress
        self._is_inner = inner
        self._held: dict[int, Outputs] = {}
        self._engines = original.engines
        self._shapes = {v.name or "": static_shape(v) for v in original.model.graph.outputs}
        self._maps = {v.name or "" for v in original.model.graph.outputs if is_attention(v)}

    def running(self, subjects: Sequence[Subject], engine: Engine) -> Candidates:
        """Models as candidates. One that ONNX Runtime computes wrongly runs node by node."""

        def run(samples: Sequence[Feeds]) -> list[list[Feeds]]:
            each = [
                self._run(subject, Engine.MIXED if subject.distrusted else engine, samples)
                for subject in subjects
            ]
            return list(map(list, zip(*each, strict=True)))

        return Candidates(len(subjects), run)

    def weigh(
        self, candidates: Candidates, indices: Sequence[int] | None = None, step: str = MEASURING
    ) -> list[Losses]:
        """What each candidate loses on these samples, or on all."""
        total: list[Losses] = []
        chosen = self.data.distinct if indices is None else indices
        for batch in self._batches(chosen, step, candidates.count):
            originals = self._originals(batch)
            runs = candidates.run([self.data.feeds(index) for index in batch])
            for index, original, each in zip(batch, originals, runs, strict=True):
                found = [self._losses(index, original, outputs) for outputs in each]
                total = [a + b for a, b in zip(total, found, strict=False)] or found
        return total

    def hold(self, indices: Sequence[int]) -> None:
        """Keep the original's outputs on these samples before others: they are weighed often."""
        if missing := [index for index in indices if index not in self._held]:
            spare = [index for index in self._held if index not in indices]
            for index in spare if len(self._held) * self.output_bytes > HELD_BYTES / 2 else ():
                del self._held[index]
            for index in missing:
                self._originals([index])

    def release(self) -> None:
        """Drop the samples and outputs that are held. They are made again if they are needed."""
        self._held.clear()
        self.data.release()

    def positions(self, index: int) -> int:
        """The tokens or frames of a sample, as the first output has them."""
        first = next(iter(self._originals([index])[0].values()))
        return int(np.prod(first.shape[:-1])) if first.ndim == 3 else 1

    def rule(
        self, losses: Losses, percent: float, candidate: str, excused: Collection[str] = ()
    ) -> Verification:
        """Whether the losses are within the limit, or None if an output gave no evidence.

        `candidate` begins the sentence that says what is lost. The `excused` outputs need no
        evidence, since every change that reaches them was checked where it stands.
        """
        errors, uncompared = losses.largest_errors(), self.uncompared(losses)
        breach, worst, notes = losses.breach(percent), losses.worst(percent), list[str]()
        passed: bool | None = True
        problem = None
        if breach is not None:
            passed, problem = False, self.in_words(breach, percent, candidate)
        elif missing := [name for name in uncompared if name not in excused]:
            passed, problem = None, self._why_uncompared(missing[0])
        elif worst and worst.over(percent) > 1:
            doubt = "That may be over --max-loss, and more samples would settle it."
            notes.append(Alarm(f"{candidate} {worst}. {doubt}"))
        if self.data.samples is None:
            notes.append(f"The inputs were generated, so no accuracy is given. {REAL_DATA}")
        elif len(self.data.distinct) - len(self.data.blank) < _ENOUGH_SAMPLES:
            notes.append("The accuracy rests on few samples. About 100 give a safer result.")
        verdicts: dict[str, bool | None] = dict.fromkeys(errors, True)
        verdicts |= dict.fromkeys(uncompared) | ({breach.part.output: False} if breach else {})
        outputs = tuple(Comparison(name, errors[name], None, verdicts[name]) for name in errors)
        largest = max(
            (each.max_abs_error for each in outputs if each.passed is not None), default=None
        )
        return Verification(
            passed,
            largest,
            self._reference,
            problem,
            outputs,
            notes=tuple(notes),
            samples=losses.samples,
        )

    def in_words(self, loss: Measured, percent: float, candidate: str) -> str:
        is_of_one = loss.measure.pooling is Pooling.WORST
        sample = self.data.name_of(loss.total.worst_sample) if is_of_one else None
        said = f"{candidate} {loss}{f' on {sample}' if sample else ''}"
        if loss.measure is BROKEN:
            return f"{said}."
        return f"{said}, where --max-loss allows {percent * loss.measure.slack:g}%."

    def uncompared(self, losses: Losses | None = None) -> list[str]:
        """The outputs that gave no evidence. By default, those that the samples never bring out."""
        if losses is None:
            runs = ((index, self._originals([index])[0]) for index in self._looked_at)
            losses = reduce(add, (self._losses(index, run, dict(run)) for index, run in runs))
        return [name for name in losses.uncompared if self._can_tell(name)]

    @cached_property
    def terms(self) -> Terms:
        indices, step = self._looked_at, "Looking at the outputs"
        runs = [run for batch in self._batches(indices, step) for run in self._originals(batch)]
        model = self.original.model
        if self._is_inner:
            return as_values(model, runs)
        takes_pictures = any(rank(value) == 4 for value in fed_inputs(model))
        with np.errstate(all="ignore"):
            return recognise(model, runs, list(map(self._batch_size, indices)), takes_pictures)

    @cached_property
    def confidence(self) -> dict[int, float]:
        """For a detector, how much each sample has to detect. Empty for any other model."""
        terms = self.terms
        dense = [part for part in terms.scores if part.output not in terms.reordered]
        found: dict[int, float] = {}
        every = self.data.distinct if dense or terms.selections else []
        for batch in self._batches(every, "Looking for detections"):
            for index, run in zip(batch, self._originals(batch), strict=True):
                scores = [part.probabilities(run) for part in dense if part.detects(run)]
                scores += [each.confidence(each.rows(run)) for each in terms.selections]
                found[index] = sum(float(np.square(each).sum()) for each in scores)
        return found

    @property
    def output_bytes(self) -> int:
        """Of one run."""
        return bytes_of(dict(self._originals([next(iter(self._held), 0)])[0]))

    @property
    def _reference(self) -> str:
        return (
            "the float model"
            if self._engines[0] is Engine.PLAIN
            else "the float model, run node by node"
        )

    def _can_tell(self, name: str) -> bool:
        """An output that is empty by its type has nothing to show."""
        value = next(v for v in self.original.model.graph.outputs if v.name == name)
        return element_count(value) != 0 and value.producer() is not None

    def _why_uncompared(self, name: str) -> str:
        is_detector = self.terms.scores or name in self.terms.reordered
        if self.data.samples and is_detector:
            return NOTHING_FOUND
        advice = "Give samples that bring it out." if self.data.samples else REAL_DATA
        return (
            f"Output '{name}' is empty or blank on these inputs, and so was not compared. {advice}"
        )

    def _losses(self, index: int, original: Outputs, outputs: Feeds) -> Losses:
        terms = self.terms
        if missing := [name for name in original if name not in outputs]:
            raise RunFailed(f"it has no output '{missing[0]}'")
        tallies = measure(terms, original, self._arrays(outputs, index), index)
        if index in self.data.blank:  # it would only dilute the others, unless it breaks the model
            return Losses(terms.parts, [t if BROKEN in t.sums else Tally() for t in tallies])
        return Losses(terms.parts, tallies, int(self.data.samples is not None))

    @cached_property
    def _looked_at(self) -> list[int]:
        """Samples from all over the set. If a list is empty on all of them, one that fills it."""
        usable = [index for index in self.data.distinct if index not in self.data.blank]
        (first,) = self._originals(usable[:1])
        room = max(HELD_BYTES // max(bytes_of(dict(first)), 1), _FEWEST_LOOKED_AT)
        chosen = spread_over(usable, min(room, _LOOKED_AT))
        empty = {name for name, data in first.items() if not data.any() and self._can_tell(name)}
        for index in (*chosen, *(index for index in usable if index not in chosen)):
            if not empty:
                break
            filled = {name for name in empty if self._originals([index])[0][name].any()}
            chosen += [index] * (bool(filled) and index not in chosen)
            empty -= filled
        return chosen

    def _originals(self, indices: Sequence[int]) -> list[Outputs]:
        found = {index: self._held[index] for index in indices if index in self._held}
        if new := [index for index in indices if index not in found]:
            samples = [self.data.feeds(index) for index in new]
            runs = first_that_runs(partial(self._run_original, e, samples) for e in self._engines)
            for index, outputs in zip(new, runs, strict=True):
                found[index] = self._arrays(outputs, index)
                if len(self._held) * bytes_of(dict(found[index])) <= HELD_BYTES:
                    self._held[index] = found[index]
        return [found[index] for index in indices]

    def _run_original(self, engine: Engine, samples: Sequence[Feeds]) -> list[Feeds]:
        runs = self._run(self.original, engine, samples)
        self._engines = self._engines[self._engines.index(engine) :]
        return runs

    def _run(self, subject: Subject, engine: Engine, samples: Sequence[Feeds]) -> list[Feeds]:
        inputs = [fit_feeds_to(feeds, subject.model) for feeds in samples]
        path = self.runner.runnable(subject, engine)
        return self.runner.child.call(jobs.run_held, path, engine, inputs, self._maps)

    def _arrays(self, outputs: Feeds, index: int) -> Outputs:
        """In the original's shapes, and without the copies that only fill a batch."""
        copies, found = copies_in(self.data.feeds(index)), {}
        for name, shape in self._shapes.items():
            data = as_array(outputs[name])
            data = data.reshape(shape) if shape and np.prod(shape) == data.size else data
            data = thinned_map(data) if name in self._maps else data
            found[name] = data[:1] if copies > 1 and data.shape[:1] == (copies,) else data
        return found

    def _batch_size(self, index: int) -> int:
        feeds = self.data.feeds(index)
        arrays = (data for data in feeds.values() if isinstance(data, np.ndarray) and data.ndim > 1)
        return next(map(len, arrays), 1) // copies_in(feeds)

    def _batches(
        self, indices: Sequence[int], step: str, candidates: int = 1
    ) -> Iterator[Sequence[int]]:
        size = bytes_of(self.data.feeds(0)) + candidates * self.output_bytes + 1
        count = min(max(_BATCH_BYTES // size, jobs.WORKERS), _MOST_IN_A_BATCH)
        for start in range(0, len(indices), count):
            self.progress(Counted(step, start, len(indices)))
            yield indices[start : start + count]
