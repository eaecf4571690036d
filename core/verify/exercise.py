"""Choose the inputs that exercise what a model can do, and run the original on them."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.budget import check_run_size
from opcheck.core.graph.schemas import schema_of
from opcheck.core.graph.values import static_shape
from opcheck.core.io.inputs import ENDS, GENERATED, FreeSizes, generated_sizes, make_feeds
from opcheck.core.io.read_sample import copies_in, read_sample
from opcheck.core.io.samples import Samples
from opcheck.core.run.child import RunFailed
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Engine, Feeds, Run
from opcheck.core.run.tensors import is_float, tensors_in
from opcheck.core.shapes.baked import baked_sizes, free_sizes
from opcheck.core.shapes.bind import CHECKED, fed_inputs, shape_example, spans
from opcheck.core.shapes.contradictions import follows_standard_nodes, shape_fault
from opcheck.core.verify.compare import is_informative
from opcheck.core.verify.whole import Reference, run_each

# A rewrite can hold at one size by luck: a batch of 1, a square image, an empty cache.
_SIZES = (
    FreeSizes(),
    FreeSizes(batch=2, length=2, side=32, past=3),
    FreeSizes(batch=3, length=5, side=33, past=6, uneven=True),
    FreeSizes(batch=1, length=1, side=6, past=7),
)
# Many a size that is declared free is not, and sound needs more than a window of samples.
_LARGER = FreeSizes(length=224, side=224), FreeSizes(length=512, side=256)
_SOUNDS = FreeSizes(length=4096), FreeSizes(length=16000), FreeSizes(length=64000)
# Each comes twice, for both values of a switch.
_IF_NONE_RUNS = tuple(each for each in (*_LARGER, FreeSizes(length=1, side=1)) for _ in range(2))
_SOUND_VALUES = 4  # for each step in time
# The samples that are held throughout, and those that share one loading of a model afterwards.
_HELD_SAMPLES, _HELD_BYTES = 32, 2**21
_BATCH_SAMPLES, _BATCH_BYTES = 256, 2**25


@dataclass
class Exercise:
    """`references` is empty if the original runs on no input; `failure` then says why."""

    references: list[Reference] = field(default_factory=list)
    inputs: list[Feeds] = field(default_factory=list)
    failure: str = ""
    notes: list[str] = field(default_factory=list)
    later: range = range(0)  # the samples that are still to be read


def settle_generated_sizes(runner: Runner, original: Subject, *alike: ir.Model) -> None:
    """If the model does not run at the usual generated sizes, find some at which it does.

    They are noted in it and in the models `alike`, so that every later step generates those.
    """
    model = original.model
    if all(size.is_batch for size in free_sizes(model)) or GENERATED in model.graph.meta:
        return
    for sizes in (FreeSizes(), *_LARGER, *_SOUNDS):
        with contextlib.suppress(InputError):  # too large at these sizes
            feeds = make_feeds(model, None, 0, sizes)
            if sizes in _SOUNDS and not _may_be_sound(feeds, sizes.length):
                return
            check_run_size(model)
            (run,) = run_each(runner, original, original.engines[0], [feeds])
            if isinstance(run, Run):
                for each in (model, *alike):
                    each.graph.meta[GENERATED] = sizes
                return


def _may_be_sound(feeds: Feeds, length: int) -> bool:
    """Attention over so many tokens or frames would fill the memory."""
    long = [t for data in feeds.values() for t in tensors_in(data) if length in t.shape]
    return any(map(is_float, long)) and all(t.size <= _SOUND_VALUES * length for t in long)


def exercise(runner: Runner, original: Subject, samples: Samples | None) -> Exercise:
    model = original.model
    usual = make_feeds(model, samples)
    check_run_size(model)
    if samples:
        return _on_samples(runner, original, samples, usual)
    least = generated_sizes(model)
    others = [
        replace(each, length=least.length + each.length, side=least.side + 32 * each.batch)
        for each in _SIZES[1:3]
    ]
    sizes = _SIZES[1:] if least == FreeSizes() else (*others, replace(least, batch=2))
    tried = _distinct([usual, *_generated(model, (*sizes, *ENDS))])
    spare = _distinct([*tried, *_generated(model, _IF_NONE_RUNS)])[len(tried) :]
    spare.append(_louder(usual))
    failures = []
    for engine in original.engines:
        pairs = list(zip(tried, run_each(runner, original, engine, tried), strict=True))
        if isinstance(first := pairs[0][1], RunFailed):
            failures.append(str(first).rstrip("."))
            reached: dict[object, tuple[Feeds, Run]] = {}
            for feeds in (each for each in spare if _switches(each) not in reached):
                if isinstance(run := run_each(runner, original, engine, [feeds])[0], Run):
                    reached[_switches(feeds)] = feeds, run
            pairs[:0] = reached.values()
        if any(isinstance(run, Run) for _, run in pairs):
            return _of_those_that_ran(runner, original, engine, pairs)
    why = "; node by node: ".join(dict.fromkeys(failures))
    return Exercise(
        [], [usual], f"The original does not run here: {why}.{_advice_on_inputs(model)}"
    )


def in_batches(indices: range, bytes_each: int) -> Iterator[range]:
    """As many samples at a time as may be in memory together."""
    step = min(_BATCH_SAMPLES, max(_BATCH_BYTES // max(bytes_each, 1), 1))
    return (indices[start : start + step] for start in range(0, len(indices), step))


def bytes_of(*tensors: Feeds) -> int:
    return sum(t.nbytes for each in tensors for data in each.values() for t in tensors_in(data))


def run_samples(
    runner: Runner, original: Subject, samples: Samples, indices: range, engines: Sequence[Engine]
) -> tuple[list[Reference], str]:
    """The original's outputs on these samples, and the reason if it does not run on them all."""
    inputs = {index: make_feeds(original.model, samples, index) for index in indices}
    found, failures = [], dict[int, list[str]]()
    for engine in engines:
        runs = run_each(runner, original, engine, list(inputs.values()))
        for index, run in zip(list(inputs), runs, strict=True):
            if isinstance(run, Run):
                found.append(Reference(runner, original, inputs.pop(index), (engine, run), index))
            else:
                failures.setdefault(index, []).append(str(run).rstrip("."))
        if found:
            break
    for index in inputs:
        why = "; node by node: ".join(dict.fromkeys(failures[index]))
        where = f"on {samples.each[index]}" if found or indices[0] else "here"
        return found, f"The original does not run {where}: {why}."
    return found, ""


def shapes_in_words(feeds: Feeds) -> str:
    arrays = {name: data for name, data in feeds.items() if isinstance(data, np.ndarray)}
    words = [
        f"{name}={data.item() if _is_switch(data) else 'x'.join(map(str, data.shape)) or 'scalar'}"
        for name, data in arrays.items()
    ]
    return " ".join(words[:3]) + (" ..." if len(words) > 3 else "")


def _on_samples(runner: Runner, original: Subject, samples: Samples, first: Feeds) -> Exercise:
    model, every = original.model, range(len(samples.each))
    count = min(_HELD_SAMPLES, 1 + _HELD_BYTES // max(bytes_of(first), 1))
    references, failure = run_samples(runner, original, samples, every[:count], original.engines)
    if references and copies_in(first) > 1:  # copies cannot show that a batch's items are mixed up
        with contextlib.suppress(RunFailed, InputError):
            references.append(Reference(runner, original, _with_distinct_items(first)))
    for feeds in _at_other_sizes(model, first) if references else ():
        with contextlib.suppress(RunFailed):
            references.append(Reference(runner, original, feeds))
    inputs = [each.feeds for each in references] or [first]
    notes = notes_on_samples(model, samples, first)
    return Exercise(references, inputs, failure, notes, every[count:])


def notes_on_samples(model: ir.Model, samples: Samples, first: Feeds) -> list[str]:
    """`first` is what the model is fed for the first sample."""
    given, notes = read_sample(samples, 0, model), samples.notes()
    if made := [name for name in first if name not in given]:
        listed = ", ".join(made[:3]) + ", ..." * bool(made[3:])
        notes.append(f"The samples hold no {listed}, so generated values stand in.")
    return notes


def _at_other_sizes(model: ir.Model, sample: Feeds) -> list[Feeds]:
    """Samples mostly come one at a time, and say nothing of a range's ends."""
    found = _generated(model, ENDS) if spans(model) else []
    batch = next((size for size in free_sizes(model) if size.is_batch), None)
    if batch is None or batch.name in spans(model) or CHECKED in model.graph.meta:
        return found
    if all(
        isinstance(sample[name], np.ndarray) and sample[name].shape[at] == 1
        for name, at in batch.places
    ):
        twice = {name: np.repeat(sample[name], 2, at) for name, at in batch.places}
        found.append(sample | _with_distinct_items(twice))
    return found


def _with_distinct_items(feeds: Feeds) -> Feeds:
    def shifted(batch: np.typing.NDArray[np.generic]) -> np.typing.NDArray[np.generic]:
        return np.stack([np.roll(item, number, -2) for number, item in enumerate(batch)])

    return {n: shifted(d) if getattr(d, "ndim", 0) > 2 else d for n, d in feeds.items()}


def _of_those_that_ran(
    runner: Runner, original: Subject, engine: Engine, pairs: list[tuple[Feeds, Run | RunFailed]]
) -> Exercise:
    found, missed = Exercise(), []
    for feeds, run in pairs:
        first = found.references[0].run if found.references else None
        if isinstance(run, Run) and (first is None or _is_as_sound(run, first)):
            found.references.append(Reference(runner, original, feeds, (engine, run)))
            found.inputs.append(feeds)
        else:
            missed.append(shapes_in_words(feeds))
    missed = [each for each in missed if each not in map(shapes_in_words, found.inputs)]
    places = [place for size in free_sizes(original.model) for place in size.places]
    shapes = (
        (getattr(feeds[name], "shape", ()), at) for feeds in found.inputs for name, at in places
    )
    at_one = places and all(shape[at : at + 1] == (1,) for shape, at in shapes)
    if (
        missed
        and at_one
        and not (baked_sizes(original.model) or CHECKED in original.model.graph.meta)
    ):
        found.failure = (
            f"The original runs only where its free sizes are 1, and not at {missed[0]}. Fix them "
            "with --shape, or pass real data with --inputs."
        )
    elif missed:
        found.notes.append(
            f"Not reached, since the original does not run there: {'; '.join(missed)}. "
            f"Compared at: {'; '.join(map(shapes_in_words, found.inputs))}."
        )
    return found


def _is_as_sound(run: Run, first: Run) -> bool:
    """Below its least size, a model gives empty tensors, or runs only on the lenient reference."""
    return run.engine == first.engine and any(map(is_informative, run.outputs.values()))


def _louder(feeds: Feeds) -> Feeds:
    """Enough of these pass a threshold for the nodes after it to run."""
    return {name: data * 16 if is_float(data) else data for name, data in feeds.items()}


def _generated(model: ir.Model, sizes: Sequence[FreeSizes]) -> list[Feeds]:
    found = []
    for seed, each in enumerate(sizes, 1):
        with contextlib.suppress(InputError):  # too large at these sizes
            found.append(make_feeds(model, None, seed, each))
    return found


def _distinct(inputs: Sequence[Feeds]) -> list[Feeds]:
    """Other random numbers at the same sizes and switches would only repeat the work."""
    first: dict[object, Feeds] = {}
    for feeds in inputs:
        arrays = [data for data in feeds.values() if isinstance(data, np.ndarray)]
        first.setdefault((_switches(feeds), *(data.shape for data in arrays)), feeds)
    return list(first.values())


def _switches(feeds: Feeds) -> tuple[object, ...]:
    return tuple(d.item() for d in feeds.values() if isinstance(d, np.ndarray) and _is_switch(d))


def _is_switch(data: np.typing.NDArray[np.generic]) -> bool:
    return data.size == 1 and data.dtype.kind in "biu"


def _advice_on_inputs(model: ir.Model) -> str:
    custom = (n for n in model.graph if n.domain not in ("", "com.microsoft") and not schema_of(n))
    if node := next(custom, None):
        return f" `patch --outputs` can end a model before a custom operator like {node.op_type}."
    for node in model.graph:
        if (fault := shape_fault(node)) and follows_standard_nodes(node):
            return f" No input would do: at {node.name}, {fault}."
    free = any(static_shape(value) is None for value in fed_inputs(model))
    sizes = f"{shape_example(model)} or " if free else ""
    return f" If the generated inputs are at fault, pass {sizes}--inputs FILE.npz."
